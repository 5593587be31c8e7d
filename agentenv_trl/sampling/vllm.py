"""Samples from vLLM, in this process or on a server. vLLM batches the requests and caches their prefixes itself."""

import asyncio
import importlib
import uuid
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.core import runtime
from agentenv_trl.sampling.base import Sampler, SampleRequest
from agentenv_trl.utils.trl_helpers import vllm_logprobs

T = TypeVar("T")


class _VLLMSampler(Sampler):
    gives_logprobs = True
    takes_images = False

    def __init__(self, options: Mapping[str, Any], gives_candidates: bool) -> None:
        """`options` are the fields of vLLM's `SamplingParams`."""
        super().__init__()
        self._options, self.gives_candidates = options, gives_candidates

    def _options_for(self, request: SampleRequest) -> dict[str, Any]:
        most = min(request.max_tokens, self._options.get("max_tokens") or request.max_tokens)
        stops = {"stop": [*self._options.get("stop", ()), *request.stop_strings]} if request.stop_strings else {}
        seed = request.seed % 2**63  # vLLM keeps a seed in a signed integer of 64 bits.
        return {**self._options, **stops, "n": 1, "logprobs": 0, "max_tokens": most, "seed": seed}


class ColocatedSampler(_VLLMSampler):
    def __init__(self, llm: Any, options: Mapping[str, Any], gives_candidates: bool) -> None:
        super().__init__(options, gives_candidates)
        self._engine, self._params = llm.llm_engine, importlib.import_module("vllm.sampling_params")
        self._requests: dict[str, SampleRequest] = {}

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return super().run(coroutine)
        finally:
            if self._requests:  # An interrupted step must leave nothing for the next one to finish.
                self._engine.abort_request(list(self._requests))

    def _add(self, request: SampleRequest) -> None:
        options = {**self._options_for(request), "output_kind": self._params.RequestOutputKind.FINAL_ONLY}
        if isinstance(structure := options.get("structured_outputs"), dict):
            options["structured_outputs"] = self._params.StructuredOutputsParams(**structure)
        name = uuid.uuid4().hex
        self._engine.add_request(name, {"prompt_token_ids": request.prompt}, self._params.SamplingParams(**options))
        self._requests[name] = request

    def _has_work(self) -> bool:
        return bool(self._requests)

    def _work(self) -> None:
        for output in self._engine.step():
            if output.finished and output.request_id in self._requests:
                (completion,) = output.outputs
                candidates = completion.sampling_mask.token_ids if self.gives_candidates else None
                tokens = Tokens.sampled(completion.token_ids, vllm_logprobs(output), candidates)
                self._requests.pop(output.request_id).answer.set_result(tokens)


class ServerSampler(_VLLMSampler):
    """Every rank sends its own requests, so no rank waits for another."""

    def __init__(self, generate: Callable[..., Tokens], options: Mapping[str, Any], gives_candidates: bool) -> None:
        """`generate` blocks. It takes a prompt, its options and `gives_candidates`."""
        super().__init__(options, gives_candidates)
        self._generate = generate
        self._in_flight = 0

    def _add(self, request: SampleRequest) -> None:
        self._in_flight += 1
        sending = asyncio.to_thread(self._generate, request.prompt, self._options_for(request), self.gives_candidates)
        runtime.submit(sending).add_done_callback(lambda sent: self.post(partial(self._answer, request, sent)))

    def _answer(self, request: SampleRequest, sent: "Future[Tokens]") -> None:
        self._in_flight -= 1
        request.answer.set_result(sent.result())

    def _waited(self, seconds: float) -> None:
        if not self._in_flight:  # Otherwise the server was generating.
            super()._waited(seconds)
