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
    def __init__(self, name: str = "agentenv-loop") -> None:
        self.loop = asyncio.new_event_loop()
        # asyncio's own pool has a few threads, which would queue the `to_thread` calls of a large batch.
        self.loop.set_default_executor(ElasticExecutor())
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        # A `sys.exit()` in any task ends `run_forever`. That task has the exception too, so only its episode fails.
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


_runtime: LoopThread | None = None
_starting = threading.Lock()


def _get() -> LoopThread:
    global _runtime
    if _runtime is None:
        with _starting:
            _runtime = _runtime or LoopThread()
    return _runtime


def _forget_after_fork() -> None:
    global _runtime, _starting
    _runtime, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


def post(callback: Callable[..., object], *args: Any) -> None:
    """Call back on the loop, in order, from any thread."""
    _get().loop.call_soon_threadsafe(callback, *args)


def submit(coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
    return asyncio.run_coroutine_threadsafe(coroutine, _get().loop)


def answers(loop: asyncio.AbstractEventLoop, seconds: float) -> bool:
    """Whether a loop on another thread gets round to a callback in time. Blocking code in an `async def` stops it."""
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    return answered.wait(seconds)


def loop() -> asyncio.AbstractEventLoop:
    return _get().loop


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop and wait for it."""
    return wait(submit(coroutine))


def is_on_loop() -> bool:
    return _runtime is not None and threading.current_thread() is _runtime.thread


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
