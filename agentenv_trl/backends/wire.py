"""What the clients of all servers share: how to reach one without leaking a secret, and how to show its schemas."""

import functools
import ipaddress
import json
import re
import ssl
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from agentenv_trl.core.content import defuse
from agentenv_trl.core.errors import SetupError

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[!-~]([ -~]*[!-~])?", re.ASCII)


def check_url(url: str) -> None:
    if re.search(r"[@?#]", url):
        raise SetupError("A server's URL takes no password or query, which logs would show. Use a token or `headers`.")


def check_headers(headers: Mapping[str, str]) -> None:
    """The libraries' own complaints would quote the value."""
    if not all(_HEADER.fullmatch(f"{name}:{value}") for name, value in headers.items()):
        raise SetupError("The token or a header is empty, or has a line break or a character that is not ASCII.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def uses_proxy(host: str) -> bool:
    if is_loopback(host) or urllib.request.getproxies().keys() <= {"no"}:
        return False
    return not urllib.request.proxy_bypass(host)


@functools.cache  # building one takes longer than a whole game on loopback
def tls_context(ca_file: Path | None = None) -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context() if ca_file is None else ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise SetupError(f"Cannot read certificates from {ca_file or 'the system'}: {error}") from None


def defuse_schema(schema: dict[str, Any]) -> dict[str, Any]:
    defused: dict[str, Any] = json.loads(defuse(json.dumps(schema, ensure_ascii=False)))
    return defused
