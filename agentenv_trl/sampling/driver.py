"""Rollouts run on the background loop, and the model on the caller's thread. A driver connects the two."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from agentenv_trl.core import runtime

T = TypeVar("T")
_WAKE_SECONDS = 0.5


class Driver:
    """`run` lends the caller's thread to a coroutine. A subclass also uses that thread to sample."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, job: Callable[[], object]) -> None:
        """Run `job` on the caller's thread, in order. An exception in it ends `run`."""
        self._jobs.put(job)

    async def call(self, function: Callable[[], T]) -> T:
        """Run blocking code on the caller's thread, and wait for its result."""
        result: Future[T] = Future()

        def job() -> None:
            if result.set_running_or_notify_cancel():
                started = time.perf_counter()
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(RuntimeError(str(error)) if isinstance(error, StopIteration) else error)
                self._waited(time.perf_counter() - started)

        self.post(job)
        return await asyncio.wrap_future(result)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        playing = runtime.submit(coroutine)
        playing.add_done_callback(lambda _: self.post(lambda: None))
        try:
            while True:
                done = playing.done()
                while not self._jobs.empty():
                    self._jobs.get()()
                if self._has_work() and not (done and playing.exception()):
                    self._work()
                elif done:
                    return playing.result()
                elif not playing.done():
                    self._wait_for_a_job()
        finally:
            playing.cancel()

    def _wait_for_a_job(self) -> None:
        started = time.perf_counter()
        job = None
        while job is None:
            # Python overlooks a Ctrl-C that comes just as this thread begins to wait, until it next wakes.
            with contextlib.suppress(Empty):
                job = self._jobs.get(timeout=_WAKE_SECONDS)
        self._waited(time.perf_counter() - started)
        job()

    def _has_work(self) -> bool:
        return False

    def _work(self) -> None:
        """Do a short piece of work, such as one step of the model."""

    def _waited(self, seconds: float) -> None:
        """The thread has spent `seconds` on nothing of its own."""
