"""One event loop on one background thread runs all episodes, so a caller's own loop (Jupyter's) is no problem."""

import asyncio
import contextlib
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from agentenv_trl.core.threads import ElasticExecutor

T = TypeVar("T")


class LoopThread:
    """An event loop on a thread of its own. It starts at first use, and a forked process starts its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.abandon()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.abandon)

    def abandon(self) -> None:
        """Start a new loop at the next use."""
        self.thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def get(self) -> asyncio.AbstractEventLoop:
        if (loop := self._loop) is None:
            with self._starting:
                loop = self._loop = self._loop or self._start()
        return loop

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        # asyncio's own pool has a few threads, which would queue the `to_thread` calls of a large batch.
        loop.set_default_executor(ElasticExecutor())
        self.thread = threading.Thread(target=_run_forever, args=[loop], name=self._name, daemon=True)
        self.thread.start()
        return loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    # A `sys.exit()` in any task ends `run_forever`. That task has the exception too, so only its episode fails.
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class _Inbox:
    """The callbacks that other threads have for one loop.

    Waking a loop is a system call, at which the threads also trade the interpreter. A whole batch posts at once, so
    all that comes before the loop has woken shares one such call. There is no lock that a Ctrl-C could leave held.
    """

    def __init__(self) -> None:
        self._callbacks: deque[tuple[contextvars.Context, Callable[..., object], tuple[Any, ...]]] = deque()
        self._reads = 0
        self._woken_at = -1
        """What `_reads` was before the last wake-up. If it still is, the loop has yet to look."""

    def put(self, loop: asyncio.AbstractEventLoop, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._callbacks.append((contextvars.copy_context(), callback, args))
        if (reads := self._reads) != self._woken_at:
            loop.call_soon_threadsafe(self._read, loop)
            self._woken_at = reads

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        self._reads += 1
        for _ in range(len(self._callbacks)):
            context, callback, args = self._callbacks.popleft()
            try:
                context.run(callback, *args)
            except BaseException:  # The loop reports the error, and the other callbacks must still run.
                loop.call_soon(self._read, loop)
                raise


_episodes = LoopThread("agentenv-loop")
_inboxes: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Inbox]" = weakref.WeakKeyDictionary()


def _post_to(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    (_inboxes.get(loop) or _inboxes.setdefault(loop, _Inbox())).put(loop, callback, args)


def post(callback: Callable[..., object], *args: Any) -> None:
    """Call back on the loop, in order, from any thread."""
    _post_to(_episodes.get(), callback, *args)


def submit(coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
    return asyncio.run_coroutine_threadsafe(coroutine, _episodes.get())


def answers(loop: asyncio.AbstractEventLoop, seconds: float) -> bool:
    """Whether a loop on another thread gets round to a callback in time. Blocking code in an `async def` stops it."""
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    return answered.wait(seconds)


def loop() -> asyncio.AbstractEventLoop:
    return _episodes.get()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop and wait for it."""
    return wait(submit(coroutine))


def is_on_loop() -> bool:
    return threading.current_thread() is _episodes.thread


def wait(future: "Future[T]") -> T:
    if is_on_loop() and not future.done():
        raise RuntimeError("An `async def` method of a world cannot wait for another episode. Make it a plain `def`.")
    return future.result()


def waiter_for(future: "Future[Any]") -> "asyncio.Future[None]":
    """It is done once `future` is. This does half the work of `asyncio.wrap_future`, and cancels nothing."""
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[None] = loop.create_future()
    future.add_done_callback(lambda _: None if loop.is_closed() else _post_to(loop, _wake, waiter))
    return waiter


def _wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


class AwaitableFuture(Future[T]):
    """Any thread can wait for it, and any event loop can await it. A waiter who gives up does not cancel it."""

    def cancel(self) -> bool:
        return False

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            yield from waiter_for(self)
        return self.result()
