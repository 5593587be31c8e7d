"""Hands out workers, each to one episode at a time, and keeps them for later ones."""

import asyncio
import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial

from agentenv_trl.core import deadline
from agentenv_trl.core.errors import CrashError, SetupError
from agentenv_trl.core.runner import GRACE_SECONDS
from agentenv_trl.workers.fork_server import ForkServer
from agentenv_trl.workers.places import Places
from agentenv_trl.workers.worker import Worker, serve

FORKS_SAFELY = sys.platform == "linux"
"""On macOS, the system's own libraries may crash in a forked process. Windows cannot fork."""


class WorkerPool:
    """`make_service` runs once in each worker. `prepare` may be called from any thread, and the rest from one loop."""

    def __init__(self, make_service: Callable[[], object], limit: int | None = None) -> None:
        if not hasattr(os, "fork"):
            raise SetupError('This system cannot fork a process. Use runner="threads".')
        self._make_service, self._limit = make_service, limit
        self._forget()

    def _forget(self) -> None:
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._server: ForkServer | None = None
        self._places: Places | None = None
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()

    def prepare(self, afresh: bool = False) -> None:
        """Take the copy of the program that workers start from. With `afresh`, replace one that is not in use."""
        if self._owner != os.getpid():  # A forked process leaves its parent's workers alone.
            self._forget()
        with self._lock:
            if afresh and not self._busy:
                self._stop()
            self._server = self._server or ForkServer(partial(serve, self._make_service))

    async def take(self, can_wait: bool, start_timeout: float | None = None) -> Worker:
        """A worker that is ready. The caller must `give_back`."""
        self.prepare()
        places = self._places = self._places or Places(self._limit)
        await places.take(can_wait)
        try:
            async with deadline.within(start_timeout):
                return await self._ready_worker()
        except BaseException:
            places.give_back()
            raise

    async def _ready_worker(self) -> Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).alive:
                    self._busy.add(worker)
                    return worker
            self._busy.add(worker := Worker(self._connect()))
        try:
            await worker.is_clean()
        except BaseException:
            self._busy.discard(worker)
            worker.kill()
            raise
        return worker

    def _connect(self) -> socket.socket:
        if self._server is not None:
            with contextlib.suppress(ConnectionError):
                return self._server.start_worker()
        self._stop()
        self.prepare()
        assert self._server is not None
        return self._server.start_worker()

    async def give_back(self, worker: Worker, is_reusable: bool) -> None:
        """A worker that has left a process running is killed with it, so that nothing outlives its episode."""
        is_kept = False
        try:
            with contextlib.suppress(CrashError, TimeoutError):
                async with deadline.within(GRACE_SECONDS):
                    is_kept = is_reusable and await worker.is_clean()
        finally:
            with self._lock:
                self._busy.discard(worker)
                self._idle.append(worker) if is_kept else worker.kill()
            assert self._places is not None
            self._places.give_back()

    async def close(self) -> None:
        if self._owner == os.getpid():
            await asyncio.to_thread(self._stop)

    def _stop(self) -> None:
        with self._lock:
            server, self._server, self._idle = self._server, None, []
        if server is not None:
            server.stop()
