"""An MCP server written from the protocol alone, so that it can misbehave. Run it, or use `over_http`."""

import base64
import contextlib
import json
import os
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NUMBER = {"type": "object", "properties": {"amount": {"type": "integer", "title": "Amount"}}, "required": ["amount"]}
TOOLS = ["add", "total", "about", "read", "give", "refuse", "crash", "hang", "reset"]
HAS_TOOLS = "--no-tools" not in sys.argv


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


class Counter:
    def __init__(self):
        self.total = int(Path("start.txt").read_text()) if os.path.exists("start.txt") else 0

    def answer(self, request):
        params, reply = request.get("params") or {}, {"jsonrpc": "2.0", "id": request["id"]}
        if request["method"] == "initialize":
            about = {
                "capabilities": {"tools": {}} if HAS_TOOLS else {},
                "serverInfo": {"name": "counter", "version": "1"},
            }
            return reply | {"result": {"protocolVersion": params["protocolVersion"], **about}}
        if request["method"] == "tools/list" and HAS_TOOLS:  # two to a page
            at = int(params.get("cursor") or 0)
            page = [{"name": name, "inputSchema": NUMBER if name == "add" else {"type": "object"}} for name in TOOLS]
            return reply | {
                "result": {"tools": page[at : at + 2]} | ({"nextCursor": str(at + 2)} if page[at + 2 :] else {})
            }
        if request["method"] != "tools/call":
            return reply | {"error": {"code": -32601, "message": "Method not found"}}
        name, arguments = params["name"], params.get("arguments") or {}
        if name == "refuse":
            return reply | {"error": {"code": arguments["code"], "message": arguments.get("message", "Refused.")}}
        return None if name == "hang" else reply | {"result": self.call(name, arguments)}

    def call(self, name, arguments):
        if name == "add":
            self.total += arguments["amount"]
            return text(self.total) | {"isError": self.total < 0}
        if name == "total":
            return {"content": [], "structuredContent": {"total": self.total}}
        if name == "about":
            return text(
                json.dumps({"pid": os.getpid(), "cwd": os.getcwd(), "args": sys.argv[1:], "env": dict(os.environ)})
            )
        if name == "read":
            data = Path(arguments["path"]).read_bytes()
            image = {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": "image/png"}
            return {"content": [image]} if arguments["path"].endswith(".png") else text(data.decode())
        if name == "give" and "result" not in arguments:
            return text(json.dumps(arguments).replace("/", "|"))  # No path in this is changed on its way back.
        if name == "crash":
            print("out of coffee", file=sys.stderr, flush=True)
            os._exit(1)
        return arguments.get("result", text("done"))


@contextlib.contextmanager
def over_http():
    """Each session has its own counter. Set `status` on the server to have it fail."""
    sessions = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.keys.add(self.headers["Authorization"])
            session = self.headers["Mcp-Session-Id"] or uuid.uuid4().hex
            answer = sessions.setdefault(session, Counter()).answer(request) if "id" in request else None
            status = server.status if request["method"] == "tools/call" else 200
            self.send(status if answer else 202, json.dumps(answer) if answer and status == 200 else "", session)

        def do_DELETE(self):
            del sessions[self.headers["Mcp-Session-Id"]]
            self.send(200)

        def do_GET(self):
            self.send(405)

        def send(self, status, body="", session=""):
            self.send_response(status)
            for header in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                "Mcp-Session-Id": session,
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.status, server.keys, server.sessions = (
            f"http://127.0.0.1:{server.server_port}/mcp",
            200,
            set(),
            sessions,
        )
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


if __name__ == "__main__":
    counter = Counter()
    for line in sys.stdin:
        if "id" in (request := json.loads(line)) and (answer := counter.answer(request)):
            print(json.dumps(answer), flush=True)
