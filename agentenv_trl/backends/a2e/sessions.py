"""Sessions on an A2E host. Requests go out by POST, and every reply comes back on the session's event stream."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, Any

import httpx
from pydantic import Field

from agentenv_trl.backends.a2e.protocol import EventStream, HostError, Message, decode, envelope, protocol_error
from agentenv_trl.backends.remote.address import Address, ConnectionOptions
from agentenv_trl.backends.remote.http import BRIEF_SECONDS, Http, client_settings
from agentenv_trl.core.deadline import within
from agentenv_trl.core.errors import DeadlineError, SetupError, WorldError

# Servers drop an idle connection after 5 s. A step sent just then would fail, and a step must never be sent twice.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=4, keepalive_expiry=2)
_CAUSES = {404: "session_lost", 413: "request_too_big"}
_MAX_WAITING = 64
"""How many sessions are kept open in the hope of a late reply."""


class SessionOptions(ConnectionOptions):
    server_kind = "an A2E host"

    auth_token: str = Field("", repr=False, coerce_numbers_to_str=True)
    request_timeout: Annotated[float, Field(gt=0)] = 30

    def reach(self, url: str) -> Address:
        """The host's address. If it is a Space, or `wake_timeout` is set, this waits until the host is up."""
        address = Address(url, self)
        if address.is_space or self.wake_timeout is not None:
            with contextlib.closing(Http(address)) as http:
                http.wake()
        return address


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
            self._client.headers["X-Session-Id"] = str(decode(await response.aread()).get("session_id"))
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
        message = envelope(kind, fields)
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
                        await self._send(json.dumps(envelope("shutdown", {})))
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
                await reply.aread()  # Only then can its connection serve the next request.
        except WorldError as error:
            self._fail(error)
            raise

    @contextlib.asynccontextmanager
    async def _http(self, method: str, path: str, **request: Any) -> AsyncIterator[httpx.Response]:
        try:
            async with self._client.stream(method, path, **request) as response:
                if not response.is_success:
                    status = response.status_code
                    cause = "http_error" if path == "/session" else _CAUSES.get(status, "http_error")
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
                events = EventStream()
                async for chunk in response.aiter_bytes():
                    for event in events.feed(chunk):
                        self._route(decode(event))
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
        self.failure = self.failure or WorldError(str(error), error.cause)  # A copy keeps no traceback alive.
        for request in self._unanswered.values():
            if not request.reply.done():
                request.reply.set_result(None)


@contextlib.asynccontextmanager
async def _deadline(seconds: float, what: str) -> AsyncIterator[None]:
    try:
        async with within(seconds):
            yield
    except TimeoutError:
        raise DeadlineError(f"no answer to {what} within {seconds:g} s") from None


class SessionPool:
    """Gives each episode its own session, or all the same one if `shared` is set.

    Sessions are reused, since the reference host never frees one.
    """

    def __init__(self, address: Address, options: SessionOptions) -> None:
        self.shared = False
        self.address, self._options = address, options
        self._open: set[HostSession] = set()
        self._idle: list[HostSession] = []
        self._common: HostSession | None = None
        self._opening_common = asyncio.Lock()

    async def acquire(self) -> HostSession:
        if not self.shared:
            return await self._take()
        async with self._opening_common:
            if (common := self._common) is None or common.failure is not None:
                self._common = None
                if common is not None:
                    await self._drop(common)
                common = self._common = await self._take()
            return common

    async def release(self, session: HostSession) -> None:
        if session is self._common or session not in self._open:
            return
        self._idle.append(session)
        # A busy session is not reused. A host ignores episode ids, so its late step could land in the next episode.
        waiting = [idle for idle in self._idle if idle.busy]
        unusable = [idle for index, idle in enumerate(reversed(waiting)) if idle.failure or index >= _MAX_WAITING]
        await asyncio.gather(*map(self._drop, unusable))

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[HostSession]:
        session = await self.acquire()
        try:
            yield session
        finally:
            await self.release(session)

    async def request(self, kind: str, timeout: float, /, **fields: Any) -> Message:
        """Send a request that belongs to no episode, on any session."""
        async with self.borrow() as session:
            return await session.request(kind, timeout, **fields)

    async def close(self) -> None:
        await asyncio.gather(*map(self._drop, list(self._open)))

    async def _take(self) -> HostSession:
        while session := next((idle for idle in reversed(self._idle) if not idle.busy), None):
            self._idle.remove(session)
            if session.failure is None or await self.revive(session):
                return session
        session = HostSession(self.address, self._options)
        self._open.add(session)
        try:
            await session.open()
        except BaseException:
            await self._drop(session)
            raise
        return session

    async def revive(self, session: HostSession) -> bool:
        """Open a failed session's stream again. If that fails, the session is dropped."""
        try:
            await session.revive()
        except BaseException as error:
            await self._drop(session)
            if not isinstance(error, WorldError):
                raise
            return False
        return True

    async def _drop(self, session: HostSession) -> None:
        if session in self._idle:
            self._idle.remove(session)
        await session.close()
        self._open.discard(session)
