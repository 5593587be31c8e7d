"""Talks to an OpenAI-compatible server.

The server's own failure is tried again, and is then a `WorldError`. What no later try could mend is a `SetupError`.
"""

import asyncio
import base64
import contextlib
import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, quote_plus

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, retry_if_result, stop_after_attempt

from agentenv_trl.core import deadline
from agentenv_trl.core.content import assistant_message, defuse
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.hosts import is_loopback
from agentenv_trl.utils.retries import backoff

if TYPE_CHECKING:
    import httpx
    import openai

_BACKOFF = backoff(0.5, 8)
_LONGEST_PAUSE = 120
_RATE_LIMIT_SECONDS = 900
_FAILED_FINISHES = ("error", "abort")
_SHORT_SECRET = 8
_REFUSALS = (400, 413, 422)
# With these values a server samples from the whole distribution. We send them because vLLM would otherwise apply the
# model's own defaults. A server that refuses one can do without it, unless the user asked for another value.
_NEUTRAL = {"repetition_penalty": 1, "min_p": 0, "top_k": 0, "top_p": 1}
_PLAIN_HEADERS = ("Accept", "Content-Type", "User-Agent")
_OPTIONAL = ("include_stop_str_in_output", "parallel_tool_calls", "seed", "stop")
_KEY_FIX = "Pass its key as `api_key`. OPENAI_API_KEY goes only to OpenAI, to OPENAI_BASE_URL and to this machine."
_TOO_LONG = re.compile(
    r"(?i)context[ _](?:length|size|window|limit)|maximum (?:model|prompt) length|max_model_len|too many tokens"
    r"|(?:prompt|input) is too long|input token count|inputs. tokens|reduce the length"
)
_UNPARSED_CALL = re.compile(r"json parser could not parse|json: could not parse|python-call-list: ")


class ContextFullError(Exception):
    """The conversation no longer fits the server's context."""


class RefusedError(SetupError):
    """The server will not take this request. A content filter answers so."""


class Client:
    """The pauses between tries count against no deadline.

    Args:
        api_key: With `None`, the server gets `default_key`. With an empty text it gets no key.
        retries: How often a request is sent again after a lost connection, or after the server's own failure.
        timeout: The deadline for each try. A try that misses it raises `TimeoutError`, and is not repeated.
        patience: The most seconds that one request waits for a rate limit to lift.
    """

    def __init__(
        self,
        base_url: str,
        api_key: str | None,
        retries: int = 5,
        timeout: float | None = None,
        patience: float = math.inf,
    ) -> None:
        url = _api_url(base_url)
        if url.scheme not in ("http", "https") or not url.host:
            raise SetupError("`base_url` must be an http or https URL, such as http://localhost:8000/v1.")
        self._key = (default_key(base_url) if api_key is None else api_key).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("The API key holds characters that a header cannot. Copy it again.")
        self._url = url
        self._shown = str(self._url.copy_with(userinfo=b"", query=None))
        self._secrets = _secrets_pattern(self._key, url)
        self._api = self._new_api()
        self._retries, self._timeout, self._patience = retries, timeout, patience
        self._refused: set[str] = set()
        self._answered_at = 0.0
        self._has_warned = False

    def _new_api(self) -> "openai.AsyncOpenAI":
        import openai  # This takes a second, which only those who use a server should pay.

        # A proxy from the environment could read the key in a plain request that is meant for this machine.
        is_direct = self._url.scheme == "http" and is_loopback(self._url.host)
        return openai.AsyncOpenAI(
            base_url=str(self._url.copy_with(query=None)),
            default_query=dict(self._url.params),
            api_key=self._key or "unused",  # The package insists on a key, but `_send` leaves this one out.
            timeout=openai.Timeout(1800, connect=10),
            max_retries=0,  # Its own retries miss a failure under the status 200, and cannot pause a deadline.
            # The package's default client closes its connections again after the collector has freed their file
            # descriptors. The loop then stops reading from whichever sockets have those numbers by now.
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not is_direct),
        )

    def _quoted(self, text: str, most: int = 300) -> str:
        """A server's words may repeat the request, and our messages end up in logs and traces."""
        return self._secrets.sub("***", text)[:most]

    async def only_model(self, how: str = "`model`") -> str:
        try:
            models = self._json(await self._send("models")).get("data")
        finally:
            await self.close()
        names = [str(model.get("id")) for model in models or () if isinstance(model, dict)]
        if len(names) != 1:
            raise SetupError(f"Name the model with {how}. {self._shown} has: {', '.join(names[:10]) or 'none'}.")
        return names[0]

    def takes(self, field: str) -> bool:
        """Whether requests still carry this field, which is so until the server refuses it."""
        return field not in self._refused

    async def complete(
        self, request: dict[str, Any], also_optional: Sequence[str] = (), path: str = "chat/completions"
    ) -> dict[str, Any]:
        """Get a completion. If the server refuses a field that we can do without, ask again without it."""
        optional = [*(field for field, value in _NEUTRAL.items() if request.get(field) == value), *_OPTIONAL]
        optional += also_optional
        while True:
            left_out = self._refused & {"max_tokens", *optional}
            body = {field: value for field, value in request.items() if field not in left_out}
            if "max_tokens" in request and "max_tokens" in left_out:
                body["max_completion_tokens"] = request["max_tokens"]
            response = await self._send_with_retries(path, body)
            if response.status_code not in _REFUSALS:
                if (problem := _reported_failure(content := self._json(response))) is None:
                    return content
                if _TOO_LONG.search(problem):
                    raise ContextFullError(self._quoted(problem))
                raise WorldError(f"{self._shown} reported a failure: {self._quoted(problem)}", "model_error")
            # `transformers serve` refuses the request if the model wrote a call that its parser cannot read.
            if _UNPARSED_CALL.match(detail := str((_json_object(response) or {}).get("detail"))):
                message = assistant_message(f"<tool_call>\n{defuse(self._quoted(detail, 2000))}\n</tool_call>")
                return {"choices": [{"message": message, "finish_reason": "stop"}]}
            if response.status_code == 413 or _TOO_LONG.search(response.text):
                raise ContextFullError(self._quoted(response.text))
            renamed = ["max_tokens"] if "max_completion_tokens" in response.text else []
            named = [field for field in (*renamed, *optional) if field in body and _mentions(response.text, field)]
            if not named:
                raise self._error(response)
            self._refused.add(named[0])

    async def _send_with_retries(self, path: str, body: dict[str, Any]) -> Any:
        retrying = _retrying(
            retry=retry_if_exception_type((SetupError, WorldError)) | retry_if_result(_has_failed),
            stop=stop_after_attempt(self._retries + 1),
            wait=lambda state: min(_pause(state), _LONGEST_PAUSE),
        )
        return await retrying(self._send_when_allowed, path, body)

    async def _send_when_allowed(self, path: str, body: dict[str, Any]) -> Any:
        """Wait out a rate limit. That uses up none of the retries."""
        retrying = _retrying(
            retry=retry_if_result(_is_rate_limit), stop=self._has_waited_too_long, wait=_pause, before_sleep=self._warn
        )
        response: Any = await retrying(self._send, path, body)
        if response.status_code != 429:
            self._answered_at = time.monotonic()
        return response

    def _has_waited_too_long(self, state: RetryCallState) -> bool:
        """A rate limit is worth waiting for as long as the server still answers some of our requests."""
        next_try = time.monotonic() + state.upcoming_sleep
        last_sign_of_life = max(state.start_time, self._answered_at)
        return next_try > min(last_sign_of_life + _RATE_LIMIT_SECONDS, state.start_time + self._patience)

    def _warn(self, state: RetryCallState) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s limits our rate of requests (HTTP 429). Waiting for it.", self._shown)

    async def _send(self, path: str, body: Any = None) -> Any:
        """Make one try, and give the HTTP response, whatever its status. Only a failed connection is an error."""
        import openai

        # The package adds the user's OpenAI account and gateway headers from the environment, whatever the server.
        headers: Any = {name: openai.omit for name in self._api.default_headers if name not in _PLAIN_HEADERS}
        headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        options: Any = {"headers": headers}
        raw = openai.AsyncAPIResponse[str]
        try:
            async with deadline.within(self._timeout):
                if body is None:
                    return (await self._api.get(path, cast_to=raw, options=options)).http_response
                return (await self._api.post(path, cast_to=raw, body=body, options=options)).http_response
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            problem = f"Cannot reach {self._shown}: {self._quoted(str(error.__cause__ or '') or error.message)}."
            if self._answered_at:
                raise WorldError(problem, "connection_lost") from error
            raise SetupError(f"{problem} Check that the server is up, and that `base_url` is right.") from error

    def _json(self, response: Any) -> dict[str, Any]:
        if not response.is_success:
            raise self._error(response)
        if (content := _json_object(response)) is None:
            text = self._quoted(response.text, 200)
            raise SetupError(f"The server's answer is no JSON object: {text!r}. Check `base_url`.")
        return content

    def _error(self, response: Any) -> Exception:
        fix = {
            **dict.fromkeys((401, 403), _KEY_FIX),
            404: "Check `model`, and that `base_url` ends as the API does, mostly in /v1.",
            429: "Check your quota, or lower `concurrency`. An evaluation with an `output` folder can be resumed.",
        }.get(response.status_code, "")
        if "tool-call-parser" in response.text:
            fix = "Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser, such as hermes."
        elif field := next((field for field in _NEUTRAL if _mentions(response.text, field)), None):
            fix = f"If this server does not support `{field}`, leave it at {_NEUTRAL[field]}."
        text = self._quoted(response.text, 400).strip()
        message = f"{self._shown} answered {response.status_code}: {text}\n{fix}".strip()
        if response.status_code >= 500 or response.status_code == 408:
            return WorldError(message, "model_error")
        return (RefusedError if response.status_code in (403, *_REFUSALS) else SetupError)(message)

    async def close(self) -> None:
        """Close the connections. The client can still be used, and then opens new ones."""
        api, self._api = self._api, self._new_api()
        await api.close()


def default_key(base_url: str) -> str:
    """OPENAI_API_KEY is for OpenAI, for OPENAI_BASE_URL and for this machine. Any other server gets no key."""
    url, named = _api_url(base_url), _api_url(os.environ.get("OPENAI_BASE_URL", "").strip())
    is_openai = url.scheme == "https" and f".{url.host}".endswith(".api.openai.com")
    # The path counts too, since a gateway passes each of its paths on to another provider.
    is_named = (url.scheme, url.host, url.port, url.path) == (named.scheme, named.host, named.port, named.path)
    return os.environ.get("OPENAI_API_KEY", "") if is_openai or is_named or is_loopback(url.host) else ""


def _api_url(base_url: str) -> "httpx.URL":
    """The result has no host if the text is no URL."""
    import httpx  # It is slow to import.

    try:
        url = httpx.URL(base_url)
        return url.copy_with(path=url.path.rstrip("/") or "/v1")
    except httpx.InvalidURL:
        return httpx.URL()


def _secrets_pattern(key: str, url: "httpx.URL") -> re.Pattern[str]:
    """Matches the key, and what the URL's query and userinfo hold, in each spelling that a server may repeat."""
    secrets = {key, url.username, url.password, *(value for _, value in url.params.multi_items())}
    if url.userinfo:
        secrets.add(base64.b64encode(f"{url.username}:{url.password}".encode()).decode())
    spellings = {
        spelling
        for each in secrets - {""}
        for plain in (each, quote(each), quote_plus(each), json.dumps(each)[1:-1])
        for spelling in (plain, plain.replace("/", "%2F"), plain.replace("/", r"\/"))
    }
    # A short value, such as the 1 of `?v=1`, is hidden only as a whole word, or the message could not be read.
    patterns = (
        re.escape(each) if len(each) >= _SHORT_SECRET else rf"(?<!\w){re.escape(each)}(?!\w)"
        for each in sorted(spellings, key=len, reverse=True)
    )
    return re.compile("|".join(patterns) or "(?!)")


def _retrying(**policy: Any) -> AsyncRetrying:
    """When it gives up, it returns the last try's response, or raises that try's error."""
    return AsyncRetrying(sleep=_sleep, retry_error_callback=_last_result, **policy)


def _last_result(state: RetryCallState) -> Any:
    assert state.outcome is not None
    return state.outcome.result()


def _pause(state: RetryCallState) -> float:
    """The pause that the server asks for, or else our own."""
    headers = _last_result(state).headers if state.outcome and not state.outcome.failed else {}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if (pause := float(headers[name]) * unit) > 0:
                return pause
    return _BACKOFF(state)


async def _sleep(seconds: float) -> None:
    with deadline.paused():
        await asyncio.sleep(seconds)


def _is_rate_limit(response: Any) -> bool:
    """An account that has used up its quota gets the same status, but waiting does not help it."""
    return response.status_code == 429 and "insufficient_quota" not in response.text


def _has_failed(response: Any) -> bool:
    """Whether the server reports a failure of its own, which another try may not meet."""
    if not response.is_success:
        return bool(response.status_code in (408, 409) or response.status_code >= 500)
    problem = None if (content := _json_object(response)) is None else _reported_failure(content)
    return problem is not None and not _TOO_LONG.search(problem)


def _json_object(response: Any) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(content := response.json(), dict):
            return content
    return None


def _reported_failure(content: Mapping[str, Any]) -> str | None:
    """A gateway has already sent the status 200 when the model behind it fails, so it says so in the body."""
    match content:
        case {"error": error} if error:
            return str(error)
        case {"choices": [{"finish_reason": reason} as choice, *_]} if reason in _FAILED_FINISHES:
            return f"the reply ended with {reason!r}: {choice.get('error', '')}".removesuffix(": ")
        case {"choices": [_, *_]}:
            return None
    return "its answer has no choices"


def _mentions(text: str, field: str) -> bool:
    """Some servers write `top_p` as `topP`."""
    return re.search(rf"(?i)\b{field.replace('_', '_?')}\b", text) is not None
