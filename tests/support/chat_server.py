"""An OpenAI-compatible server on loopback, whose answers a test decides."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 10}}


def refusal(status, message):
    return status, {"error": {"message": message}}


def transcripts(request):
    """What a judge was asked to read, by label."""
    labelled = json.loads(request["messages"][-1]["content"])
    start = labelled.pop("start", [])
    return {label: start + lines for label, lines in labelled.items()}


def by_last_words(request):
    """A judge that gives the number of `!` in each transcript's last message, up to 10."""
    last = {label: next(iter(lines[-1].values())) for label, lines in transcripts(request).items()}
    return json.dumps(
        {label: {"reason": f"It said {text:.20}", "score": min(10, text.count("!"))} for label, text in last.items()}
    )


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def chat_server(answer=by_last_words, retry_after_ms=1):
    """`answer(request)` gives a text, or a status and a body. The server has `options`, `requests`, `keys`, and
    `closing`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
            result = answer(request)
            status, content = completion(result) if isinstance(result, str) else result
            body = content if isinstance(content, bytes) else json.dumps(content).encode()
            with contextlib.suppress(ConnectionError):  # the client gave up
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Retry-After-Ms", str(retry_after_ms))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.keys, server.closing = [], [], threading.Event()
        server.options = {"model": "mock", "base_url": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "none"}
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
