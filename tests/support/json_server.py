"""A server on loopback that answers in JSON."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def json_server(listing, answer):
    """Yields its URL. A GET gets `listing`. For a POST, `answer(path, request)` gives the content and the status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(listing, 200)

        def do_POST(self):
            self.send(*answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def send(self, content, status):
            body = json.dumps(content).encode()
            with contextlib.suppress(ConnectionError):  # A client that was stopped has hung up.
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05})
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
