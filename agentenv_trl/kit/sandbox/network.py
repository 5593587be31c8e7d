"""The only ways out of a sandbox: one port of this machine, and a proxy for HTTP and HTTPS.

Each listens on the sandbox's own localhost, and is served from here. So sandboxes never compete for a port, and a
verifier can have a network while it talks to a server of the model's, which has none.
"""

import asyncio
import base64
import contextlib
import fnmatch
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from urllib.parse import SplitResult, unquote, urlsplit

from agentenv_trl.core.runtime import LoopThread

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connect = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[Streams]]

_MAX_CONNECTIONS = 64
"""Each costs this process two descriptors. Further ones wait."""
_LOOKUP_SECONDS = 2
_PRIVATE = "403 The sandbox was not given this private host by name"
_loop = LoopThread("agentenv-sandbox-network")


class _RefusedError(Exception):
    """Its text is the status line for the client."""


@contextlib.contextmanager
def forwarding(listener: socket.socket, port: int) -> Iterator[int]:
    """Pass connections on to a port of this machine's localhost. This gives the port inside."""
    with _serving(listener, lambda *_: asyncio.open_connection("127.0.0.1", port)):
        yield listener.getsockname()[1]


@contextlib.contextmanager
def proxying(listener: socket.socket, hosts: Sequence[str], private_hosts: Sequence[str]) -> Iterator[dict[str, str]]:
    """This gives the variables that lead a program to the proxy. Without their password, it is of no use."""
    login = f"sandbox:{secrets.token_hex(16)}"
    address = f"http://{login}@127.0.0.1:{listener.getsockname()[1]}"
    variables = {"http_proxy": address, "https_proxy": address, "no_proxy": "localhost,127.0.0.1,::1,sandbox"}
    with _serving(listener, partial(_connect_by_proxy, login, hosts, private_hosts)):
        yield variables | {name.upper(): value for name, value in variables.items()}


@contextlib.contextmanager
def _serving(listener: socket.socket, connect: Connect) -> Iterator[None]:
    async def begin() -> "asyncio.Task[None]":
        return asyncio.create_task(_accept(listener, connect))

    async def end() -> None:
        serving.cancel()
        await asyncio.wait([serving])

    with listener:
        listener.setblocking(False)
        serving = asyncio.run_coroutine_threadsafe(begin(), loop := _loop.get()).result()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(end(), loop).result()


async def _accept(listener: socket.socket, connect: Connect) -> None:
    places = asyncio.Semaphore(_MAX_CONNECTIONS)
    async with asyncio.TaskGroup() as relays:
        while await places.acquire():
            client = (await asyncio.get_running_loop().sock_accept(listener))[0]
            relays.create_task(_relay(client, connect)).add_done_callback(lambda _: places.release())


async def _relay(client: socket.socket, connect: Connect) -> None:
    with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError), contextlib.ExitStack() as stack:
        reader, writer = await asyncio.open_connection(sock=client)
        stack.callback(writer.transport.abort)
        writer.transport.set_write_buffer_limits(0)  # So `drain` leaves nothing for `abort` to drop.
        try:
            far_reader, far_writer = await connect(reader, writer)
        except _RefusedError as refusal:
            headers = "Proxy-Authenticate: Basic\r\nContent-Length: 0\r\nConnection: close"
            writer.write(f"HTTP/1.1 {refusal}\r\n{headers}\r\n\r\n".encode())
            return
        stack.callback(far_writer.transport.abort)
        stack.callback(asyncio.create_task(_pass_on(reader, far_writer)).cancel)
        await _pass_on(far_reader, writer)


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    with contextlib.suppress(OSError):
        writer.write_eof()


async def _connect_by_proxy(
    login: str,
    hosts: Sequence[str],
    private_hosts: Sequence[str],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> Streams:
    first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    if not any(each.endswith(_basic(login)) for each in headers):
        raise _RefusedError("407 Proxy Authentication Required")
    headers = [each for each in headers if not each.lower().startswith(("proxy-", "connection:"))]
    try:
        method, target, version = first.split(" ")
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        host, port = url.hostname or "", url.port or 80
        if not any(fnmatch.fnmatchcase(host, each.lower()) for each in hosts):
            raise _RefusedError("403 The sandbox's `network` does not list this host")
        is_named = host in map(str.lower, private_hosts)
        if outer := _own_proxy(url):
            if not is_named and await _seems_private(host):
                raise _RefusedError(_PRIVATE)
            far = await asyncio.open_connection(outer.hostname, outer.port or 80)
            if outer.username:
                outer_login = unquote(f"{outer.username}:{outer.password or ''}")
                headers.append(f"Proxy-Authorization: {_basic(outer_login)}")
        else:
            far = await _connect(host, port, may_be_private=is_named)
            first = f"{method} {url._replace(scheme='', netloc='').geturl() or '/'} {version}"
    except ValueError:
        raise _RefusedError("400 Bad Request") from None
    except OSError:
        raise _RefusedError("502 The host cannot be reached") from None
    if is_tunnel and not outer:
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    else:  # The client's next request may be for another host, so it needs a new connection.
        closing = [] if is_tunnel else ["Connection: close"]
        far[1].write("\r\n".join([first, *headers, *closing, "", ""]).encode("latin-1"))
    return far


async def _connect(host: str, port: int, may_be_private: bool) -> Streams:
    """This machine, its neighbours and a cloud's credentials are out of reach, unless the user named the host."""
    error: Exception = _RefusedError(_PRIVATE)
    for *_, address in await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM):
        if may_be_private or ipaddress.ip_address(address[0]).is_global:
            try:
                return await asyncio.open_connection(str(address[0]), port)
            except OSError as failure:
                error = failure
    raise error


async def _seems_private(host: str) -> bool:
    """Behind a proxy, this machine may know no public names. So a dotted name that it cannot look up is let through."""
    if "." not in host or not host.rpartition(".")[2].isalpha():
        return True
    try:
        found = await asyncio.wait_for(asyncio.get_running_loop().getaddrinfo(host, None), _LOOKUP_SECONDS)
    except OSError:
        return False
    return not all(ipaddress.ip_address(address[0]).is_global for *_, address in found)


def _own_proxy(url: SplitResult) -> SplitResult | None:
    """The proxy through which this machine itself reaches the address."""
    import urllib.request

    address = urllib.request.getproxies().get(url.scheme)
    if not address or urllib.request.proxy_bypass(url.hostname or ""):
        return None
    return urlsplit(address if "://" in address else f"http://{address}")


def _basic(login: str) -> str:
    return f"Basic {base64.b64encode(login.encode()).decode()}"
