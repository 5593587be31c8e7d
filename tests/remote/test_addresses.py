"""Spaces are stood in for by a loopback server with a certificate of its own. No name is ever looked up."""

import datetime
import logging
import socket

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.responses import HTMLResponse, RedirectResponse

from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.backends.openenv.address import Address
from agentenv_trl.backends.openenv.options import Options
from tests.remote.servers import TASKS, plain, play

TOKEN = "hf_notARealToken"
SPACE, OTHER = "owner-my-space.hf.space", "hf.space.example"
WIN = "step", {"amount": 3}


@pytest.fixture(autouse=True)
def _logged_in(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.DNSName(host) for host in (SPACE, OTHER)])
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path


class Front:
    """Stands before the server as Hugging Face's proxy does. `first[kind]` answers the first requests of that kind."""

    def __init__(self):
        self.requests, self.first = [], {"http": [], "websocket": []}

    def __call__(self, app):
        async def front(scope, receive, send):
            if scope["type"] != "lifespan":
                self.requests.append((scope["type"], dict(scope["headers"])))
            waiting = self.first.get(scope["type"])
            await (waiting.pop(0) if waiting else app)(scope, receive, send)

        return front

    def sent(self, header):
        return {(kind, headers.get(header)) for kind, headers in self.requests}


@pytest.fixture
def front(tls, monkeypatch):
    front = Front()
    with plain(wrap=front, ssl_certfile=tls) as running:
        peer = "127.0.0.1", int(running.url.rpartition(":")[2])
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, socket.SOCK_STREAM, 6, "", peer)])
        yield front


def test_a_space_that_is_waking_is_waited_for_and_gets_the_token_which_no_log_shows(front, tls, caplog):
    front.first["http"] += [HTMLResponse("Sleeping", 503), HTMLResponse("<h1>Starting</h1>")]
    with caplog.at_level(logging.DEBUG), AgentEnv("Owner/my_space", TASKS, ca_file=tls) as env:
        front.first["websocket"] += [HTMLResponse("Restarting", 503), HTMLResponse("Restarting", 502)]
        assert play(env, "to-3", WIN).reward == 1
        link = env.sources[0].backend.link
        assert TOKEN not in f"{caplog.text} {env!r} {link.sessions.address!r} {link.sessions.options!r}"
    assert front.sent(b"host") == {("http", SPACE.encode()), ("websocket", SPACE.encode())}
    assert {value for _, value in front.sent(b"authorization")} == {f"Bearer {TOKEN}".encode()}


def test_another_host_gets_its_headers_over_wss_and_not_the_token(front, tls):
    with AgentEnv(f"wss://{OTHER}/ws", TASKS, ca_file=tls, headers={"X-Key": "k"}) as env:
        assert play(env, "to-3", WIN).reward == 1
    assert front.sent(b"authorization") == {("http", None), ("websocket", None)}
    assert front.sent(b"x-key") == {("http", b"k"), ("websocket", b"k")}


@pytest.mark.parametrize("kind", ["http", "websocket"])
def test_a_redirect_is_not_followed(front, tls, kind):
    front.first[kind].append(RedirectResponse(f"{'https' if kind == 'http' else 'wss'}://{OTHER}/ws"))
    with pytest.raises(SetupError, match="redirects"):
        AgentEnv("hf://owner/my-space", TASKS, ca_file=tls)
    assert {host for _, host in front.sent(b"host")} == {SPACE.encode()}


@pytest.mark.parametrize(("status", "message"), [(404, "Check the Space's id"), (401, "hf auth login")])
def test_a_missing_or_private_space_says_what_to_do(front, tls, status, message):
    front.first["http"].append(HTMLResponse("No", status))
    with pytest.raises(SetupError, match=message):
        AgentEnv("owner/my-space", TASKS, ca_file=tls)


def test_an_unknown_certificate_is_refused(front):
    with pytest.raises(SetupError, match="not trusted"):
        AgentEnv("owner/my-space", TASKS)
    assert not front.requests


@pytest.mark.parametrize(
    ("text", "url", "gets_token"),
    [
        ("owner/a.b", "https://owner-a-b.hf.space", True),
        ("hf://spaces/owner/a", "https://owner-a.hf.space", True),
        ("https://huggingface.co/spaces/owner/a", "https://owner-a.hf.space", True),
        ("wss://owner-a.hf.space/ws/", "https://owner-a.hf.space", True),
        ("http://owner-a.hf.space", "http://owner-a.hf.space", False),
        ("https://nothf.space", "https://nothf.space", False),
        ("https://a.example/owner.hf.space", "https://a.example/owner.hf.space", False),
        ("ws://[::1]:8000", "http://[::1]:8000", False),
    ],
)
def test_where_an_address_leads_and_whether_the_token_goes_there(text, url, gets_token):
    address = Address.of(text, Options())
    assert (address.url, bool(address.headers)) == (url, gets_token)
    assert not Address.of(text, Options(token=False)).headers


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("wordle", {}, "AgentEnv.local"),
        ("localhost:8000", {}, "no server's address"),
        ("http://localhost:port", {}, "no server's address"),
        ("tests/remote", {}, "is a path here"),
        (f"https://me:{TOKEN}@a.example", {}, "no password"),
        (f"https://a.example?token={TOKEN}", {}, "no password"),
        ("https://a.example", {"token": TOKEN}, "only to Hugging Face"),
        ("owner/space", {"token": f"{TOKEN}\n"}, "line break"),
        ("owner/space", {"token": [TOKEN]}, "`token`"),
    ],
)
def test_a_bad_address_is_refused_without_quoting_a_secret(text, options, message, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    with pytest.raises(SetupError, match=message) as caught:
        Address.of(text, Options.of(options))
    assert TOKEN not in str(caught.value)
