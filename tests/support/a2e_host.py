"""A stand-in A2E host on loopback, with the reference host's quirks and faults.

Its environment is a counter. An action's `payload` may ask for a fault or a push: see `Host.step`.
"""

import hashlib
import json
import queue
import shutil
import socket
import ssl
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WAIT = 30


def parameter(name, kind, required=True, enum=None, properties=None):
    return {
        "name": name,
        "type": kind,
        "description": name,
        "required": required,
        "enum": enum,
        "properties": properties,
    }


TOOLS = [
    {
        "name": "echo",
        "description": "Echo.",
        "input_parameters": [
            parameter("text", "string"),
            parameter("level", "integer", False, ["1", "2"]),
            parameter("at", "object", False, properties={"x": parameter("x", "integer")}),
            parameter("more", "array", False),
        ],
    },
    {"name": "rare", "description": "Deferred.", "input_parameters": [], "defer_loading": True},
]


class Refusal(Exception):
    pass


@dataclass
class Session:
    outbox: queue.Queue = field(default_factory=queue.Queue)
    episodes: dict = field(default_factory=dict)
    current: dict | None = None
    alive: bool = True
    lock: object = field(default_factory=threading.Lock)
    lagging: list = field(default_factory=list)
    """Messages that a slow stream delivers only just before its next one."""

    def say(self, kind, /, lag=False, **fields):
        with self.lock:
            self.lagging.append({"type": kind, "id": uuid.uuid4().hex, "version": "1.0", "ts": 1.0, **fields})
            while self.alive and self.lagging and not lag:
                self.outbox.put(self.lagging.pop(0))


class Host:
    """`new` adds the data plane and mends two bugs. `scope` says whose episode ids count: "session" or "host"."""

    def __init__(
        self,
        *,
        new=False,
        scope=None,
        batch=False,
        caps=("env", "tools"),
        token=None,
        baseline=None,
        certificate=None,
        hub_token=None,
    ):
        self.new, self.scope, self.batch, self.caps, self.token = new, scope, batch, caps, token
        self.baseline, self.tools, self.data_hooks, self.fixed_root = baseline, TOOLS, True, None
        self.sessions, self.created, self.received, self.silent = {}, 0, [], set()
        self.gate, self.late_reply_sent = threading.Event(), threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self.hub_token, self.headers_seen, self.max_body_bytes = hub_token, [], 1 << 30
        if certificate is not None:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.host, self._server.connections = self, set()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.gate.set()
        self._server.shutdown()
        self.cut_streams()
        for connection in list(self._server.connections):
            try:
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue
        self._server.server_close()
        self._thread.join()

    def sent(self, kind):
        return [message for message in self.received if message["type"] == kind]

    def cut_streams(self):
        for session in list(self.sessions.values()):
            session.outbox.put(None)

    def restart(self):
        sessions, self.sessions = self.sessions, {}
        for session in sessions.values():
            session.outbox.put(None)

    def push(self, episode=None, **fields):
        """Push about `episode`, or else about the newest one."""
        episode = episode or self.newest
        defaults = {"episode_id": episode["id"], "step_id": episode["steps"], "event_type": "status", "reward": None}
        episode["session"].say("env/state/push", **defaults | fields)

    def handle(self, session, message):
        kind = message["type"]
        method = getattr(self, "on_" + kind.removesuffix("/req").replace("/", "_"), None)
        try:
            if method is None or ("/data/" in kind and not self.new):
                raise Refusal("parse_error", f"Unknown type {kind}")
            fields = None if kind in self.silent else method(session, message)
        except Refusal as refusal:
            session.say("error", req_id=message["id"], code=refusal.args[0], message=refusal.args[1])
            return
        if fields is not None:
            anonymous = kind == "env/batch_step/req" or (kind == "env/close/req" and not self.new)
            reply = "pong" if kind == "ping" else kind.replace("/req", "/resp")
            session.say(reply, **({} if anonymous else {"req_id": message["id"]}), **fields)
        if message.get("action", {}).get("payload", {}).get("do") == "hang":
            self.late_reply_sent.set()

    def on_handshake(self, session, message):
        ok = self.token in (None, message["auth_token"])
        accepted = [{"capability": cap, "enabled": True} for cap in self.caps if cap in message["agent_caps"]]
        return {"session_id": "not-the-http-one", "accepted_caps": accepted, "ok": ok, "reason": "" if ok else "token"}

    def on_ping(self, session, message):
        return {}

    def on_shutdown(self, session, message):
        session.alive = False

    def on_env_reset(self, session, message):
        options = message["options"]
        if options.get("crash"):
            if self.new:
                raise Refusal("runtime_error", "reset boom")
            return None
        episode = {"id": uuid.uuid4().hex, "count": 0, "steps": 0, "done": False, "session": session, **options}
        session.current = session.episodes[episode["id"]] = self.newest = episode
        if options.get("greet"):
            self.push(episode, delta={"hello": 1})
        return {"obs": self.observation(episode, state={"count": 0, "seed": message["seed"]})}

    def on_env_step(self, session, message):
        return {"obs": self.step(self.episode(session, message["episode_id"]), message["action"])}

    def on_env_observe(self, session, message):
        return {"obs": self.observation(self.episode(session, message["episode_id"]))}

    def on_env_batch_step(self, session, message):
        if not self.batch:
            raise Refusal("invalid_message", "Invalid message: env/batch_step/req")
        pairs = zip(message["episode_ids"], message["actions"], strict=True)
        steps = [self.step(self.episode(session, name), action) for name, action in pairs]
        return {"results": [{"type": "env/step/resp", "req_id": "", "obs": obs} for obs in steps]}

    def on_env_close(self, session, message):
        session.episodes.pop(message["episode_id"], None)
        session.current = None
        return {"closed": True}

    def episode(self, session, name):
        owners = list(self.sessions.values()) if self.scope == "host" else [session]
        found = [owner.episodes.get(name) for owner in owners] if self.scope else [session.current]
        if not any(found):
            raise Refusal("runtime_error", "No active episode. Call reset().")
        return next(filter(None, found))

    def observation(self, episode, **fields):
        state = {"count": episode["count"]}
        return {"episode_id": episode["id"], "step_num": 0, "state": state, "done": episode["done"], **fields}

    def step(self, episode, action):
        payload = action.get("payload", {})
        if episode["done"]:
            raise Refusal("runtime_error", "Episode already completed. Call reset().")
        match payload.get("do"):
            case "raise":
                raise Refusal(payload.get("code", "runtime_error"), "step boom")
            case "hang":
                self.gate.wait(WAIT)
            case "push":
                self.push(episode, **payload["push"])
            case "write":
                (Path(episode["data_root"]) / "out.txt").write_text(payload["text"])
            case "list":
                return self.observation(
                    episode, state=sorted(path.name for path in Path(episode["data_root"]).iterdir())
                )
        episode["count"] += payload.get("amount", 0)
        episode["steps"] += 1
        episode["done"] = episode["count"] >= 3
        return self.observation(episode, **{"reward": payload.get("amount", 0) / 4} | payload.get("obs", {}))

    def on_tool_list(self, session, message):
        return {"tools": [tool for tool in self.tools if message["include_deferred"] or not tool.get("defer_loading")]}

    def on_tool_call(self, session, message):
        text = message["arguments"]["text"]
        session.say("tool/event", req_id=message["id"], kind="progress", data={"pct": 50}, seq=1)
        if text == "raise":
            raise Refusal("tool_error", "tool boom")
        if text.startswith("fail "):
            return {"data": {"success": False, "error": "it failed", "error_code": text.removeprefix("fail ")}}
        return {"data": {"success": True, "data": {"value": text}, "summary": None}}

    def on_env_data_reset(self, session, message):
        root = Path(self.fixed_root or message["data_root"])
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(self.baseline, root) if self.baseline else root.mkdir(parents=True)
        return {"ok": True, "restored": 0, "data_root": str(root)}

    def on_env_data_add(self, session, message):
        errors = []
        for part in message["parts"] if self.data_hooks else ():
            source = Path(part["src"])
            if not source.exists():
                errors.append("no such file")
            elif part["checksum"] not in ("", f"sha256:{hashlib.sha256(source.read_bytes()).hexdigest()}"):
                errors.append("checksum mismatch")
            else:
                shutil.copy(source, Path(message["data_root"]) / part["dest"])
        return {"ok": not errors, "added": (len(message["parts"]) - len(errors)) * self.data_hooks, "errors": errors}

    def on_env_data_get(self, session, message):
        items = []
        for path in Path(message["data_root"]).glob("*"):
            if message["query"] in path.name:
                items.append({"uri": path.name, "dest": path.name, "size_bytes": path.stat().st_size})
                if message["include_content"] and path.stat().st_size <= message["max_bytes"]:
                    items[-1]["content"] = path.read_text()
        return {"ok": True, "items": items}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up on streams."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def setup(self):
        super().setup()
        self.server.connections.add(self.connection)

    def answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def is_hidden(self):
        """With a `hub_token`, the host stands for a private Space."""
        host = self.server.host
        host.headers_seen.append(self.headers)
        return host.hub_token and self.headers["X-HF-Authorization"] != f"Bearer {host.hub_token}"

    def do_POST(self):
        host = self.server.host
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.is_hidden():
            return self.answer(404, {})
        if len(body) > host.max_body_bytes:
            return self.answer(413, {})
        if self.path == "/session":
            host.sessions[name := uuid.uuid4().hex] = Session()
            host.created += 1
            return self.answer(200, {"session_id": name})
        if self.path != "/send" or (session := host.sessions.get(self.headers["X-Session-Id"])) is None:
            return self.answer(404, {"detail": "Session not found"})
        host.received.append(message := json.loads(body))
        threading.Thread(target=host.handle, args=(session, message), daemon=True).start()
        return self.answer(200, {"ok": True})

    def do_GET(self):
        if self.is_hidden():
            return self.answer(404, {})
        if self.path == "/health":
            return self.answer(200, {"status": "ok"})
        if "X-Session-Id" not in self.headers:
            return self.answer(400, {"detail": "Missing X-Session-Id"})
        if (session := self.server.host.sessions.get(self.headers["X-Session-Id"])) is None:
            return self.answer(404, {"detail": "Session not found"})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        while (message := session.outbox.get()) is not None:
            text = message if isinstance(message, str) else json.dumps(message, ensure_ascii=False)
            self.wfile.write(f"data: {text}\n\n".encode())
        return None
