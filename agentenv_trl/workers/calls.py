"""Calls a function in a worker, for graders that may hang or that need signals."""

import asyncio
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from agentenv_trl.core import deadline
from agentenv_trl.core.errors import CrashError, WorldError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.runtime import LoopThread
from agentenv_trl.workers.pool import WorkerPool

T = TypeVar("T")


class _Caller:
    async def run(self, function: Callable[[], Any]) -> Any:
        return await SerialExecutor().run(function, None)


class FunctionWorkers:
    """Functions and their arguments are pickled. The workers end with the program."""

    def __init__(self) -> None:
        self._pool = WorkerPool(_Caller, os.cpu_count()) if hasattr(os, "fork") else None

    def prepare(self) -> None:
        """Call this once the functions' libraries are imported, and before a model loads."""
        if self._pool is not None:
            self._pool.prepare()

    def call(self, function: Callable[[], T], seconds: float) -> T:
        """Run it on a worker's main thread. If it takes longer than `seconds`, the worker is killed."""
        if self._pool is None:
            return function()
        return asyncio.run_coroutine_threadsafe(_call(self._pool, function, seconds), _loop(os.getpid())).result()


async def _call(pool: WorkerPool, function: Callable[[], T], seconds: float) -> T:
    try:
        worker, has_returned = await pool.take(can_wait=True), False
    except CrashError as error:
        raise WorldError(f"a grader has no worker: {error}", "no_worker") from None
    try:
        async with deadline.within(seconds):
            value: T = await worker.call("run", function)
        has_returned = True
        return value
    finally:
        await pool.give_back(worker, has_returned)


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """The episodes' own loop will not do, since an `async def score` calls a grader from it."""
    return LoopThread("agentenv-graders").loop
