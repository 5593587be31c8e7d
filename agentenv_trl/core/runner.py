"""Builds one world, resets it and tears it down. An episode makes a new runner for each try at a reset."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.content import as_text, defuse
from agentenv_trl.core.task import Task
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

    async def open(self, timeout: float | None) -> str:
        """Build and reset the world within `timeout` in all, and return its observation."""
        loop = asyncio.get_running_loop()
        started = loop.time()

        async def step(function: Callable[..., Any]) -> Any:
            spent = round(loop.time() - started, 1)
            return await self.executor.run(function, None if timeout is None else max(timeout - spent, 0.001))

        task = self.context.task
        if task.config:  # a world that changes its config must not change the next rollout's
            task = self.context.task = task.model_copy(update={"config": copy.deepcopy(task.config)})
        await step(self._build_async if inspect.iscoroutinefunction(self._backend.make) else self._build)
        if preparation := self._backend.preparation(self.world, self.context):
            await step(preparation)
        if overrides(type(self.world), "reset"):
            await step(partial(self.world.reset, task))
        observation = await step(self.world.observe) if self._backend.observes(task) else None
        self._opened = True
        return "" if observation is None else defuse(as_text(observation))

    def _build(self) -> None:
        self._adopt(self._backend.make())

    async def _build_async(self) -> None:
        making = self._backend.make()
        self._adopt(await making if inspect.isawaitable(making) else making)

    def _adopt(self, world: Any) -> None:
        attach(world, self.context)
        self._world = world

    async def close(self, timeout: float | None, close_again: Callable[[], object]) -> None:
        """Tear down. A reset that outlasts its grace may still take things, so `close_again` runs when it returns."""
        self.context.on_finish = None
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
                if self.context.workspace.exists:
                    await self.executor.run(self.context.workspace.remove, timeout)
            finally:
                self.executor.release()
