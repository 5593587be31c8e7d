"""Where a server is, and which credentials may go there."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from agentenv_trl.backends import wire
from agentenv_trl.backends.openenv.options import Options
from agentenv_trl.core.errors import SetupError

_SPACE = re.compile(r"(?i)(?:hf://(?:spaces/)?|https://huggingface\.co/spaces/)?([a-z0-9][\w-]*/\w[\w.-]*)/?", re.ASCII)
_SECURE = {"http": False, "ws": False, "https": True, "wss": True}


@dataclass(frozen=True)
class Address:
    url: str
    """The base, as http or https."""
    headers: dict[str, str] = field(repr=False)
    ca_file: Path | None = None

    @classmethod
    def of(cls, text: str, options: Options) -> "Address":
        url = _base_url(text)
        headers = dict(options.headers)
        if not any(name.lower() == "authorization" for name in headers) and (token := _token(url, options)):
            headers["Authorization"] = f"Bearer {token}"
        wire.check_headers(headers)
        return cls(url, headers, options.ca_file)

    @property
    def socket_url(self) -> str:
        return f"ws{self.url.removeprefix('http')}/ws"

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or (443 if self.url.startswith("https") else 80)

    @property
    def is_space(self) -> bool:
        return _is_hugging_face(self.url)

    @property
    def tls(self) -> ssl.SSLContext | None:
        return wire.tls_context(self.ca_file) if self.url.startswith("https") else None

    @property
    def uses_proxy(self) -> bool:
        return wire.uses_proxy(self.host)

    def patience(self, options: Options) -> float:
        """Seconds to wait for a server that does not answer."""
        return (300 if self.is_space else 30) if options.wake_timeout is None else options.wake_timeout

    def refusal(self, status: int) -> SetupError | None:
        """The error for an HTTP status that waiting will not mend."""
        if 300 <= status < 400:
            return SetupError(f"{self.url} redirects (HTTP {status}), which could leak a token. Give its final URL.")
        if status in (401, 403):
            fix = "Run `hf auth login`, or set HF_TOKEN" if self.is_space else "Check the URL, and pass its `token=`"
            return SetupError(f"{self.url} refused access (HTTP {status}). {fix}.")
        return None

    def distrust(self, error: BaseException | None) -> SetupError | None:
        """The error for a failure to connect, if a certificate is behind it."""
        while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
            error = error.__cause__ or error.__context__
        if error is None:
            return None
        return SetupError(f"{self.url} has a certificate that is not trusted: {error}. For your own, pass `ca_file=`.")


def _base_url(text: str) -> str:
    if not isinstance(text, str):
        raise SetupError(f"AgentEnv(url) takes a URL as text, not {text!r:.80}. For a world, use AgentEnv.local(...).")
    if space := _SPACE.fullmatch(text):
        if Path(text).exists():  # a slip must not send the token to a stranger's Space of that name
            raise SetupError(f"{text!r} is a path here. Use AgentEnv.local({text!r}), or 'hf://{text}' for the Space.")
        return f"https://{re.sub(r'[^a-z0-9]', '-', space[1].lower())}.hf.space"
    wire.check_url(text)
    try:
        parts = urlsplit(text)
        usable = parts.scheme in _SECURE and parts.port != 0 and re.fullmatch(r"[\w.:-]+", parts.hostname or "")
    except ValueError:
        usable = False
    if not usable or re.search(r"[^!-~]", text):
        raise SetupError(
            f"{text!r:.80} is no server's address. Give a URL such as 'http://127.0.0.1:8000', or a Space as "
            "'owner/space'. For a built-in world or a bundle, use AgentEnv.local(...)."
        )
    path = parts.path.rstrip("/").removesuffix("/ws")
    return f"{'https' if _SECURE[parts.scheme] else 'http'}://{parts.netloc}{path}"


def _is_hugging_face(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith((".hf.space", ".huggingface.co"))


def _token(url: str, options: Options) -> str | None:
    if options.token is None and _is_hugging_face(url):
        from huggingface_hub import get_token

        token: str | None = get_token()
        return token
    if options.token and options.token.startswith("hf_") and not _is_hugging_face(url):
        raise SetupError(f"A Hugging Face token goes only to Hugging Face, over https, and {url} is not that.")
    return options.token or None
