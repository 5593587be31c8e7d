"""Threads for blocking code. There is no cap, so a hung call starves nobody, and all are daemons, so exit is prompt."""

import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Returned = tuple[Any, BaseException | None]
"""Errors travel as values: asyncio would let a SystemExit end the loop, and cannot raise a StopIteration."""

_IDLE_SECONDS = 60
_idle: dict["Worker", None] = {}  # an ordered set; its single operations are atomic

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def capture(function: Callable[[], Any]) -> Returned:
    try:
        return function(), None
    except BaseException as error:
        return None, error


async def capture_async(awaitable: Awaitable[Any]) -> Returned:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


class Worker:
    """A thread that runs jobs in order for whoever leased it."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="agentenv-world", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            # Some Pythons start no thread during exit, where teardowns must still run: `submit` runs them in place.
            if threading.main_thread().is_alive():
                raise

    @staticmethod
    def lease() -> "Worker":
        try:
            return _idle.popitem()[0]
        except KeyError:
            return Worker()

    def submit(self, job: Callable[[], object]) -> None:
        if self._thread.ident is None:
            job()
        else:
            self._jobs.put(job)

    def release(self) -> None:
        """Offer the thread to others. Call this only when it has no job left but the one that is calling."""
        _idle[self] = None

    def retire(self) -> None:
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join()

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                if _idle.pop(self, False) is None:
                    return
                continue
            if job is None:
                return
            job()
            del job  # or an idle thread would keep the last world alive


def retire_idle_workers() -> None:
    while _idle:
        Worker.lease().retire()


class ElasticExecutor(ThreadPoolExecutor):
    """The same threads behind the interface that asyncio wants for `to_thread`."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        worker = Worker.lease()

        def job() -> None:
            value, error = capture(lambda: fn(*args, **kwargs))
            worker.release()
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

        worker.submit(job)
        return future
