"""The HTTP server that one environment's agents talk to. It runs on the episodes' loop, and binds to loopback."""

import asyncio
import secrets
from typing import Any, Protocol

from aiohttp import web

from agentenv_trl.agent.chat_completions import Endpoint, as_events, dead_key
from agentenv_trl.chat.requests import MODEL, ClientRequest, RequestError, out_of_tokens

MAX_REQUEST_BYTES = 8 << 20
_BACKLOG = 4096  # A whole batch connects at once.
_NO_ROUTE = (
    "This endpoint serves only POST /v1/chat/completions and GET /v1/models. "
    "In the OpenAI Agents SDK, use OpenAIChatCompletionsModel."
)


class Listener(Protocol):
    async def complete(self, request: ClientRequest, is_retry: bool) -> dict[str, Any]: ...
    def refused(self, error: RequestError) -> None: ...


class ChatServer:
    def __init__(self) -> None:
        self.base_url = ""
        self._listeners: dict[str, Listener] = {}
        self._runner: web.ServerRunner | None = None
        self._starting = asyncio.Lock()

    async def open(self, listener: Listener) -> Endpoint:
        async with self._starting:
            if self._runner is None:
                # With `handler_cancellation`, a listener learns that its client has hung up.
                runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True, access_log=None))
                await runner.setup()
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=_BACKLOG).start()
                self._runner, self.base_url = runner, f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        self._listeners[key := f"sk-{secrets.token_urlsafe(24)}"] = listener
        return Endpoint(self.base_url, key)

    def revoke(self, endpoint: Endpoint) -> None:
        self._listeners.pop(endpoint.api_key, None)

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _handle(self, http: web.BaseRequest) -> web.Response:
        listener = self._listeners.get(http.headers.get("Authorization", "").removeprefix("Bearer "))
        try:
            if listener is None:
                raise dead_key()
            response = await self._route(http, listener)
        except RequestError as error:
            if listener is not None:
                listener.refused(error)
            response = web.json_response(error.body, status=error.status)
        response.force_close()  # Few agents close their clients, which would each keep a connection open.
        return response

    async def _route(self, http: web.BaseRequest, listener: Listener) -> web.Response:
        if (http.method, http.path) == ("GET", "/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "agentenv_trl"}
            return web.json_response({"object": "list", "data": [model]})
        if (http.method, http.path) != ("POST", "/v1/chat/completions"):
            raise RequestError(_NO_ROUTE, "unknown_url", status=404)
        try:
            request = ClientRequest.read(await http.clone(client_max_size=MAX_REQUEST_BYTES).read())
        except web.HTTPRequestEntityTooLarge:
            raise out_of_tokens(413) from None
        whole = await listener.complete(request, http.headers.get("X-Stainless-Retry-Count", "0") != "0")
        if request.stream:
            return web.Response(text="".join(as_events(whole, request)), content_type="text/event-stream")
        return web.json_response(whole)
