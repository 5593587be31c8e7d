"""The episode plays against a proxy world in this process, which forwards each call to the real world in an actor."""

import asyncio
import itertools
import random
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from agentenv_trl.backends.ray.actor import Actor
from agentenv_trl.backends.ray.host import Answer, Phase, Request
from agentenv_trl.backends.ray.packing import PackedBackend
from agentenv_trl.backends.ray.pool import Pool, checked_options
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import DeadlineError, ToolError, WorldError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Move, World, overrides

_episode_numbers = itertools.count()


class RayBackend(Backend):
    def __init__(self, inner: Backend, settings: Settings, runner_kwargs: dict[str, Any]) -> None:
        self._inner, self._settings, self._runner_kwargs = inner, settings, runner_kwargs
        self.name, self.has_expert, self.hears_replies = inner.name, inner.has_expert, inner.hears_replies
        self.advice = {**inner.advice, "actor_died": "set `fault_reward` to your lowest score"}
        self._options = checked_options(runner_kwargs)
        self._packed = PackedBackend.pack(inner)
        self._proxy_of = cache(partial(_proxy_tool, settings.tool_timeout))
        self._pool: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._settings, self._runner_kwargs)

    def definition(self) -> dict[str, Any]:
        return self._inner.definition()

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return tuple(map(self._proxy_of, self._inner.tools(task)))

    async def make(self) -> World:
        self._pool = self._pool or Pool(self._packed, self._options)
        return ActorWorld(self._pool, self._settings, getattr(self._inner, "world", World))

    def executor(self) -> SerialExecutor:
        # The actor enforces the deadlines, so that time in its queue does not count.
        return SerialExecutor(timed=False)

    def observes(self, task: Task) -> bool:
        return self._inner.observes(task)

    def needs_reply(self, task: Task) -> bool:
        return self._inner.needs_reply(task)

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()


class ActorWorld(World):
    def __init__(self, pool: Pool, settings: Settings, real: type[World]) -> None:
        self._pool, self._settings, self._real = pool, settings, real
        self._number = next(_episode_numbers)
        self._actor: Actor | None = None
        self._observation = ""
        self._calls_sent = self._replies_sent = 0
        self._interrupted = False

    async def reset(self, task: Task) -> None:
        self._actor = await self._pool.place(self._number, self.finish)
        self._observation = await self._run("reset", (task,), self._settings.reset_timeout)

    async def observe(self) -> str:
        return self._observation

    async def on_reply(self, reply: str) -> Any:
        if not overrides(self._real, "on_reply"):
            return super().on_reply(reply)
        try:
            return await self._run("reply", (reply,), self._settings.score_timeout)
        except ToolError:
            self._replies_sent -= 1  # both the episode and the actor drop a reply that was refused
            raise

    async def score(self, reply: str) -> Any:
        return await self._run("score", (reply,), self._settings.score_timeout)

    async def expert(self, rng: random.Random) -> AsyncGenerator[Move, str]:
        result = None
        while True:
            move, rng_state = await self._run("expert", (result, rng.getstate()), self._settings.tool_timeout)
            rng.setstate(rng_state)
            if move is None:
                return
            result = yield move

    async def close(self) -> None:
        """This skips the actor's queue, so that no score waits for a teardown."""
        if (actor := self._actor) is None:
            return
        try:
            if self._interrupted and actor.alive and not await actor.responds():
                actor.kill("an aborted call would not end")
            if actor.alive or overrides(self._real, "close"):  # a `close` that cannot run counts as failed
                answer = await actor.ask(self._request("close", (), timeout := self._settings.close_timeout))
                if answer is None or answer.late:
                    actor.retired = True
                    raise DeadlineError(f"no answer within {timeout:g} s")
                self._take(answer)
        finally:
            actor.vacate(self._number)

    async def _run(self, phase: Phase, arguments: tuple[Any, ...], timeout: Any, may_be_late: bool = False) -> Any:
        """With `may_be_late`, a missed deadline is the model's mistake, and the world must live on to be scored."""
        actor = self._actor
        assert actor is not None
        async with actor.call_slots:
            try:
                answer = await actor.ask(self._request(phase, arguments, timeout))
            except asyncio.CancelledError:
                self._interrupted = actor.retired = True
                raise
            if answer is not None and not answer.late:
                return self._take(answer)
            if answer is not None and may_be_late:
                self._context.rewards += answer.rewards
                actor.retired = True  # once its episodes are over it is killed, which ends the late call
                raise DeadlineError(f"no answer within {timeout:g} s")
            actor.kill(f"a call in it missed its deadline of {timeout:g} s")
            raise WorldError(f"no answer within {timeout:g} s, so its Ray actor was killed", f"{phase}_timeout")

    def _request(self, phase: Phase, arguments: tuple[Any, ...], timeout: float | None) -> Request:
        calls, replies = self.calls[self._calls_sent :], self.replies[self._replies_sent :]
        self._calls_sent, self._replies_sent = len(self.calls), len(self.replies)
        return Request(self._number, phase, arguments, timeout, calls, replies)

    def _take(self, answer: Answer) -> Any:
        self._context.rewards += answer.rewards
        if answer.finished:
            self.finish()
        if answer.error is not None:
            raise answer.error
        return answer.value


def _proxy_tool(default_timeout: float | None, tool: Tool) -> Tool:
    # The actor sorts mistakes from faults. Only a missed deadline is sorted here, since a hung actor cannot answer.
    may_be_late = issubclass(DeadlineError, tool.mistakes)

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        tool.parse(arguments)  # bad arguments are refused here, and good ones are parsed again in the actor
        return {"arguments": arguments}

    async def function(world: ActorWorld, arguments: dict[str, Any]) -> Any:
        return await world._run("tool", (tool.name, arguments), tool.timeout or default_timeout, may_be_late)

    return replace(tool, function=function, parse=parse, mistakes=(DeadlineError,) if may_be_late else ())
