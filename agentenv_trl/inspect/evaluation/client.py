"""Talks to an OpenAI-compatible server. Its failures are neither the world's nor the model's: they stop the run."""

import asyncio
import os
import re
from typing import Any

import httpx

from agentenv_trl.core.errors import SetupError

_TRIES = 6
_RETRY_SECONDS = 0.5
_MAX_WAIT_SECONDS = 60
_BUSY = (408, 409, 425, 429, 500, 502, 503, 504)
_TIMEOUT = httpx.Timeout(1800, connect=10)
# Servers differ in these, and an evaluation can do without them.
_OPTIONAL = ("include_stop_str_in_output", "parallel_tool_calls", "top_k", "seed", "stop")
_TOO_LONG = re.compile(r"(?i)context[ _](?:length|size|window)|maximum model length|max_model_len|too many tokens")


class ContextFullError(Exception):
    """The conversation no longer fits the server's context."""


class Client:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        try:
            url = httpx.URL(base_url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise SetupError("`base_url` must be an http or https URL, such as http://localhost:8000/v1.")
        key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError("The API key holds characters that a header cannot. Copy it again.")
        self._url = url.copy_with(path=url.path.rstrip("/") or "/v1")
        self._shown = str(self._url.copy_with(userinfo=b"", query=None))
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http: httpx.AsyncClient | None = None
        self._refused: set[str] = set()

    async def only_model(self) -> str:
        try:
            models = _json(self._accepted(await self._send("GET", "models", tries=1))).get("data")
        finally:
            await self.close()
        names = [str(model.get("id")) for model in models or () if isinstance(model, dict)]
        if len(names) != 1:
            raise SetupError(f"Name the model with `model`. {self._shown} has: {', '.join(names[:10]) or 'none'}.")
        return names[0]

    def takes(self, field: str) -> bool:
        return field not in self._refused

    async def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        while True:
            body = {field: value for field, value in request.items() if self.takes(field)}
            if "max_tokens" in request and not self.takes("max_tokens"):
                body["max_completion_tokens"] = request["max_tokens"]
            response = await self._send("POST", "chat/completions", body)
            if response.status_code not in (400, 413, 422):
                return _json(self._accepted(response))
            if _TOO_LONG.search(response.text):
                raise ContextFullError(response.text[:300])
            renamed = ["max_tokens"] if "max_completion_tokens" in response.text else []
            named = [f for f in (*renamed, *_OPTIONAL) if f in body and re.search(rf"\b{f}\b", response.text)]
            if not named:
                self._accepted(response)
            self._refused.update(named[:1])

    async def _send(self, method: str, path: str, body: Any = None, tries: int = _TRIES) -> httpx.Response:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self._http = self._http or httpx.AsyncClient(headers=self._headers, timeout=_TIMEOUT, limits=limits)
        url = self._url.copy_with(path=f"{self._url.path}/{path}")
        attempt = 0
        while True:
            pause, attempt = _RETRY_SECONDS * 2**attempt, attempt + 1
            try:
                response = await self._http.request(method, url, json=body)
            except httpx.RequestError as error:
                if attempt == tries or (isinstance(error, httpx.ConnectError) and attempt > 2):
                    raise SetupError(
                        f"Cannot reach {self._shown}: {str(error) or type(error).__name__}. "
                        "Check that the server is up, and that `base_url` is right."
                    ) from error
            else:
                if response.status_code not in _BUSY or attempt == tries:
                    return response
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(int(asked), _MAX_WAIT_SECONDS)
            await asyncio.sleep(pause)

    def _accepted(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        key = "Give its key as `api_key`, or in OPENAI_API_KEY."
        fixes = {401: key, 403: key, 404: "Check `model`, and that `base_url` ends as the API does, mostly in /v1."}
        fix = fixes.get(response.status_code, "")
        if "tool-call-parser" in response.text:
            fix = "Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser, such as hermes."
        raise SetupError(f"{self._shown} answered {response.status_code}: {response.text[:400].strip()}\n{fix}".strip())

    async def close(self) -> None:
        http, self._http = self._http, None
        if http is not None:
            await http.aclose()


def _json(response: httpx.Response) -> dict[str, Any]:
    try:
        content = response.json()
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise SetupError(f"The server's answer is no JSON object: {response.text!r:.200}. Check `base_url`.")
    return content
