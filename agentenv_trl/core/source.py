"""A source joins a backend, its tasks and the settings. It starts episodes, and sees each one torn down."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from agentenv_trl.core import shutdown
from agentenv_trl.core.access import allowed_tools
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError, classify
from agentenv_trl.core.handoff import Promise
from agentenv_trl.core.health import FailureLog, logger
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.stage import Stage
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN, Toolset, describe


def _end_turn(world: object, response: str) -> None:
    """Give your reply to the user and end your turn. Returns the user's next message, if there is one.

    Args:
        response: Your full reply.
    """


_END_TURN = describe(_end_turn, END_TURN)
_sources: "weakref.WeakValueDictionary[str, Source]" = weakref.WeakValueDictionary()


class Source:
    def __init__(self, backend: Backend, tasks: Iterable[Task], settings: Settings, uid: str | None = None) -> None:
        self.backend, self.settings = backend, settings
        self.uid = uid or uuid.uuid4().hex
        self.log = FailureLog(backend.name)
        limit = settings.max_concurrent_resets
        self.reset_slots = contextlib.nullcontext() if limit is None else asyncio.Semaphore(limit)
        self._toolsets: dict[tuple[Any, ...], Toolset] = {}
        self._episodes: set[Episode] = set()
        self._teardowns: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None
        self.tasks = self._index(tasks)
        _sources[self.uid] = self
        shutdown.register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.backend, list(self.tasks.values()), self.settings, self.uid)

    def _index(self, tasks: Iterable[Task]) -> dict[str, Task]:
        index: dict[str, Task] = {}
        for task in tasks:
            if task.id in index:
                raise SetupError(f"Two tasks have the id {task.id!r}. Give each its own, across all splits.")
            index[task.id] = task
            self.toolset(task)  # so that a bad rule shows now, not after the model has loaded
        if not index:
            raise SetupError(f"{self.backend.name} was given no tasks. Pass at least one.")
        return index

    def task(self, task_id: str) -> Task:
        if task_id not in self.tasks:
            example = next(iter(self.tasks))
            raise SetupError(f"{self.backend.name} has no task {task_id!r}. Its ids look like {example!r}.")
        return self.tasks[task_id]

    def toolset(self, task: Task) -> Toolset:
        """The tools that `task` is shown and may call. `end_turn` is outside the rules: no turn could end otherwise."""
        tools, needs_reply = key = self.backend.tools(task), self.backend.needs_reply(task)
        if (toolset := self._toolsets.get((key, task.role, task.access))) is None:
            names = [tool.name for tool in tools] + [END_TURN] * needs_reply
            try:
                allowed = allowed_tools(names, task.role, task.access)
            except SetupError as error:
                raise SetupError(f"Task {task.id!r}: {error}") from None
            toolset = Toolset([tool for tool in tools if tool.name in allowed] + [_END_TURN] * needs_reply)
            self._toolsets[key, task.role, task.access] = toolset
        return toolset

    def start(self, task: Task, after: Promise[None] | None = None) -> Episode:
        """Begin an episode without waiting for it."""
        if self._closing is not None:
            raise SetupError("This AgentEnv is closed. Train inside its `with` block, or make a new one.")
        return Episode(self, task, after)

    # Everything below runs on the loop.

    def admit(self, episode: Episode) -> None:
        self._episodes.add(episode)
        if self._closing is not None:
            episode.abort()

    def dismiss(self, episode: Episode) -> None:
        self._episodes.discard(episode)

    def tear_down(self, stage: Stage) -> "asyncio.Task[None]":
        teardown = asyncio.create_task(self._tear_down(stage))
        self._teardowns.add(teardown)
        teardown.add_done_callback(self._teardowns.discard)
        return teardown

    async def _tear_down(self, stage: Stage) -> None:
        try:
            await stage.close(self.settings.close_timeout, close_again=partial(self.tear_down, stage))
        except Exception as error:
            self.log.failure("failed_teardowns", classify(error, "close"), stage.context.task)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await asyncio.sleep(0)  # episodes that were just posted get admitted first
        while self._episodes or self._teardowns:
            await asyncio.wait(
                [*(asyncio.wrap_future(episode.abort()) for episode in self._episodes), *self._teardowns]
            )
        try:
            await self.backend.close()
        except Exception:
            logger.exception("%s: closing failed.", self.backend.name)


def _restore(backend: Backend, tasks: list[Task], settings: Settings, uid: str) -> Source:
    """In the process that made it, a source unpickles to itself, so that its `close()` covers every episode."""
    return _sources.get(uid) or Source(backend, tasks, settings, uid)
