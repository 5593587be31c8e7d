"""A stand-in, on loopback, for the vLLM server that `AsyncGRPOTrainer`'s rollout loop generates with."""

import threading

from tests.support.json_server import json_server
from tests.support.training import View, next_turn, spell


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

    def answer(path, request):
        assert path == "/v1/completions"
        return complete(request["prompt"]), 200

    # With no figures under `/metrics`, the loop runs at its full concurrency.
    return json_server({"data": []}, answer)
