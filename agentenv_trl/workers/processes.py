"""`runner="processes"`: a pool of forked workers. An episode has one to itself, and later episodes use it again."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field

from agentenv_trl.core import deadline, runtime
from agentenv_trl.core.errors import CrashError, SetupError
from agentenv_trl.core.failures import as_crash
from agentenv_trl.core.threads import JobThread
from agentenv_trl.core.world_runner import GRACE_SECONDS
from agentenv_trl.workers import isolation
from agentenv_trl.workers.capacity import Places
from agentenv_trl.workers.fork_server import ForkServer
from agentenv_trl.workers.interface import Worker, WorkerPool
from agentenv_trl.workers.messages import Ended, MethodCall, Return, encode, receive

FORKS_SAFELY = sys.platform == "linux"
"""On macOS, the system's own libraries may crash in a forked process. Windows cannot fork."""
_IS_CLEAN = "is_clean"


class ProcessOptions(BaseModel, frozen=True):
    """The `runner_kwargs`."""

    workers: Annotated[int, Field(ge=1)] | None = None


class ProcessWorker(Worker):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._socket = connection
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[Return | None]] = {}
        self._end: str | None = None
        self._opening = asyncio.ensure_future(asyncio.open_connection(sock=connection))
        self._reading = asyncio.create_task(self._read())

    @property
    def alive(self) -> bool:
        return self._end is None

    async def call(self, method: str, *arguments: Any) -> Any:
        _, writer = await asyncio.shield(self._opening)
        if self.alive:
            message = encode(MethodCall(number := next(self._numbers), method, arguments))
            self._unanswered[number] = asyncio.get_running_loop().create_future()
            writer.write(message)
            try:
                if (returned := await self._unanswered[number]) is not None:
                    if returned.error is not None:
                        raise returned.error
                    return returned.value
            finally:
                del self._unanswered[number]
        raise CrashError(f"its worker process {self._end}", "worker_died")

    async def is_clean(self) -> bool:
        """Whether it is as it began. This also shows that it has started, and that it still answers."""
        return bool(await self.call(_IS_CLEAN))

    def kill(self, why: str) -> None:
        self._note_end(f"was killed, since {why}")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def _read(self) -> None:
        reader, writer = await self._opening
        # asyncio refers to a reader weakly. At exit it would collect this task of an idle worker's, with a warning.
        vars(writer.transport.get_protocol())["worker"] = self
        try:
            while isinstance(message := await receive(reader), Return):
                if (answer := self._unanswered.get(message.number)) is not None and not answer.done():
                    answer.set_result(message)
            self._note_end(message.how if isinstance(message, Ended) else "has ended")
        finally:
            self.kill("its connection was lost")
            writer.transport.abort()

    def _note_end(self, how: str) -> None:
        self._end = self._end or how
        for answer in self._unanswered.values():
            if not answer.done():
                answer.set_result(None)


class ProcessPool(WorkerPool[ProcessWorker]):
    """`make_service` runs once in each worker. At most `limit` workers are busy at once."""

    def __init__(
        self, make_service: Callable[[], object], limit: int | None = None, start_timeout: float | None = None
    ) -> None:
        if not hasattr(os, "fork"):
            raise SetupError('This system cannot fork a process. Use runner="threads".')
        self._make_service, self._limit, self._start_timeout = make_service, limit, start_timeout
        self._forget()

    def _forget(self) -> None:
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._server: ForkServer | None = None
        self._places: Places | None = None
        self._idle: list[ProcessWorker] = []
        self._busy: set[ProcessWorker] = set()

    def prepare(self, afresh: bool = False) -> None:
        """Take the copy of the program that workers start from. With `afresh`, replace one that is not in use."""
        if self._owner != os.getpid():  # A forked process leaves its parent's workers alone.
            self._forget()
        with self._lock:
            if afresh and not self._busy:
                self._stop()
            self._server = self._server or ForkServer(partial(_serve, self._make_service))

    async def take(self, can_wait: bool) -> ProcessWorker:
        self.prepare()
        places = self._places = self._places or Places(self._limit)
        await places.take(can_wait)
        try:
            async with deadline.within(self._start_timeout):
                return await self._ready_worker()
        except BaseException:
            places.give_back()
            raise

    async def _ready_worker(self) -> ProcessWorker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).alive:
                    self._busy.add(worker)
                    return worker
            self._busy.add(worker := ProcessWorker(self._connect()))
        try:
            await worker.is_clean()
        except BaseException:
            self._busy.discard(worker)
            worker.kill("it did not start")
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

    async def give_back(self, worker: ProcessWorker) -> None:
        """A worker that has left a process running is killed with it, so that nothing outlives its episode."""
        is_kept = False
        try:
            with contextlib.suppress(CrashError, TimeoutError):
                async with deadline.within(GRACE_SECONDS):
                    is_kept = not worker.retired and await worker.is_clean()
        finally:
            with self._lock:
                self._busy.discard(worker)
                self._idle.append(worker) if is_kept else worker.kill("it was retired")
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


def _serve(make_service: Callable[[], object], connection: socket.socket) -> None:
    """The worker's own side. Its loop takes the calls, and its main thread runs their blocking code."""
    main = JobThread(is_main=True)
    main.release()
    serving = runtime.submit(_answer_calls(make_service(), connection))
    serving.add_done_callback(lambda _: os._exit(0))
    main.work()


async def _answer_calls(service: object, connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    running: set[asyncio.Task[None]] = set()
    folder = os.getcwd()

    async def answer(call: MethodCall) -> None:
        try:
            is_ours = call.method == _IS_CLEAN
            value = isolation.is_clean(folder) if is_ours else await getattr(service, call.method)(*call.arguments)
            message = encode(Return(call.number, value))
        except Exception as error:
            message = encode(Return(call.number, None, as_crash(error)))
        isolation.flush_output()  # A worker is killed, so nothing would do this at its exit.
        writer.write(message)

    while (call := await receive(reader)) is not None:
        running.add(task := asyncio.create_task(answer(call)))
        task.add_done_callback(running.discard)
