"""Checks a request's token. A server with no token admits anyone, except web pages of other sites."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class Guard:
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
