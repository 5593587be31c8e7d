"""One HTTP session: requests go out by POST, and every reply comes back on one event stream."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from agentenv_trl.backends.a2e.messages import HostError, Message, protocol_error
from agentenv_trl.backends.a2e.options import SessionOptions
from agentenv_trl.backends.address import Address
from agentenv_trl.backends.connections import BRIEF_SECONDS, client_settings
from agentenv_trl.core.content import MAX_MESSAGE_BYTES
from agentenv_trl.core.deadline import within
from agentenv_trl.core.errors import DeadlineError, SetupError, WorldError

# Servers drop an idle connection after 5 s. A step sent just then would fail, and a step must never be sent twice.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=4, keepalive_expiry=2)


@dataclass(slots=True)
class _Request:
    reply_type: str
    episodes: list[str]
    reply: "asyncio.Future[Message | None]"


class HostSession:
    def __init__(self, address: Address, options: SessionOptions) -> None:
        self.address, self.options = address, options
        self.brief_seconds = min(options.request_timeout, BRIEF_SECONDS)
        self.capabilities: set[str] = set()
        self.listeners: set[Callable[[Message], None]] = set()
        """Each of these functions is called with every push."""
        self.failure: WorldError | None = None
        # Each session has its own client. A shared pool is searched for every request, and streams never leave it.
        self._client = httpx.AsyncClient(base_url=address.url, timeout=None, limits=_LIMITS, **client_settings(address))
        self._reader: asyncio.Task[None] | None = None
        self._unanswered: dict[str, _Request] = {}
        self._answered = asyncio.Event()

    @property
    def busy(self) -> bool:
        """Whether the host may still be working on a request, even one that was given up on."""
        return bool(self._unanswered)

    async def wait_until_free(self, seconds: float) -> None:
        """Wait for the answers that the host still owes, for at most `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.busy and self.failure is None:
                    self._answered.clear()
                    await self._answered.wait()

    async def open(self) -> None:
        async with _deadline(self.options.request_timeout, "POST /session"), self._http("POST", "/session") as response:
            self._client.headers["X-Session-Id"] = str(_decode(await response.aread()).get("session_id"))
        await self._listen()
        await self._shake_hands()

    async def revive(self) -> None:
        """Open the stream again, since a proxy may cut an idle one. This fails if the host has lost the session."""
        self.failure = None
        await self._listen()
        await self.check_alive()

    async def check_alive(self) -> None:
        """Raise unless the host answers a ping. It does so during a slow step, but not on a half-open stream."""
        try:
            await self.request("ping", self.brief_seconds)
        except TimeoutError:
            self._fail(WorldError("the host no longer answers, even to a ping", "connection_lost"))
            self.raise_if_failed()

    async def request(self, kind: str, timeout: float | None = None, /, **fields: Any) -> Message:
        """Send once, and wait for the reply for `timeout`, or else `request_timeout`."""
        self.raise_if_failed()
        message = _envelope(kind, fields)
        body = json.dumps(message, allow_nan=False)
        reply_type = "pong" if kind == "ping" else f"{kind.removesuffix('req')}resp"
        episodes = fields.get("episode_ids", [])
        request = _Request(reply_type, episodes, asyncio.get_running_loop().create_future())
        self._unanswered[message["id"]] = request
        async with _deadline(timeout or self.options.request_timeout, kind):
            await self._send(body)
            reply = await request.reply
        if reply is None:
            self.raise_if_failed()
        assert reply is not None
        if reply.get("type") == "error":
            raise HostError(kind, reply)
        if reply.get("type") != reply_type:
            raise protocol_error(f"{reply.get('type')!r:.80} in answer to {kind}")
        return reply

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise WorldError(str(self.failure), self.failure.cause)

    async def close(self) -> None:
        if self._client.is_closed:
            return
        try:
            if self.failure is None and self._reader is not None:
                with contextlib.suppress(WorldError, SetupError, TimeoutError):
                    async with asyncio.timeout(self.brief_seconds):
                        await self._send(json.dumps(_envelope("shutdown", {})))
        finally:
            self._fail(WorldError("the session was closed", "connection_lost"))
            await self._stop_reading()
            await self._client.aclose()

    async def _shake_hands(self) -> None:
        token = self.options.auth_token
        try:
            reply = await self.request(
                "handshake/req", agent_id="agentenv_trl", agent_caps=["env", "tools"], auth_token=token
            )
        except HostError as error:
            if error.code not in ("unauthorized", "version_mismatch"):
                raise
            reply = {"ok": False, "reason": f"{error.code}: {error.text}"}
        if not reply.get("ok"):
            raise SetupError(
                f"{self.address.url} refused the handshake ({reply.get('reason')!s:.300}). "
                "Check `auth_token`, and that the host speaks A2E 1.0."
            )
        accepted = [cap for cap in reply.get("accepted_caps") or () if isinstance(cap, dict)]
        self.capabilities = {str(cap.get("capability")) for cap in accepted if cap.get("enabled", True)}
        if "env" not in self.capabilities:
            raise SetupError(f"{self.address.url} lacks the capability `env`. Give the host an environment plugin.")

    async def _send(self, body: str) -> None:
        try:
            async with self._http("POST", "/send", content=body, headers={"Content-Type": "application/json"}) as reply:
                await reply.aread()  # only then can its connection serve the next request
        except WorldError as error:
            self._fail(error)
            raise

    @contextlib.asynccontextmanager
    async def _http(self, method: str, path: str, **request: Any) -> AsyncIterator[httpx.Response]:
        try:
            async with self._client.stream(method, path, **request) as response:
                if not response.is_success:
                    status = response.status_code
                    cause = "session_lost" if status == 404 and path != "/session" else "http_error"
                    hint = "; check `headers`" if status in (401, 403) else ""
                    raise WorldError(f"the host answered {method} {response.url.path} with HTTP {status}{hint}", cause)
                yield response
        except (httpx.HTTPError, OSError) as error:
            raise WorldError(f"the connection to the host failed: {error!r}", "connection_lost") from None

    async def _listen(self) -> None:
        await self._stop_reading()
        # The stream opens in its own task, since a proxy may hold back even the headers until there is a first event.
        self._reader = asyncio.create_task(self._read())

    async def _stop_reading(self) -> None:
        if self._reader is not None:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    async def _read(self) -> None:
        failure = WorldError("the host closed the stream", "connection_lost")
        try:
            async with self._http("GET", "/stream", headers={"Accept": "text/event-stream"}) as response:
                events = _Events()
                async for chunk in response.aiter_bytes():
                    for event in events.feed(chunk):
                        self._route(_decode(event))
        except WorldError as error:
            failure = error
        except Exception as error:
            failure = WorldError(f"reading the stream failed: {error!r}", "protocol_error")
        self._fail(failure)

    def _route(self, message: Message) -> None:
        kind = message.get("type")
        if kind == "env/state/push":
            for listener in list(self.listeners):
                listener(message)
        elif kind not in ("tool/event", "invoke/event"):
            request = self._unanswered.pop(str(message.get("req_id") or self._id_by_type(message)), None)
            if request is not None and not request.reply.done():
                request.reply.set_result(message)
            self._answered.set()

    def _id_by_type(self, reply: Message) -> str | None:
        """Replies to a batch, and older hosts' replies to a close, do not say which request they answer."""
        named = {(result.get("obs") or {}).get("episode_id") for result in reply.get("results") or ()} - {None}
        of_type = {name: it for name, it in self._unanswered.items() if it.reply_type == reply.get("type")}
        # A late reply belongs to the oldest request for those episodes, which is the one that timed out.
        by_episode = (name for name, request in of_type.items() if named.intersection(request.episodes))
        return next(by_episode, next(iter(of_type), None))

    def _fail(self, error: WorldError) -> None:
        self.failure = self.failure or WorldError(str(error), error.cause)  # without its traceback's frames
        for request in self._unanswered.values():
            if not request.reply.done():
                request.reply.set_result(None)


class _Events:
    """Server-sent events, split as bytes: httpx's own lines also end at U+2028, which JSON need not escape."""

    def __init__(self) -> None:
        self._line, self._data = bytearray(), bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if len(self._line) + len(self._data) > MAX_MESSAGE_BYTES:
                raise protocol_error(f"a message of more than {MAX_MESSAGE_BYTES >> 20} MiB")
            if not piece.endswith(b"\n"):
                continue
            line, self._line = self._line, bytearray()
            if line.startswith(b"data:"):
                self._data += line[len(b"data:") :]
            elif not line.strip():
                data, self._data = bytes(self._data), bytearray()
                if data.strip():
                    yield data


def _envelope(kind: str, fields: Message) -> Message:
    return {"type": kind, "id": uuid.uuid4().hex, "version": "1.0", "ts": time.time(), **fields}


def _decode(data: bytes) -> Message:
    try:
        message = json.loads(data.decode(errors="replace"))
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise protocol_error(f"{data[:80]!r}, which is not a JSON object")
    return message


@contextlib.asynccontextmanager
async def _deadline(seconds: float, what: str) -> AsyncIterator[None]:
    try:
        async with within(seconds):
            yield
    except TimeoutError:
        raise DeadlineError(f"no answer to {what} within {seconds:g} s") from None
