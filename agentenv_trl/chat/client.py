"""Talks to an OpenAI-compatible server.

The server's own failure is tried again, and is then a `WorldError`. What no later try could mend is a `SetupError`.
"""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.errors import SetupError, WorldError, logger

if TYPE_CHECKING:
    import openai

_RETRIES = 5  # the `openai` package makes these itself, and waits as long as the server asks
_RETRY_SECONDS = 0.25
_FAILED_FINISHES = ("error", "abort")
_REFUSALS = (400, 413, 422)
_RATE_LIMIT_SECONDS = 900
_RATE_LIMIT_PAUSE = 5.0
# With these values a server samples from the whole distribution. We send them because vLLM would otherwise apply the
# model's own defaults. A server that refuses one can do without it, unless the user asked for another value.
_NEUTRAL = {"repetition_penalty": 1, "min_p": 0, "top_k": 0, "top_p": 1}
_PLAIN_HEADERS = ("Accept", "Content-Type", "User-Agent")
_OPTIONAL = ("include_stop_str_in_output", "parallel_tool_calls", "seed", "stop")
_TOO_LONG = re.compile(
    r"(?i)context[ _](?:length|size|window|limit)|maximum (?:model|prompt) length|max_model_len|too many tokens"
    r"|(?:prompt|input) is too long|input token count|inputs. tokens|reduce the length"
)

had_trouble: ContextVar[bool] = ContextVar("had_trouble", default=False)
"""Whether the server has reported trouble of its own to this task. The `openai` package may have tried again since."""


async def _note_trouble(response: Any) -> None:
    if response.status_code == 429 or response.status_code >= 500:
        had_trouble.set(True)


class ContextFullError(Exception):
    """The conversation no longer fits the server's context."""


class RefusedError(SetupError):
    """The server will not take this request. A content filter answers so."""


class Client:
    def __init__(self, base_url: str, api_key: str | None, retries: int = _RETRIES) -> None:
        import httpx  # It is slow to import.

        try:
            url = httpx.URL(base_url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise SetupError("`base_url` must be an http or https URL, such as http://localhost:8000/v1.")
        self._key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("The API key holds characters that a header cannot. Copy it again.")
        self._url = url.copy_with(path=url.path.rstrip("/") or "/v1")
        self._shown = str(self._url.copy_with(userinfo=b"", query=None))
        self._api = self._new_api()
        self._retries = retries
        self._refused: set[str] = set()
        self._answered_at = 0.0
        self._has_warned = False

    def _new_api(self) -> "openai.AsyncOpenAI":
        import openai  # this takes a second, which only those who use a server should pay

        return openai.AsyncOpenAI(
            base_url=str(self._url.copy_with(query=None)),
            default_query=dict(self._url.params),
            api_key=self._key or "unused",  # the package insists on a key, but `_send` leaves this one out
            timeout=openai.Timeout(1800, connect=10),
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"response": [_note_trouble]}),
        )

    async def only_model(self) -> str:
        try:
            models = self._json(await self._send("models", retries=0)).get("data")
        finally:
            await self.close()
        names = [str(model.get("id")) for model in models or () if isinstance(model, dict)]
        if len(names) != 1:
            raise SetupError(f"Name the model with `model`. {self._shown} has: {', '.join(names[:10]) or 'none'}.")
        return names[0]

    def takes(self, field: str) -> bool:
        """Whether requests still carry this field, which is so until the server refuses it."""
        return field not in self._refused

    async def complete(self, request: dict[str, Any], also_optional: Sequence[str] = ()) -> dict[str, Any]:
        """Get a chat completion. If the server refuses a field that we can do without, ask again without it."""
        optional = [*(field for field, value in _NEUTRAL.items() if request.get(field) == value), *_OPTIONAL]
        optional += also_optional
        failures = 0
        while True:
            left_out = self._refused & {"max_tokens", *optional}
            body = {field: value for field, value in request.items() if field not in left_out}
            if "max_tokens" in request and "max_tokens" in left_out:
                body["max_completion_tokens"] = request["max_tokens"]
            response = await self._send_patiently("chat/completions", body)
            if response.status_code not in _REFUSALS:
                if (problem := _reported_failure(content := self._json(response))) is None:
                    return content
                if _TOO_LONG.search(problem):
                    raise ContextFullError(problem)
                if (failures := failures + 1) > self._retries:
                    raise WorldError(f"{self._shown} reported a failure: {problem}", "model_error")
                await asyncio.sleep(_RETRY_SECONDS * failures)
                continue
            if response.status_code == 413 or _TOO_LONG.search(response.text):
                raise ContextFullError(response.text[:300])
            renamed = ["max_tokens"] if "max_completion_tokens" in response.text else []
            named = [field for field in (*renamed, *optional) if field in body and _mentions(response.text, field)]
            if not named:
                raise self._error(response)
            self._refused.add(named[0])

    async def _send_patiently(self, path: str, body: dict[str, Any]) -> Any:
        """Wait out a rate limit, for as long as the server still answers some of our requests."""
        started = time.monotonic()
        while (response := await self._send(path, body, self._retries)).status_code == 429:
            pause, waited = _asked_pause(response.headers), time.monotonic() - max(started, self._answered_at)
            if waited + pause > _RATE_LIMIT_SECONDS or "insufficient_quota" in response.text:
                return response
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s limits our rate of requests (HTTP 429). Waiting for it.", self._shown)
            await asyncio.sleep(pause)
        self._answered_at = time.monotonic()
        return response

    async def _send(self, path: str, body: Any = None, retries: int = 0) -> Any:
        """The server's last HTTP response, whatever its status."""
        import openai

        # The package adds the user's OpenAI account and gateway headers from the environment, whatever the server.
        headers: Any = {name: openai.omit for name in self._api.default_headers if name not in _PLAIN_HEADERS}
        headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        options: Any = {"max_retries": retries, "headers": headers}
        raw = openai.AsyncAPIResponse[str]
        try:
            if body is None:
                return (await self._api.get(path, cast_to=raw, options=options)).http_response
            return (await self._api.post(path, cast_to=raw, body=body, options=options)).http_response
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            problem = f"Cannot reach {self._shown}: {str(error.__cause__ or '') or error.message}."
            if self._answered_at:
                raise WorldError(problem, "connection_lost") from error
            raise SetupError(f"{problem} Check that the server is up, and that `base_url` is right.") from error

    def _json(self, response: Any) -> dict[str, Any]:
        if not response.is_success:
            raise self._error(response)
        with contextlib.suppress(ValueError):
            if isinstance(content := response.json(), dict):
                return content
        raise SetupError(f"The server's answer is no JSON object: {response.text!r:.200}. Check `base_url`.")

    def _error(self, response: Any) -> Exception:
        fix = {
            **dict.fromkeys((401, 403), "Give its key as `api_key`, or in OPENAI_API_KEY."),
            404: "Check `model`, and that `base_url` ends as the API does, mostly in /v1.",
            429: "Check your quota, or lower `concurrency`. An evaluation with an `output` folder can be resumed.",
        }.get(response.status_code, "")
        if "tool-call-parser" in response.text:
            fix = "Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser, such as hermes."
        elif field := next((field for field in _NEUTRAL if _mentions(response.text, field)), None):
            fix = f"If this server does not support `{field}`, leave it at {_NEUTRAL[field]}."
        message = f"{self._shown} answered {response.status_code}: {response.text[:400].strip()}\n{fix}".strip()
        if response.status_code >= 500 or response.status_code == 408:
            return WorldError(message, "model_error")
        return (RefusedError if response.status_code in (403, *_REFUSALS) else SetupError)(message)

    async def close(self) -> None:
        """Close the connections. The client can still be used, and then opens new ones."""
        api, self._api = self._api, self._new_api()
        await api.close()


def _reported_failure(content: Mapping[str, Any]) -> str | None:
    """A gateway has already sent the status 200 when the model behind it fails, so it says so in the body."""
    match content:
        case {"error": error} if error:
            return f"{error!s:.300}"
        case {"choices": [{"finish_reason": reason} as choice, *_]} if reason in _FAILED_FINISHES:
            return f"the reply ended with {reason!r}: {choice.get('error', '')!s:.300}".removesuffix(": ")
        case {"choices": [_, *_]}:
            return None
    return "its answer has no choices"


def _mentions(text: str, field: str) -> bool:
    """Some servers write `top_p` as `topP`."""
    return re.search(rf"(?i)\b{field.replace('_', '_?')}\b", text) is not None


def _asked_pause(headers: Mapping[str, str]) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if (pause := float(headers[name]) * unit) > 0:
                return pause
    return _RATE_LIMIT_PAUSE
