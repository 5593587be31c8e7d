"""A stand-in, on loopback, for the vLLM server that `AsyncGRPOTrainer`'s rollout loop generates with."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.training import View, next_turn, spell


@contextlib.contextmanager
def generation_server(tokenizer, script):
    """Yields its URL. It completes prompts by `script`, as in `tests.support.training`, each on its own thread."""
    tokenizing = threading.Lock()

    def complete(prompt):
        with tokenizing:
            view = View(tokenizer.decode(prompt), 0)
        text = spell(next_turn(script, view), tokenizer.chat_template) + tokenizer.eos_token
        with tokenizing:
            ids = tokenizer.encode(text, add_special_tokens=False)
        logprobs = {"token_logprobs": [0.0] * len(ids), "top_logprobs": [{f"token_id:{token}": 0.0} for token in ids]}
        return {"choices": [{"token_ids": ids, "logprobs": logprobs}]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):  # `/metrics` and `/v1/models`: without figures, the loop runs at its full concurrency
            self.answer({"data": []})

        def do_POST(self):
            assert self.path == "/v1/completions"
            self.answer(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]))

        def answer(self, content):
            body = json.dumps(content).encode()
            with contextlib.suppress(ConnectionError):  # a worker that was stopped has hung up
                self.send_response(200)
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
