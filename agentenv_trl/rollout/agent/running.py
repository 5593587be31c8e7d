"""Calls the user's function: a `def` on a thread, and an `async def` on the agents' loop."""

import asyncio
import inspect
import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from agentenv_trl.core.runner import GRACE_SECONDS
from agentenv_trl.core.runtime import LoopThread
from agentenv_trl.core.threads import Returned, capture, capture_async

_current_run: ContextVar[object] = ContextVar("agent_run", default=None)


class _AgentsLoop(LoopThread):
    """All async agents share it, since frameworks keep clients that are tied to one loop.

    It is not the episodes' loop, where an agent that blocks would stop the endpoint and every deadline.
    """

    def __init__(self) -> None:
        super().__init__("agentenv-agents")
        self.owners: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        """The run that each task belongs to."""
        self.loop.set_task_factory(self._make_task)

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        self.owners[task := asyncio.Task(coroutine, loop=loop, **options)] = _current_run.get()
        return task


@cache
def _agents_loop(process: int) -> _AgentsLoop:
    return _AgentsLoop()


class AgentRun:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._home: _AgentsLoop | None = None
        self._name = object()
        self.returned = asyncio.create_task(self._run(function))

    async def _run(self, function: Callable[[], Any]) -> Returned:
        _current_run.set(self._name)
        is_async = inspect.iscoroutinefunction(function)
        value, error = capture(function) if is_async else await asyncio.to_thread(capture, function)
        if not inspect.isawaitable(value):  # A lambda or a decorator may also hide an `async def`.
            return value, error
        self._home = _agents_loop(os.getpid())
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(capture_async(value), self._home.loop))

    async def is_held_up(self) -> bool:
        """Whether another run blocks this one's loop. Later runs get a new loop in place of a blocked one."""
        if (home := self._home) is None:
            return False
        ping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), home.loop))
        await asyncio.wait([ping], timeout=GRACE_SECONDS)
        if ping.done():
            return False
        if home is _agents_loop(os.getpid()):
            _agents_loop.cache_clear()
        blocker = asyncio.current_task(home.loop)
        return blocker is None or home.owners.get(blocker) is not self._name
