"""A deadline counts only the time in which its episode could run.

A queue stops the clock, with `paused`. A frozen process cannot: a neighbour that computes `9**9**7` holds the
interpreter for seconds. So time is counted in slices, and a slice that ends late still counts as one.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from agentenv_trl.core.errors import DeadlineError

_SLICES = 16

current: ContextVar["Deadline | None"] = ContextVar("deadline", default=None)
"""The innermost deadline of the running code. A thread that runs a world's method is handed it."""


@dataclass(eq=False)
class _Pause:
    give_up: Callable[[], object] | None
    slices: int = 0


class Deadline:
    """Enter it on an event loop. It may then be paused from any thread. With `None` for `seconds`, it never passes."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.has_passed = False
        self.on_passing: Callable[[], object] | None = None
        self._loop = asyncio.get_running_loop()
        self._outer = current.get()
        self._lock = threading.RLock()
        self._pauses: set[_Pause] = set()
        self._counted = self._counted_before = 0.0
        self._since = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        current.set(self)
        self._start_slice()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.on_passing = None  # The timer's context refers back to this deadline.
        if current.get() is self:  # The collector may close an abandoned coroutine from any other context.
            current.set(self._outer)

    @property
    def is_paused(self) -> bool:
        return bool(self._pauses)

    def error(self) -> DeadlineError:
        return DeadlineError(f"no answer within {self.seconds:g} s")

    async def wait_for(self, future: "asyncio.Future[Any]") -> None:
        """Return once the future is done or the deadline has passed. Every call comes here, so it is kept cheap."""
        if not (future.done() or self.has_passed):
            woken = self._loop.create_future()

            def wake(_: object = None) -> None:
                if not woken.done():
                    woken.set_result(None)

            future.add_done_callback(wake)
            self.on_passing = wake
            await woken

    def add(self, seconds: float) -> None:
        """Give back time that turned out to be a wait. A negative number takes back a pause."""
        with self._lock:
            self._counted_before -= seconds
        if self._outer is not None:
            self._outer.add(seconds)

    def pause(self, give_up: Callable[[], object] | None = None) -> Callable[[], None]:
        """Stop this clock and those round it, until the function that is returned is called.

        A queue may be stuck for good, so `give_up` is called if the pause lasts as long as the whole deadline.
        """
        pause, resume_outer = _Pause(give_up), None if self._outer is None else self._outer.pause(give_up)
        with self._lock:
            self._count()
            self._pauses.add(pause)

        def resume() -> None:
            if pause in self._pauses:
                with self._lock:
                    self._count()
                    self._pauses.discard(pause)
            if resume_outer is not None:
                resume_outer()

        return resume

    def _count(self) -> None:
        since, self._since = self._since, self._loop.time()
        self._counted += 0 if self._pauses else self._since - since

    def _start_slice(self) -> None:
        if self.seconds is not None:
            self._timer = self._loop.call_later(self.seconds / _SLICES, self._end_slice, self.seconds)

    def _end_slice(self, seconds: float) -> None:
        with self._lock:
            self._count()
            self._counted_before += min(self._counted, seconds / _SLICES)
            self._counted, pauses = 0.0, list(self._pauses)
        for each in pauses:
            each.slices += 1
            if each.slices == _SLICES + 1 and each.give_up is not None:
                each.give_up()
        if self._counted_before < seconds * 0.999:  # A timer may fire a moment early.
            self._start_slice()
        else:
            self.has_passed = True
            if self.on_passing is not None:
                self.on_passing()


def pause(give_up: Callable[[], object] | None = None) -> Callable[[], None]:
    """`Deadline.pause` for the running code, if it has a deadline."""
    return (lambda: None) if (deadline := current.get()) is None else deadline.pause(give_up)


def seconds_allowed() -> float | None:
    """The length of the innermost deadline that the running code has."""
    deadline = current.get()
    while deadline is not None and deadline.seconds is None:
        deadline = deadline._outer
    return None if deadline is None else deadline.seconds


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Time in this block counts against none of the running code's deadlines."""
    resume = pause()
    try:
        yield
    finally:
        resume()


@contextlib.asynccontextmanager
async def within(seconds: float | None) -> AsyncIterator[Deadline]:
    """Like `asyncio.timeout`, but with a `Deadline`, and it raises a `DeadlineError`."""
    try:
        async with asyncio.timeout(None) as timeout:
            with Deadline(seconds) as deadline:
                deadline.on_passing = lambda: timeout.reschedule(0)
                yield deadline
    except TimeoutError:
        if timeout.expired():
            raise deadline.error() from None
        raise
