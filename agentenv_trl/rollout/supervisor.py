"""Keeps track of one backend's open episodes, so that closing it tears every one of them down."""

import asyncio
import contextlib
import time
import uuid
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from agentenv_trl.core import shutdown
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.episode import ABORTED, Episode
from agentenv_trl.core.errors import logger
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.world_runner import WorldRunner
from agentenv_trl.rollout import judging
from agentenv_trl.rollout.health import FailureLog

_supervisors: "weakref.WeakValueDictionary[str, EpisodeSupervisor]" = weakref.WeakValueDictionary()


class EpisodeSupervisor:
    """Its methods run on the background loop."""

    def __init__(self, backend: Backend, settings: Settings, uid: str | None = None) -> None:
        self.backend, self.settings = backend, settings
        self.log = FailureLog(backend.name)
        limit = settings.max_concurrent_resets
        self.reset_slots = contextlib.nullcontext() if limit is None else asyncio.Semaphore(limit)
        self.episodes: set[Episode] = set()
        self.judged_in_groups: weakref.WeakSet[Episode] = weakref.WeakSet()
        """The episodes that a trainer asks to have judged only once their groups are complete."""
        self.awaiting_verdicts: weakref.WeakSet[Episode] = weakref.WeakSet()
        """Those of them that have ended with no verdict. One that ended at its reset was already judged alone."""
        self._teardowns: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._uid = uid or uuid.uuid4().hex
        _supervisors[self._uid] = self
        shutdown.register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.backend, self.settings, self._uid)

    @property
    def is_closed(self) -> bool:
        return self._closing is not None

    def admit(self, episode: Episode) -> None:
        self.episodes.add(episode)
        if self.is_closed:
            episode.abort()

    def dismiss(self, episode: Episode) -> None:
        self.episodes.discard(episode)

    async def judge(self, episode: Episode, outcome: Outcome) -> Outcome:
        if self.settings.judge is None or outcome.fault is not None or outcome.crash is not None:
            return outcome
        if episode in self.judged_in_groups:
            self.awaiting_verdicts.add(episode)
            return outcome
        started = time.perf_counter()
        try:
            (verdict,) = await judging.verdicts(self.settings, outcome.task, [judging.transcript(episode, outcome)])
        except asyncio.CancelledError:
            verdict = ABORTED
        except Exception as error:
            verdict = self.settings.rule.classify(error, "judge")
        seconds = outcome.seconds["score"] + time.perf_counter() - started
        outcome = replace(outcome, seconds={**outcome.seconds, "score": seconds})
        return judging.with_verdict(self.settings, outcome, verdict)

    def tear_down(self, runner: WorldRunner) -> "asyncio.Task[None]":
        teardown = asyncio.create_task(self._tear_down(runner))
        self._teardowns.add(teardown)
        teardown.add_done_callback(self._teardowns.discard)
        return teardown

    async def _tear_down(self, runner: WorldRunner) -> None:
        try:
            await runner.close(self.settings.close_timeout, close_again=partial(self.tear_down, runner))
        except Exception as error:
            self.log.failure("failed_teardowns", self.settings.rule.classify(error, "close"), runner.context.task)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await asyncio.sleep(0)  # Episodes that were started a moment ago are admitted first.
        while self.episodes or self._teardowns:
            await asyncio.wait([*(asyncio.wrap_future(episode.abort()) for episode in self.episodes), *self._teardowns])
        try:
            await self.backend.close()
        except Exception:
            logger.exception("%s: closing failed.", self.backend.name)


def _restore(backend: Backend, settings: Settings, uid: str) -> EpisodeSupervisor:
    """In the process that made it, a supervisor unpickles to itself, so that its `close()` covers every episode."""
    return _supervisors.get(uid) or EpisodeSupervisor(backend, settings, uid)
