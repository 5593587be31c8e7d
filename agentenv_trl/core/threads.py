"""Threads for blocking code. There is no cap, so a hung call starves nobody, and all are daemons, so exit is prompt."""

import concurrent.futures.thread
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Returned = tuple[Any, BaseException | None]
"""Errors travel as values: asyncio would let a SystemExit end the loop, and cannot raise a StopIteration."""

_IDLE_SECONDS = 60
_idle: dict["JobThread", None] = {}  # This is an ordered set, whose single operations are atomic.
_idle_main: dict["JobThread", None] = {}
"""A worker process offers its main thread here, which is the only one that can set signal handlers."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_idle_main.clear)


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


class JobThread:
    """A thread that runs jobs in order for whoever leased it."""

    def __init__(self, is_main: bool = False) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._pool = _idle_main if is_main else _idle
        if is_main:
            self._thread = threading.current_thread()
            return
        self._thread = threading.Thread(target=self.work, name="agentenv-world", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            # Some Pythons start no thread during exit, where teardowns must still run: `submit` runs them in place.
            if threading.main_thread().is_alive():
                raise

    @staticmethod
    def lease(prefers_main: bool = False) -> "JobThread":
        for pool in (_idle_main, _idle) if prefers_main else (_idle,):
            with contextlib.suppress(KeyError):
                return pool.popitem()[0]
        return JobThread()

    def submit(self, job: Callable[[], object]) -> None:
        if self._thread.ident is None:
            job()
        else:
            self._jobs.put(job)

    def release(self) -> None:
        """Offer the thread to others. Call this only when it has no job left but the one that is calling."""
        self._pool[self] = None

    def retire(self) -> None:
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join()

    def work(self) -> None:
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
            del job  # Otherwise an idle thread would keep the last world alive.


def retire_idle_threads() -> None:
    while _idle:
        JobThread.lease().retire()


def pool_threads() -> MutableMapping[threading.Thread, Any]:
    """Python's own record of the threads of every `ThreadPoolExecutor`, which it joins at exit."""
    return getattr(concurrent.futures.thread, "_threads_queues", {})


class ElasticExecutor(ThreadPoolExecutor):
    """The same threads behind the interface that asyncio wants for `to_thread`."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        thread = JobThread.lease()

        def job() -> None:
            value, error = capture(lambda: fn(*args, **kwargs))
            thread.release()
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

        thread.submit(job)
        return future
