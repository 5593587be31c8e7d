"""One event loop on one background thread runs all episodes, so a caller's own loop (Jupyter's) is no problem."""

import asyncio
import contextlib
import os
import threading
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


_episodes = LoopThread("agentenv-loop")


def post(callback: Callable[..., object], *args: Any) -> None:
    """Call back on the loop, in order, from any thread."""
    _episodes.get().call_soon_threadsafe(callback, *args)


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


class AwaitableFuture(Future[T]):
    """Any thread can wait for it, and any event loop can await it. A waiter who gives up does not cancel it."""

    def cancel(self) -> bool:
        return False

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            yield from asyncio.wrap_future(self)
        return self.result()
