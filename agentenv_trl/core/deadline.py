"""A deadline counts only the time in which its episode could run.

A queue stops the clock, with `paused`. A frozen process cannot: a neighbour that computes `9**9**7` holds the
interpreter for seconds. So time is counted in slices, and a slice that ends late still counts as one.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Self

from agentenv_trl.core.errors import DeadlineError

_SLICES = 16

current: ContextVar["Deadline | None"] = ContextVar("deadline", default=None)
"""The innermost deadline of the running code. A thread that runs a world's method is handed it."""


class Deadline:
    """Enter it on an event loop. It may then be paused from any thread. With `None` for `seconds`, it never passes."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.passed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._outer = current.get()
        self._lock = threading.Lock()
        self._pauses = 0
        self._counted = self._counted_before = 0.0
        self._since = self.passed.get_loop().time()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._token = current.set(self)
        self._start_slice()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        with contextlib.suppress(ValueError):  # At exit, a coroutine may be closed from outside its own context.
            current.reset(self._token)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def error(self) -> DeadlineError:
        return DeadlineError(f"no answer within {self.seconds:g} s")

    def add(self, seconds: float) -> None:
        """Give back time that turned out to be a wait. A negative number takes back a pause."""
        with self._lock:
            self._counted_before -= seconds
        if self._outer is not None:
            self._outer.add(seconds)

    def pause(self, change: int) -> None:
        with self._lock:
            self._count()
            self._pauses += change
        if self._outer is not None:
            self._outer.pause(change)

    def _count(self) -> None:
        since, self._since = self._since, self.passed.get_loop().time()
        self._counted += 0 if self._pauses else self._since - since

    def _start_slice(self) -> None:
        if self.seconds is not None:
            self._timer = self.passed.get_loop().call_later(self.seconds / _SLICES, self._end_slice, self.seconds)

    def _end_slice(self, seconds: float) -> None:
        with self._lock:
            self._count()
            self._counted_before += min(self._counted, seconds / _SLICES)
            self._counted = 0.0
        if self._counted_before < seconds * 0.999:  # A timer may fire a moment early.
            self._start_slice()
        else:
            self.passed.set_result(None)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Time in this block counts against none of the running code's deadlines."""
    if (deadline := current.get()) is not None:
        deadline.pause(+1)
    try:
        yield
    finally:
        if deadline is not None:
            deadline.pause(-1)


@contextlib.asynccontextmanager
async def within(seconds: float | None) -> AsyncIterator[Deadline]:
    """Like `asyncio.timeout`, but with a `Deadline`, and it raises a `DeadlineError`."""
    is_open = True

    def interrupt(_: object) -> None:
        if is_open:
            timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            with Deadline(seconds) as deadline:
                deadline.passed.add_done_callback(interrupt)
                yield deadline
    except TimeoutError:
        if timeout.expired():
            raise deadline.error() from None
        raise
    finally:
        is_open = False
