"""Builds one world, resets it, runs its tools and tears it down. An episode makes one for each try at a reset."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.content import MAX_PICTURE_BYTES, as_text
from agentenv_trl.core.deadline import within
from agentenv_trl.core.errors import ToolError
from agentenv_trl.core.images import pictures_of
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Context, World, attach, overrides

GRACE_SECONDS = 2.0
"""How long a method that was given up on may run on before its world is closed under it."""


class WorldRunner:
    __slots__ = ("_backend", "_opened", "_world", "context", "executor")

    def __init__(self, backend: Backend, task: Task, can_wait: bool = False) -> None:
        self._backend = backend
        self._world: World | None = None
        self._opened = False
        self.context = Context(task, can_wait)
        self.executor = backend.executor()

    @property
    def world(self) -> World:
        assert self._world is not None
        return self._world

    @property
    def waits_for_a_place(self) -> bool:
        return self.context.reset_deadline is not None and self.context.reset_deadline.is_paused

    async def open(self, timeout: float | None) -> str:
        """Build and reset the world within `timeout` in all, and return its observation."""
        task, step = self.context.task, partial(self.executor.run, timeout=None)
        if task.config:
            task = self.context.task = with_own_config(task)
        try:
            async with within(timeout if self.executor.timed else None) as self.context.reset_deadline:
                await step(self._build_async if inspect.iscoroutinefunction(self._backend.make) else self._build)
                if preparation := self._backend.preparation(self.world, self.context):
                    await step(preparation)
                if overrides(type(self.world), "reset"):
                    await step(partial(self.world.reset, task))
                observation = await step(self.world.observe) if self._backend.observes(task) else None
        finally:
            self.context.reset_deadline = None
        self._opened = True
        return "" if observation is None else as_text(observation)

    async def call(self, tool: Tool, arguments: dict[str, Any], timeout: float | None) -> str:
        """Run a tool with arguments that it has parsed, and return its result as text."""
        return _as_result(await self._run(partial(tool.function, self.world, **arguments), timeout))

    async def reply(self, text: str, timeout: float | None) -> str | None:
        """Hand the model's reply to the world, and return the user's next message as text."""
        if overrides(type(self.world), "on_reply"):
            prompt = await self._run(partial(self.world.on_reply, text), timeout)
        else:
            prompt = self.world.on_reply(text)
        return None if prompt is None else _as_result(prompt)

    async def score(self, reply: str, timeout: float | None) -> Any:
        return await self._run(partial(self.world.score, reply), timeout)

    async def _run(self, function: Callable[[], Any], timeout: float | None) -> Any:
        try:
            return await self.executor.run(function, timeout)
        except TimeoutError:
            if self.context.check_overrun is not None:
                await self.context.check_overrun()
            raise

    def _build(self) -> None:
        self._world = cast(World, self._backend.make())
        attach(self._world, self.context)

    async def _build_async(self) -> None:
        self._world = await cast(Awaitable[World], self._backend.make())
        attach(self._world, self.context)

    async def close(self, timeout: float | None, close_again: Callable[[], object]) -> None:
        """Tear down. A reset that outlasts its grace may still take things, so `close_again` runs when it returns."""
        self.context.on_finish = self.context.check_overrun = None
        self.context.end()
        if not self._opened and (late_reset := self.executor.overdue) is not None:
            await asyncio.wait([late_reset], timeout=GRACE_SECONDS)
            if not late_reset.done():
                late_reset.add_done_callback(lambda _: close_again())
        self._opened = True
        try:
            if self._world is not None and overrides(type(self._world), "close"):
                await self.executor.run(self._world.close, timeout)
        finally:
            try:
                if self.context.workspace.is_made:
                    await self.executor.run(self.context.workspace.remove, timeout)
            finally:
                self.executor.release()


def with_own_config(task: Task) -> Task:
    """A world or an agent that changes its config must not change the next rollout's."""
    return task.model_copy(update={"config": copy.deepcopy(task.config)})


def _as_result(value: Any) -> str:
    try:
        text = as_text(value)
    except (ValueError, RecursionError) as error:  # The model may have asked for 9**9999, or for a binary file.
        is_bug = str(error).startswith("Circular reference")
        raise (error if is_bug else ToolError(f"The result cannot be shown: {error}")) from None
    if sum(len(picture.data) for picture in pictures_of(text).values()) > MAX_PICTURE_BYTES:
        raise ToolError(f"The result cannot be shown: its images take more than {MAX_PICTURE_BYTES >> 20} MiB.")
    return text
