"""Instances of the user's class outlive episodes, since reward functions read them and TRL's classes expect reuse."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from agentenv_trl.core.errors import logger
from agentenv_trl.core.world_runner import GRACE_SECONDS
from agentenv_trl.workers.signals import SignalAwareExecutor


class Instance:
    """One object of the user's, and the one thread that all its blocking code runs on, from `__init__` to `close`."""

    def __init__(self) -> None:
        self.target: Any = None
        self.healthy = True
        """False once a method has failed or was cancelled. The object's state is then unknown, so it is not reused."""
        self.closed = False
        self._executor = SignalAwareExecutor(pinned=True)
        self._lock = asyncio.Lock()

    async def build(self, factory: Callable[[], Any]) -> None:
        await self.run(lambda: setattr(self, "target", factory()))

    async def run(self, function: Callable[[], Any]) -> Any:
        async with self._lock:
            return await self._executor.run(function, None)  # The episode enforces the deadlines.

    async def close(self, timeout: float | None, on_late_return: Callable[[], object]) -> None:
        """A method that is still running may open more resources, so `on_late_return` should close again."""
        self.closed = True
        may_close = self.target is None or has_close(type(self.target))
        if may_close and (late := self._executor.overdue) is not None:
            await asyncio.wait([late], timeout=GRACE_SECONDS)
            if not late.done():
                late.add_done_callback(lambda _: on_late_return())
        try:
            if has_close(type(self.target)):
                await self._executor.run(self.target.close, timeout)
        finally:
            self._executor.release()


def has_close(cls: type) -> bool:
    return callable(getattr(cls, "close", None))


class InstancePool:
    """Everything here runs on the loop."""

    def __init__(self, close_timeout: float | None) -> None:
        self.reuse = True
        self._close_timeout = close_timeout
        self._idle: list[Instance] = []
        self._open: set[Instance] = set()
        self._background: set[asyncio.Task[None]] = set()

    def take(self) -> Instance:
        """An idle instance, or one that is yet to be built."""
        instance = self._idle.pop() if self._idle else Instance()
        self._open.add(instance)
        return instance

    async def give_back(self, instance: Instance) -> None:
        if instance not in self._open:
            return
        if self.reuse and instance.healthy:
            self._idle.append(instance)
        else:
            await self._close_one(instance)

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine that `close` waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def close(self) -> None:
        self.reuse = False
        while self._open or self._background:
            self._idle.clear()
            for instance in self._open:
                self._close_later(instance)
            self._open.clear()
            await asyncio.wait(self._background)

    async def _close_one(self, instance: Instance) -> None:
        self._open.discard(instance)
        await instance.close(self._close_timeout, partial(self._close_later, instance))

    def _close_later(self, instance: Instance) -> None:
        async def close() -> None:
            try:
                await self._close_one(instance)
            except Exception:
                logger.exception("%s.close() failed.", type(instance.target).__name__)

        self.in_background(close())
