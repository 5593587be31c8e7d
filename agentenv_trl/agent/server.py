"""The HTTP server that one environment's agents talk to. It runs on the episodes' loop, and binds to loopback."""

import asyncio
import json
import secrets
from typing import Any, NamedTuple, Protocol

from aiohttp import web

from agentenv_trl.agent.anthropic_messages import AnthropicMessages
from agentenv_trl.agent.chat_completions import ChatCompletions
from agentenv_trl.agent.endpoint import Answer, Api, Endpoint, dead_key
from agentenv_trl.agent.responses import Responses
from agentenv_trl.chat.requests import MODEL, ClientRequest, RequestError, out_of_tokens
from agentenv_trl.core.images import pictures_of

MAX_REQUEST_BYTES = 32 << 20
MAX_TEXT_BYTES = 8 << 20
"""The most that a request may hold beside its images. Every episode waits while a text is tokenized."""
_BACKLOG = 4096  # A whole batch connects at once.
_APIS: tuple[type[Api], ...] = (ChatCompletions, Responses, AnthropicMessages)
_API_AT = {path: api for api in _APIS for path in (api.path, api.counting_path) if path}
# This has the fields of OpenAI's description of a model, and those of Anthropic's.
_MODEL = {"id": MODEL, "object": "model", "created": 0, "owned_by": "agentenv_trl"} | {
    "type": "model",
    "display_name": MODEL,
    "created_at": "1970-01-01T00:00:00Z",
}
_PAGES = {"/v1/models": {"object": "list", "data": [_MODEL], "has_more": False}, f"/v1/models/{MODEL}": _MODEL}


class Listener(Protocol):
    async def complete(self, request: ClientRequest, is_retry: bool) -> Answer: ...
    def count_tokens(self, request: ClientRequest) -> int: ...
    def refused(self, error: RequestError) -> None: ...


class _Client(NamedTuple):
    """The holder of one key. What an API remembers for it ends with that key."""

    listener: Listener
    apis: dict[type[Api], Api]


class ChatServer:
    def __init__(self) -> None:
        self.base_url = ""
        self._clients: dict[str, _Client] = {}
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
        self._clients[key := f"sk-{secrets.token_urlsafe(24)}"] = _Client(listener, {api: api() for api in _APIS})
        return Endpoint(self.base_url, key)

    def revoke(self, endpoint: Endpoint) -> None:
        self._clients.pop(endpoint.api_key, None)

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _handle(self, http: web.BaseRequest) -> web.Response:
        keys = http.headers.get("Authorization", "").removeprefix("Bearer "), http.headers.get("X-Api-Key", "")
        client = next((self._clients[key] for key in keys if key in self._clients), None)
        try:
            if client is None:
                raise dead_key()
            response = await _route(http, client)
        except RequestError as error:
            if client is not None:
                client.listener.refused(error)
            api = _API_AT.get(http.path, AnthropicMessages if "Anthropic-Version" in http.headers else ChatCompletions)
            response = web.json_response(api.error(error), status=error.status)
        response.force_close()  # Few agents close their clients, which would each keep a connection open.
        return response


async def _route(http: web.BaseRequest, client: _Client) -> web.Response:
    if http.method == "GET" and http.path in _PAGES:
        return web.json_response(_PAGES[http.path])
    if http.method != "POST" or http.path not in _API_AT:
        message = (
            f"This endpoint has no {http.method} {http.path:.200}. It serves POST {', '.join(_API_AT)}. "
            "Give an OpenAI client `endpoint.base_url`, and an Anthropic client `endpoint.anthropic_base_url`."
        )
        raise RequestError(message, "unknown_url", status=404)
    api = client.apis[_API_AT[http.path]]
    fields, request = await _read(http, api)
    if http.path == api.counting_path:
        return web.json_response(api.count(client.listener.count_tokens(request)))
    api.require_answerable(request)
    answer = await client.listener.complete(request, http.headers.get("X-Stainless-Retry-Count", "0") != "0")
    whole = api.write(answer, request, fields)
    if request.stream:
        return web.Response(text="".join(api.events(whole, request)), content_type="text/event-stream")
    return web.json_response(whole)


async def _read(http: web.BaseRequest, api: Api) -> tuple[Any, ClientRequest]:
    """The request as the client sent it, and in the inner form."""
    try:
        body = await http.clone(client_max_size=MAX_REQUEST_BYTES).read()
        # pydantic's own reader refuses a lone surrogate, which a model can spell in a call's arguments.
        fields = json.loads(body)
    except web.HTTPRequestEntityTooLarge:
        raise out_of_tokens(413) from None
    except (ValueError, RecursionError):
        raise RequestError("The body of the request is not valid JSON.", "invalid_json") from None
    try:
        request = ClientRequest.read(api.read(fields))
    except RecursionError:
        raise RequestError("The request is nested too deeply.", "invalid_value") from None
    image_bytes = sum(len(picture.data) for each in request.messages for picture in pictures_of(each.content).values())
    if len(body) - image_bytes * 4 / 3 > MAX_TEXT_BYTES:  # Base64 spells three bytes with four.
        raise out_of_tokens(413)
    return fields, request
