"""Runs one world's methods, `def` or `async def`, one at a time and each under a deadline."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from agentenv_trl.core import deadline, runtime
from agentenv_trl.core.deadline import Deadline
from agentenv_trl.core.failures import as_crash
from agentenv_trl.core.threads import JobThread, Returned, capture, capture_async

MAX_PINNED_THREADS = 2048


class SerialExecutor:
    """With `pinned`, blocking methods share one thread, as a `sqlite3` connection or a browser driver needs."""

    __slots__ = ("_home", "_home_busy", "_pinned", "_running", "has_overrun", "timed")
    _homes = threading.Semaphore(MAX_PINNED_THREADS)

    def __init__(self, pinned: bool = False, timed: bool = True) -> None:
        self._pinned, self.timed = pinned, timed
        self.has_overrun = False
        """Whether any method has missed its deadline, or was cancelled."""
        self._home: JobThread | None = None
        self._home_busy: asyncio.Future[Returned] | None = None
        self._running: asyncio.Future[Returned] | None = None

    @property
    def overdue(self) -> "asyncio.Future[Returned] | None":
        """The last method, if it missed its deadline or was cancelled, and has not returned yet."""
        return self._running if self._running is not None and not self._running.done() else None

    async def run(self, function: Callable[..., Any], timeout: float | None) -> Any:
        """Call `function`, without arguments. Past `timeout`, it is cancelled or, if it blocks, left behind."""
        with Deadline(timeout if self.timed else None) as limit:
            if inspect.iscoroutinefunction(function):
                value = await self._await(function(), limit)
            else:
                value = await self._wait(self._start_thread(function, limit), limit)
            # A decorator may hide an `async def` behind a plain function.
            return await self._await(value, limit) if inspect.iscoroutine(value) else value

    def release(self) -> None:
        if (home := self._home) is None:
            return
        self._home = None
        self._homes.release()
        if self._is_stuck:
            home.submit(home.release)
        else:
            home.release()
        self._home_busy = None

    @property
    def _is_stuck(self) -> bool:
        """Whether an overdue method still holds the world's own thread. Other methods borrow a thread until then."""
        return self._home_busy is not None and not self._home_busy.done()

    def _start_thread(self, function: Callable[[], Any], limit: Deadline) -> "asyncio.Future[Returned]":
        thread = self._home if self._home is not None and not self._is_stuck else JobThread.lease(prefers_main=True)
        if self._home is None and self._pinned and self._homes.acquire(blocking=False):
            self._home = thread
        borrowed = thread is not self._home
        returned: asyncio.Future[Returned] = asyncio.get_running_loop().create_future()
        if not borrowed:
            self._home_busy = returned

        def job() -> None:
            token = deadline.current.set(limit)
            result = capture(function)
            deadline.current.reset(token)
            if borrowed:
                thread.release()
            runtime.post(returned.set_result, result)

        thread.submit(job)
        return returned

    async def _await(self, awaitable: Awaitable[Any], limit: Deadline) -> Any:
        # A task of its own keeps the deadline even if the method ignores cancellation.
        task = asyncio.create_task(capture_async(awaitable))
        try:
            return await self._wait(task, limit)
        finally:
            task.cancel()

    async def _wait(self, running: "asyncio.Future[Returned]", limit: Deadline) -> Any:
        self._running = running
        try:
            await limit.wait_for(running)
        finally:
            self.has_overrun |= not running.done()
        if not running.done():
            raise limit.error()
        self._running = None
        value, error = running.result()
        if error is None:
            return value
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        raise as_crash(error)
