"""One worker process. The parent calls the `async def` methods of an object that lives in it."""

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Callable
from typing import Any

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import CrashError
from agentenv_trl.core.failures import as_crash
from agentenv_trl.core.threads import JobThread
from agentenv_trl.workers import isolation
from agentenv_trl.workers.messages import Ended, MethodCall, Return, encode, receive

_IS_CLEAN = "is_clean"


class Worker:
    """The parent's handle. It is used on one event loop."""

    def __init__(self, connection: socket.socket) -> None:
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
        """The method's result. If the worker dies first, this raises the crash `worker_died`."""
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

    def kill(self) -> None:
        """End it, and every process that it started."""
        self._note_end("was killed")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def _read(self) -> None:
        reader, writer = await self._opening
        try:
            while isinstance(message := await receive(reader), Return):
                if (answer := self._unanswered.get(message.number)) is not None and not answer.done():
                    answer.set_result(message)
            self._note_end(message.how if isinstance(message, Ended) else "has ended")
        finally:
            self.kill()
            writer.transport.abort()

    def _note_end(self, how: str) -> None:
        self._end = self._end or how
        for answer in self._unanswered.values():
            if not answer.done():
                answer.set_result(None)


def serve(make_service: Callable[[], object], connection: socket.socket) -> None:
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
