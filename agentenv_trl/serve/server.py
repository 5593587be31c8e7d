"""The web server round the app: where it listens, and whom it admits."""

import contextlib
import hmac
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv_trl.core.content import MAX_MESSAGE_BYTES
from agentenv_trl.core.errors import SetupError

# A busy trainer can be slow to answer a ping, and uvicorn's own 20 s would cut its games.
_PING_TIMEOUT = 120
_CONFIG = {
    "log_config": None,
    "log_level": "warning",
    "ws_ping_timeout": _PING_TIMEOUT,
    "ws_max_size": MAX_MESSAGE_BYTES,
}


class UvicornServer(uvicorn.Server):
    def __init__(self, app: Any, host: str, port: int, on_stop: Callable[[], object] = lambda: None, **config: Any):
        """The port is taken at once, so that `url` is known, also for port 0. `config` goes to uvicorn."""
        config = _CONFIG | config
        super().__init__(uvicorn.Config(app, **config))
        self._socket = _listen(host, port, self.config.backlog)
        self._on_stop = on_stop
        self._up: Future[None] = Future()
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "https" if self.config.is_ssl else "http"
        self.url = f"{scheme}://{f'[{name}]' if ':' in name else name}:{self._socket.getsockname()[1]}"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._up.set_result(None)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()  # Otherwise uvicorn would wait for each call that hangs.
        await super().shutdown(sockets)

    def run_here(self) -> None:
        with self._socket:
            self.run([self._socket])

    @contextlib.contextmanager
    def in_background(self) -> Iterator[str]:
        thread = threading.Thread(target=self._run_and_report, name="agentenv-server", daemon=True)
        thread.start()
        try:
            self._up.result()
            yield self.url
        finally:
            self.should_exit = True
            thread.join()

    def _run_and_report(self) -> None:
        try:
            self.run_here()
        except BaseException as error:
            if self._up.done():
                raise
            self._up.set_exception(SetupError(f"The server did not start: {error!r}"))


def _listen(host: str, port: int, backlog: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=backlog)
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on {host}, port {port}: {error}. Choose another host or port.") from None
    # Connections inherit this. asyncio would not set it on them, and each reply could then wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Guard:
    """Checks a request's token. A server with no token admits anyone, except web pages of other sites."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A container's health check has no token, and learns nothing.
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._admits(Headers(scope=scope)):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        elif self._token is None:
            await JSONResponse({"detail": "Pages of other sites may not use this server."}, 403)(scope, receive, send)
        else:
            detail = {"detail": "This server needs its bearer token."}
            await JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        if self._token is None:
            return "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token.encode())
