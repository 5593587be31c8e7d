"""Handing work and results between threads, cheaply: a batch of thousands does both for every call."""

import asyncio
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_BURST = 32
_PENDING: Any = object()
_lock = threading.Lock()
_local = threading.local()


class Inbox:
    """Calls back on one loop, in order, from any thread. A burst of posts wakes the loop once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._posts: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._awake = False

    def post(self, callback: Callable[..., object], *args: Any) -> None:
        self._posts.append((callback, args))
        if not self._awake:
            try:
                self._awake = True
                self.loop.call_soon_threadsafe(self._drain)
            except BaseException:  # a Ctrl-C between the two lines must not leave the loop asleep for good
                self._awake = False
                raise

    def _drain(self) -> None:
        # A few at a time: what a quick call allocates is then freed before the garbage collector promotes it.
        for _ in range(min(_BURST, len(self._posts))):
            callback, args = self._posts.popleft()
            self.loop.call_soon(callback, *args)
        self._awake = False
        if self._posts:
            self._awake = True
            self.loop.call_soon(self._drain)


class Promise(Future[T]):
    """A future that cannot fail or be cancelled, at a tenth of the memory. Any event loop can await it.

    It suits `asyncio.wrap_future`, but not `concurrent.futures.wait`.
    """

    __slots__ = ("_callbacks", "_value")

    def __init__(self) -> None:
        self._value: T = _PENDING
        self._callbacks: tuple[Callable[[Future[T]], object], ...] = ()

    def __repr__(self) -> str:
        return f"<Promise {self._value!r:.60}>" if self.done() else "<Promise pending>"

    def done(self) -> bool:
        return self._value is not _PENDING

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def exception(self, timeout: float | None = None) -> None:
        self.result(timeout)

    def set_result(self, result: T) -> None:
        with _lock:
            self._value = result
        callbacks, self._callbacks = self._callbacks, ()
        for callback in callbacks:
            with contextlib.suppress(RuntimeError):  # the waiter's loop has closed
                callback(self)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with _lock:
            if self._value is _PENDING:
                self._callbacks += (fn,)
                return
        fn(self)

    def result(self, timeout: float | None = None) -> T:
        if self._value is _PENDING:
            gate = threading.Lock()
            gate.acquire()
            self.add_done_callback(lambda _: gate.release())
            if not gate.acquire(timeout=-1 if timeout is None else timeout):
                raise TimeoutError
        return self._value

    def __await__(self) -> Generator[Any, None, T]:
        if self._value is _PENDING:
            waiter = _Waiter()
            self.add_done_callback(waiter)
            yield from waiter.woken
        return self._value


class _Waiter:
    __slots__ = ("inbox", "woken")

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        if getattr(_local, "inbox", None) is None or _local.inbox.loop is not loop:
            _local.inbox = Inbox(loop)
        self.inbox, self.woken = _local.inbox, loop.create_future()

    def __call__(self, promise: object) -> None:
        self.inbox.post(wake, self.woken)


def wake(waiter: "asyncio.Future[None] | None", *_: object) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
