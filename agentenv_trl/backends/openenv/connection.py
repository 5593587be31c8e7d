"""One WebSocket, which is one session on the server.

OpenEnv's messages have no ids. So one request is in flight at a time, and a connection on which anything went wrong
is never used again: a late answer would be taken for the next one's. Nothing here reconnects or sends twice.
"""

import asyncio
import contextlib
import json
import logging
import time
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from agentenv_trl.backends.remote.address import Address
from agentenv_trl.backends.remote.http import BRIEF_SECONDS
from agentenv_trl.core import deadline
from agentenv_trl.core.content import MAX_MESSAGE_BYTES
from agentenv_trl.core.errors import CrashError, WorldError
from agentenv_trl.core.hosts import is_loopback

_OPEN_SECONDS = 30.0
_PING_TIMEOUT = 120.0
_SURVIVED = ("INVALID_JSON", "UNKNOWN_TYPE", "VALIDATION_ERROR", "EXECUTION_ERROR")

# At DEBUG, websockets logs the handshake's headers, token and all. No setting reaches a logger outside the tree.
_SILENT = logging.Logger("agentenv_trl.websockets", logging.CRITICAL)


@dataclass(frozen=True)
class StepResult:
    """A server's answer to a reset or an action."""

    observation: dict[str, Any]
    reward: float | None
    done: bool
    metadata: dict[str, Any]


class ServerError(WorldError):
    """A message of the type `error`."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.code, self.text = data, str(data.get("code")), str(data.get("message"))
        super().__init__(f"the server answered {self.code:.40}: {self.text:.1000}", "server_error")


def bad_reply(what: str) -> WorldError:
    return WorldError(f"the server sent {what}", "bad_reply")


def encode(value: Any) -> str:
    """JSON that escapes no letters, since escapes take up to three times the bytes. Only a lone surrogate needs one."""
    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python).encode(errors="backslashreplace").decode()


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc


class OpenEnvConnection:
    def __init__(self, socket: ClientConnection) -> None:
        self.opened_at = time.monotonic()
        self._socket = socket
        self._failure: tuple[str, str] | None = None
        self._was_too_big = False
        self._answer: asyncio.Future[str | bytes | None] | None = None
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, address: Address, timeout: float) -> "OpenEnvConnection":
        socket = await _ConnectWithoutRedirects(
            f"ws{address.url.removeprefix('http')}/ws",
            additional_headers=address.headers,
            ssl=address.tls,
            compression=None,  # Its buffers would cost more than the rest of a game.
            open_timeout=min(timeout, _OPEN_SECONDS),
            ping_timeout=_PING_TIMEOUT,
            max_size=MAX_MESSAGE_BYTES,
            logger=_SILENT,
            proxy=address.uses_proxy or None,
            # Across a network, a host's first address may be silent, as IPv6 often is. This tries its next one too.
            happy_eyeballs_delay=None if is_loopback(address.host) else 0.25,
        )
        return cls(socket)

    @property
    def healthy(self) -> bool:
        return self._failure is None

    async def play(self, kind: str, data: dict[str, Any]) -> StepResult:
        """Send a `reset` or a `step`."""
        answer = await self.request({"type": kind, "data": data}, "observation")
        observation, reward, done = answer.get("observation"), answer.get("reward"), answer.get("done", False)
        if not (isinstance(observation, dict) and isinstance(reward, int | float | None) and isinstance(done, bool)):
            raise self.drop(bad_reply(f"a malformed observation: {answer!r:.200}"))
        inner = observation.pop("metadata", None)
        metadata = answer.get("metadata") or inner
        return StepResult(observation, reward, done, metadata if isinstance(metadata, dict) else {})

    async def request(self, message: dict[str, Any], expected: str) -> dict[str, Any]:
        match reply := self._parse(await self._exchange(encode(message))):
            case {"type": "error", "data": dict(data)}:
                error = ServerError(data)
                raise error if error.code in _SURVIVED else self.drop(error)
            case {"type": kind, "data": dict(data)} if kind == expected:
                return data
        raise self.drop(bad_reply(f"{reply!r:.200} where {expected!r} was due"))

    async def check_alive(self) -> None:
        """Raise unless the server answers a ping. It does so during a slow step, but not on a half-open connection."""
        try:
            async with deadline.within(BRIEF_SECONDS):
                await (await self._socket.ping())
        except (ConnectionClosed, TimeoutError):
            raise self.drop(WorldError("the server no longer answers, even to a ping", "connection_lost")) from None

    def drop(self, error: WorldError) -> WorldError:
        """Cut the connection, so that every later request fails as this one did."""
        self._failure = self._failure or (str(error), error.cause)
        self._socket.transport.abort()
        return error

    async def close(self) -> None:
        """Wait for the server to hang up, since only then has it freed the session for the next game."""
        try:
            if self.healthy:
                with contextlib.suppress(ConnectionClosed, TimeoutError):
                    async with asyncio.timeout(BRIEF_SECONDS):
                        await self._socket.send('{"type": "close"}')
                        await self._socket.wait_closed()
        finally:
            self.drop(WorldError("the connection is closed", "connection_lost"))
        await asyncio.wait([self._reader])

    async def _exchange(self, text: str) -> str | bytes:
        if self._answer is not None:
            raise self.drop(WorldError("two requests at once: await each step before the next", "overlapping_steps"))
        if self._failure is not None:
            raise WorldError(*self._failure)
        answer: asyncio.Future[str | bytes | None] = asyncio.get_running_loop().create_future()
        self._answer = answer
        try:
            with contextlib.suppress(ConnectionClosed):  # `_read` records why it closed.
                await self._socket.send(text)
            frame = await answer
        except BaseException:
            # The socket stays open until `close`, so that `check_alive` can still ping the server.
            self._failure = self._failure or ("an earlier request was given up on", "connection_lost")
            raise
        finally:
            self._answer = None
        if frame is None and self._was_too_big:  # The model can ask for a huge result.
            raise CrashError(f"the answer takes more than {MAX_MESSAGE_BYTES >> 20} MiB", "answer_too_big")
        if frame is None:
            assert self._failure is not None
            raise WorldError(*self._failure)
        return frame

    def _parse(self, frame: str | bytes) -> Any:
        try:
            return json.loads(frame)
        except (ValueError, RecursionError):
            raise self.drop(bad_reply(f"something that is not JSON: {frame[:80]!r}")) from None

    async def _read(self) -> None:
        try:
            while True:
                frame = await self._socket.recv()
                if not self.healthy:
                    continue
                if self._answer is None or self._answer.done():
                    self.drop(bad_reply(f"a message that nothing asked for: {frame[:200]!r}"))
                    return
                self._answer.set_result(frame)
        except ConnectionClosed as closed:
            self._was_too_big = closed.sent is not None and closed.sent.code == CloseCode.MESSAGE_TOO_BIG
            self.drop(WorldError(f"the connection was lost: {closed}", "connection_lost"))
            if self._answer is not None and not self._answer.done():
                self._answer.set_result(None)
