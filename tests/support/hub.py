"""A stand-in for the Hugging Face Hub on loopback, which the real `huggingface_hub` client is pointed at."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

TOKEN = "hf_stand_in"
COMMIT = "0" * 40


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.repositories, self.takes_commits = f"http://127.0.0.1:{self.server_port}", {}, True

    def answer(self, path, body):
        if path == "/api/validate-yaml":
            return {}, 200
        if path == "/api/repos/create":
            wanted = json.loads(body)
            name = f"{wanted.get('organization') or 'me'}/{wanted['name']}"
            status = 409 if name in self.repositories else 200
            is_private = wanted.get("private") or wanted.get("visibility") == "private"
            self.repositories.setdefault(name, Repository(is_private))
            return {"url": f"{self.url}/{name}"}, status
        name, action = re.match(r"/api/models/([^/]+/[^/?]+)/?(\w*)", path).groups()
        repository = self.repositories[name]
        if action == "tree":
            return [{"type": "file", "path": each, "size": 1, "oid": COMMIT} for each in repository.files], 200
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [{"path": each["path"], **modes} for each in json.loads(body)["files"]]}, 200
        if action == "commit":
            return self.commit(name, map(json.loads, body.splitlines()))
        return {"id": name, "private": repository.private}, 200

    def commit(self, name, operations):
        if not self.takes_commits:
            return {"error": "Private repository storage limit reached"}, 403
        files = self.repositories[name].files
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        return {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}, 200


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        content, status = self.server.answer(self.path, body) if is_known else ({"error": "Invalid token"}, 401)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(answer)

    def do_GET(self):
        if not (found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", self.path)):
            return self.do_POST()
        content = self.server.repositories.get(found[1], Repository(True)).files.get(found[2])
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if found[1] in self.server.repositories else "RepoNotFound"
            )
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content := content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with Hub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub_cache")))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)  # Xet is a service of its own.
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05})
        thread.start()
        yield server
        server.shutdown()
        thread.join()
