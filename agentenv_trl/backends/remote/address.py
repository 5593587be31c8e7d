"""Where a server is, and which credentials may go there. OpenEnv servers and A2E hosts share this."""

import functools
import os
import re
import ssl
import urllib.request
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, FilePath

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.hosts import is_loopback
from agentenv_trl.core.settings import Settings
from agentenv_trl.utils.keywords import checked_keywords

_SPACE_ID = r"([a-z0-9][\w-]*/\w[\w.-]*)"
_HUB = r"(?:hf://(?:spaces/)?|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/spaces/)"
_SPACE_PAGE = re.compile(rf"(?ai){_HUB}{_SPACE_ID}(?:[/?#].*)?")
_SPACE_APP = re.compile(r"(?ai)(?:https://)?([\w.-]+\.hf\.space)(?:/web(?:/.*)?|/docs|/)?(?:[?#].*)?")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[!-~]([ -~]*[!-~])?", re.ASCII)
_SHORTEST_TRY_SECONDS = 1.0
_SECURE = {"http": False, "ws": False, "https": True, "wss": True}


class ConnectionOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)
    server_kind: ClassVar[str]

    token: str | Literal[False] | None = Field(default=None, repr=False)
    """A bearer token for the server. With `False`, even a private Space does not get your Hugging Face login."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    ca_file: FilePath | None = None
    wake_timeout: Annotated[float, Field(ge=0)] | None = None
    """How long a server may take to start or to come back: by default 300 s for a Space, and 30 s for others."""

    @classmethod
    def of(cls, keywords: dict[str, Any], also_known: tuple[str, ...] = ()) -> Self:
        return checked_keywords(
            cls,
            keywords,
            unknown=f"There is no option {{name!r}} for {cls.server_kind}.",
            wrong="The option `{name}` is wrong: {why}.",  # Its value may be a secret.
            also_known=[*Settings.model_fields, *also_known],
        )


class Address:
    def __init__(self, text: str, options: ConnectionOptions) -> None:
        self.url, self.options = _base_url(text), options
        parts = urlsplit(self.url)
        self._is_secure = parts.scheme == "https"
        self.host, self.port = parts.hostname or "", parts.port or (443 if self._is_secure else 80)
        self.is_space = self._is_secure and f".{self.host}".endswith((".hf.space", ".huggingface.co"))
        self.headers: dict[str, str] = {}
        for name, value in options.headers.items():
            self._add_header(name, value)
        if options.token:
            if options.token.startswith("hf_") and not self.is_space:
                raise SetupError(f"A Hugging Face token goes only to Hugging Face, over https, and not to {self.url}.")
            self._add_header("Authorization", f"Bearer {options.token}")

    def add_hub_login(self) -> bool:
        """From now on, send the user's Hugging Face token, as a private Space needs. Returns whether there is one."""
        from huggingface_hub import get_token

        # A Space's app can read `Authorization`. Hugging Face's proxy takes `X-HF-Authorization` off the request.
        name = "X-HF-Authorization" if self.host.endswith(".hf.space") else "Authorization"
        token = get_token() if self.is_space and self.options.token is not False else None
        return bool(token) and self._add_header(name, f"Bearer {token}")

    def _add_header(self, name: str, value: str) -> bool:
        if name.lower() in map(str.lower, self.headers):
            return False
        if not _HEADER.fullmatch(f"{name}:{value}"):  # The HTTP libraries' own errors would quote the value.
            raise SetupError("The token or a header is empty, or has a line break or a character that is not ASCII.")
        self.headers[name] = value
        return True

    @property
    def tls(self) -> ssl.SSLContext | None:
        return _tls_context(self.options.ca_file) if self._is_secure else None

    @property
    def uses_proxy(self) -> bool:
        if is_loopback(self.host) or urllib.request.getproxies().keys() <= {"no"}:
            return False
        return not urllib.request.proxy_bypass(self.host)

    @property
    def wake_timeout(self) -> float:
        return (300 if self.is_space else 30) if self.options.wake_timeout is None else self.options.wake_timeout

    def patience(self, waited: float) -> float:
        """How long the next try may wait for an answer, after `waited` seconds. Even the last try gets a moment."""
        return max(self.wake_timeout - waited, _SHORTEST_TRY_SECONDS)

    def status_error(self, status: int) -> SetupError | None:
        """The error to raise for an HTTP status, if trying again cannot help."""
        if 300 <= status < 400:
            return SetupError(f"{self.url} redirects (HTTP {status}), which could leak a token. Give its final URL.")
        if status in (401, 403):
            hub = " For a private Space, run `hf auth login` or set HF_TOKEN." if self.is_space else ""
            return SetupError(f"{self.url} refused access (HTTP {status}). Check the URL, and pass its `token=`.{hub}")
        return None

    def certificate_error(self, error: BaseException | None) -> SetupError | None:
        """The error to raise for a failed connection, if an untrusted certificate caused it."""
        while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
            error = error.__cause__ or error.__context__
        if error is None:
            return None
        return SetupError(f"{self.url} has a certificate that is not trusted: {error}. For your own, pass `ca_file=`.")


def is_address(text: str) -> bool:
    """Whether a command's source names a server. A bare `owner/space` does not, since it may be a mistyped folder."""
    text = text.strip()
    return bool(re.match(r"(?i)(https?|wss?|hf)://", text) or _SPACE_PAGE.fullmatch(text) or _SPACE_APP.fullmatch(text))


def _base_url(text: str) -> str:
    if not isinstance(text, str):
        raise SetupError(f"AgentEnv(url) takes a URL as text, not {text!r:.80}. For a world, use AgentEnv.local(...).")
    text = text.strip()
    if app := _SPACE_APP.fullmatch(text):
        return f"https://{app[1].lower()}"
    if space := _SPACE_PAGE.fullmatch(text) or re.fullmatch(rf"(?ai){_SPACE_ID}/?", text):
        if os.path.exists(text):  # The user hardly meant a stranger's Space of that name.
            raise SetupError(f"{text!r} is a path here. Use AgentEnv.local({text!r}), or 'hf://{text}' for the Space.")
        return f"https://{re.sub(r'[^a-z0-9]', '-', space[1].lower())}.hf.space"
    if re.search(r"[@?#]", text):
        raise SetupError("A server's URL takes no password or query, which logs would show. Use a token or `headers`.")
    try:
        parts = urlsplit(text)
        usable = parts.scheme in _SECURE and parts.port != 0 and re.fullmatch(r"[\w.:-]+", parts.hostname or "")
    except ValueError:
        usable = False
    if not usable or re.search(r"[^!-~]", text):
        raise SetupError(
            f"{text!r:.80} is no server's address. Give a URL such as http://127.0.0.1:8000, or a Space as "
            "hf://owner/space. For a built-in world or a bundle, use AgentEnv.local(...)."
        )
    path = parts.path.rstrip("/").removesuffix("/ws")
    return f"{'https' if _SECURE[parts.scheme] else 'http'}://{parts.netloc}{path}"


@functools.cache  # Building one takes longer than a whole game on loopback.
def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        import httpx  # Every import of the package reads addresses, and this one takes a tenth of a second.

        return httpx.create_ssl_context() if ca_file is None else ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise SetupError(f"Cannot read certificates from {ca_file or 'the system'}: {error}") from None
