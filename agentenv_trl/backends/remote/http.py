"""HTTP requests to a server that may be asleep or restarting."""

import json
import time
from typing import Any

import httpx
from tenacity import Retrying, retry_if_exception_type

from agentenv_trl.backends.remote.address import Address
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.utils.retries import backoff

MAX_BODY_BYTES = 256 * 2**20
BRIEF_SECONDS = 5.0
"""How long we wait for what a live server does at once, such as answering a ping."""
_NOT_YET = (408, 425, 429, 502, 503, 504)
_ABSENT = (404, 405, 426, 501)
_CLOSED_PORT_SECONDS = 2.0  # A wrong port should fail sooner than a Space takes to wake.
_CONNECT_SECONDS = 10.0
_LISTING_SECONDS = 120.0  # A server that is awake may still have to load its tasks.


def client_settings(address: Address) -> dict[str, Any]:
    """Keywords for an `httpx` client. Over plain http it loads no certificates, since it follows no redirect."""
    return {"headers": address.headers, "verify": address.tls or False, "trust_env": address.uses_proxy}


class _NotYetError(Exception):
    """The server may still be starting."""


class Http:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._client = httpx.Client(**client_settings(address))
        self._has_warned = False

    def close(self) -> None:
        self._client.close()

    def wake(self) -> None:
        """Wait until the server answers. A Space gets the user's login only if it turns a visitor away."""
        address = self.address
        if self.json("/health") is not None:
            return
        if address.is_space:
            raise SetupError(
                f"There is no OpenEnv server or A2E host at {address.url}. Check the Space's id, and, if it is "
                "private, run `hf auth login` or set HF_TOKEN."
            )
        if httpx.URL(address.url).path.endswith("/web"):  # The user pasted the address of OpenEnv's page for browsers.
            address.url = address.url.removesuffix("/web")

    def json(self, path: str, body: Any = None) -> Any:
        """The JSON at `path`, or `None` if the server has no such route. A server that is starting is waited for."""
        retrying = Retrying(retry=retry_if_exception_type((httpx.TransportError, _NotYetError)), wait=backoff(0.1, 5))
        return retrying(self._try, path, body, time.monotonic())

    def _try(self, path: str, body: Any, started: float) -> Any:
        """Make one try. Its failure becomes a `SetupError` if waiting cannot help, or has gone on for too long."""
        seconds = self.address.patience(time.monotonic() - started)
        try:
            return self._fetch(path, body, seconds if path == "/health" else max(seconds, _LISTING_SECONDS))
        except (httpx.TransportError, _NotYetError) as error:
            if untrusted := self.address.certificate_error(error):
                raise untrusted from None
            waited = time.monotonic() - started
            if waited >= self._timeout(error):
                raise SetupError(
                    f"{self.address.url} did not answer in {waited:.0f} s ({str(error) or type(error).__name__}). "
                    "Check the URL and that the server runs, or allow it more time with `wake_timeout`."
                ) from None
            if waited > _CLOSED_PORT_SECONDS and not self._has_warned:
                self._has_warned = True
                logger.warning("Waiting up to %.0f s for %s to wake.", self._timeout(error), self.address.url)
            raise

    def _timeout(self, error: Exception) -> float:
        may_be_asleep = self.address.is_space or self.address.options.wake_timeout is not None
        if isinstance(error, httpx.ConnectError) and not may_be_asleep:
            return _CLOSED_PORT_SECONDS
        return self.address.wake_timeout

    def _fetch(self, path: str, body: Any, seconds: float) -> Any:
        address, url = self.address, self.address.url + path
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        with self._client.stream("GET" if body is None else "POST", url, json=body, timeout=timeout) as reply:
            status = reply.status_code
            if path == "/health" and status in (401, 403, 404) and address.is_space and address.add_hub_login():
                self._client.headers.update(address.headers)
                return self._fetch(path, body, seconds)
            if refusal := address.status_error(status):
                raise refusal
            if status in _ABSENT:
                return None
            if status in _NOT_YET:
                raise _NotYetError(f"HTTP {status}")
            if not reply.is_success:
                raise SetupError(f"{url} answered HTTP {status}. The server's log should say why.")
            content = _read(reply, url, seconds)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            if address.is_space:  # A Space that is starting shows a page.
                raise _NotYetError("it shows a page that is not the server's") from None
            raise SetupError(f"{url} did not answer with JSON. Is this an OpenEnv server or an A2E host?") from None


def _read(response: httpx.Response, url: str, seconds: float) -> bytearray:
    content, deadline = bytearray(), time.monotonic() + seconds
    for chunk in response.iter_bytes():
        content += chunk
        if time.monotonic() > deadline:  # httpx's own timeout starts again with each chunk.
            raise httpx.ReadTimeout("its answer does not end")
        if len(content) > MAX_BODY_BYTES:
            raise SetupError(f"{url} sent more than the limit of {MAX_BODY_BYTES >> 20} MB. Serve fewer tasks.")
    return content
