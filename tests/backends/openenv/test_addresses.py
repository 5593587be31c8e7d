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
from agentenv_trl.backends.openenv.sessions import OpenEnvOptions
from agentenv_trl.backends.remote.address import Address, is_address
from tests.backends.a2e.test_host import add
from tests.support.a2e_host import Host
from tests.support.openenv_servers import TASKS, plain, play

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
        self.private, self.reached_the_app = False, []

    def __call__(self, app):
        async def front(scope, receive, send):
            if scope["type"] != "lifespan":
                self.requests.append((scope["type"], dict(scope["headers"])))
                headers = dict(scope["headers"])
                if headers.pop(b"x-hf-authorization", None) != f"Bearer {TOKEN}".encode() and self.private:
                    return await HTMLResponse("Not found", 404)(scope, receive, send)
                self.reached_the_app.append((scope["type"], headers))
            waiting = self.first.get(scope["type"])
            return await (waiting.pop(0) if waiting else app)(scope, receive, send)

        return front

    def sent(self, header):
        return {(kind, headers.get(header)) for kind, headers in self.requests}


def resolve_to(monkeypatch, url):
    peer = "127.0.0.1", int(url.rpartition(":")[2])
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, socket.SOCK_STREAM, 6, "", peer)])


@pytest.fixture
def front(tls, monkeypatch):
    front = Front()
    with plain(wrap=front, ssl_certfile=tls) as running:
        resolve_to(monkeypatch, running.url)
        yield front


def test_a_private_space_is_waited_for_and_gets_the_token_which_no_log_or_app_sees(front, tls, caplog):
    front.private = True
    front.first["http"] += [HTMLResponse("Sleeping", 503), HTMLResponse("<h1>Starting</h1>")]
    with caplog.at_level(logging.DEBUG), AgentEnv("Owner/my_space", TASKS, ca_file=tls) as env:
        front.first["websocket"] += [HTMLResponse("Restarting", 503), HTMLResponse("Restarting", 502)]
        assert play(env, "to-3", WIN).reward == 1
        sessions = env.suites[0].backend.sessions
        assert TOKEN not in f"{caplog.text} {env!r} {sessions.address!r} {sessions.options!r}"
    assert front.sent(b"host") == {("http", SPACE.encode()), ("websocket", SPACE.encode())}
    assert TOKEN not in str([headers for _, headers in front.reached_the_app])
    assert ("websocket", f"Bearer {TOKEN}".encode()) in front.sent(b"x-hf-authorization")


@pytest.mark.parametrize("open_env", [AgentEnv, AgentEnv.open])
def test_a_public_space_gets_no_credential(front, tls, open_env):
    with open_env("hf.co/spaces/owner/my-space/tree/main", TASKS, ca_file=tls) as env:
        assert play(env, "to-3", WIN).reward == 1
    assert TOKEN not in str(front.requests)


def test_a_public_space_that_poses_as_a_private_one_never_sees_the_token(front, tls):
    front.first["http"] += [HTMLResponse("No", 401)] * 9
    with pytest.raises(SetupError, match="refused access"):
        AgentEnv("owner/my-space", TASKS, ca_file=tls)
    assert front.sent(b"authorization") == {("http", None)}


def test_a_private_space_can_have_a_token_of_its_own_too(front, tls):
    front.private = True
    with AgentEnv("owner/my-space", TASKS, ca_file=tls, token="own") as env:
        assert play(env, "to-3", WIN).reward == 1
    assert {headers[b"authorization"] for _, headers in front.reached_the_app} == {b"Bearer own"}
    with pytest.raises(SetupError, match="if it is private"):
        AgentEnv("owner/my-space", TASKS, ca_file=tls, token=False)


@pytest.mark.parametrize("private", [False, True])
def test_an_a2e_host_on_a_space_gets_the_login_only_if_it_is_private(tls, monkeypatch, private):
    with Host(certificate=tls, hub_token=TOKEN if private else None) as host:
        resolve_to(monkeypatch, host.url)
        with AgentEnv.open(
            host.url.replace("http://127.0.0.1", f"a2e:https://{SPACE}"), TASKS, ca_file=tls, actions=[add]
        ) as env:
            assert play(env, "to-3", ("add", {"amount": 3})).reward is not None
    assert not any("Authorization" in headers for headers in host.headers_seen)
    assert any("X-HF-Authorization" in headers for headers in host.headers_seen) == private


def test_the_address_of_a_servers_web_page_works():
    with plain() as running, AgentEnv.open(f"{running.url}/web/", TASKS) as env:
        assert play(env, "to-3", WIN).reward == 1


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
    front.first["http"].extend([HTMLResponse("No", status)] * 2)  # with and without the login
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
    address = Address(text, OpenEnvOptions())
    assert (address.url, address.headers) == (url, {})
    assert address.add_hub_login() == gets_token
    assert not Address(text, OpenEnvOptions(token=False)).add_hub_login()


@pytest.mark.parametrize(
    "text",
    [
        "hf.co/spaces/Owner/my_space",
        "https://hf.co/spaces/owner/my-space/",
        "huggingface.co/spaces/owner/my-space/tree/main",
        "http://www.huggingface.co/spaces/owner/my-space/blob/main/README.md",
        "https://huggingface.co/spaces/owner/my-space?logs=container",
        "https://huggingface.co/spaces/owner/my-space/web",
        " hf://owner/my-space\n",
        "owner-my-space.hf.space",
        "https://owner-my-space.hf.space/web",
        "https://owner-my-space.hf.space/web/?__theme=dark",
        "https://owner-my-space.hf.space/docs#/default",
    ],
)
def test_a_spaces_address_works_as_people_paste_it(text):
    assert (is_address(text), Address(text, OpenEnvOptions()).url) == (True, f"https://{SPACE}")


@pytest.mark.parametrize("text", ["wordle", "examples/countr", "world.py:Counter", "hf.co", "a.hf.space.example"])
def test_other_sources_are_no_addresses(text):
    assert not is_address(text)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("wordle", {}, "AgentEnv.local"),
        ("localhost:8000", {}, "no server's address"),
        ("http://localhost:port", {}, "no server's address"),
        ("tests/support", {}, "is a path here"),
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
        Address(text, OpenEnvOptions.of(options))
    assert TOKEN not in str(caught.value)
