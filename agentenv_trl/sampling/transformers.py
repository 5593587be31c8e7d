"""Samples from a transformers model in this process."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from os.path import commonprefix
from typing import Any, TypeVar

import torch
import transformers

from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.sampling.base import Sampler, SampleRequest
from agentenv_trl.sampling.kv_cache import KVCache, why_unsupported
from agentenv_trl.sampling.lockstep import RequestStopper
from agentenv_trl.utils.trl_helpers import pad

T = TypeVar("T")

_PREFILL_TOKENS = 2048
"""The most tokens in one forward pass over prompts, which bounds the memory of its attention mask."""


@dataclass(frozen=True)
class Distribution:
    """How tokens are drawn. The fields are `GRPOConfig`'s, and a temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    suppress_tokens: Sequence[int] = ()

    def draw(self, logits: Any, histories: Sequence[list[int]], requests: Sequence[SampleRequest]) -> tuple[Any, Any]:
        """A token for each row, and its log-probability."""
        logprobs = self._scores(logits.float(), histories).log_softmax(-1)
        if self.temperature:
            # In float32, the sum over a large vocabulary is too coarse for its rare tokens. Apple's GPUs have no more.
            cumulative = logprobs.exp().cumsum(-1, dtype=None if logits.is_mps else torch.float64)
            luck = cumulative.new_tensor([[1 - request.rng.random()] for request in requests])
            if not cumulative[:, -1].isfinite().all():
                raise RuntimeError("The model's logits are not finite. Lower the learning rate, or use bf16, not fp16.")
            tokens = torch.searchsorted(cumulative, luck * cumulative[:, -1:])
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]

    def _scores(self, scores: Any, histories: Sequence[list[int]]) -> Any:
        if self.repetition_penalty != 1:
            width = max(map(len, histories))
            seen = torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in histories], device=scores.device)
            scores = transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))(seen, scores)
        if self.suppress_tokens:
            scores = scores.index_fill(-1, torch.tensor(self.suppress_tokens, device=scores.device), -torch.inf)
        if not self.temperature:
            return scores
        scores = scores / self.temperature
        if self.top_k and self.top_k > 0:
            scores = transformers.TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = transformers.TopPLogitsWarper(self.top_p)(None, scores)
        return transformers.MinPLogitsWarper(self.min_p)(None, scores) if self.min_p else scores


@dataclass(eq=False)
class _Row:
    """One row of the cache. It holds the keys and values of the first `cached` of its `tokens`."""

    index: int
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def unread(self) -> int:
        """How many tokens must be run before sampling. The last one is run by the step that samples."""
        return len(self.tokens) - 1 - self.cached


class TransformersSampler(Sampler):
    """Continuous batching. A rollout keeps its row of the cache across turns, and equal prompts are run once.

    Run it inside `evaluation_mode(model)`.
    """

    def __init__(self, model: Any, distribution: Distribution, vision: Any = None) -> None:
        super().__init__()
        self._generate_plainly = partial(generate_plainly, model, distribution, vision=vision)
        self._with_images: list[SampleRequest] = []
        self._cache, self._device_type = KVCache(model), model.device.type
        self._distribution = distribution
        self._rows: list[_Row] = []
        self._free: list[_Row] = []
        self._row_of: dict[int, _Row] = {}
        self._new: list[SampleRequest] = []
        self._sampling: dict[_Row, SampleRequest] = {}

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return super().run(coroutine)
        finally:
            self._cache.layers.clear()  # Finished episodes keep their sampler alive, and learning needs the memory.

    async def call(self, function: Callable[[], T]) -> T:
        """A tool that computes with torch must not inherit the precision and the lack of gradients of sampling."""

        def call_plainly() -> T:
            with torch.enable_grad(), torch.autocast(self._device_type, enabled=False):
                return function()

        return await super().call(call_plainly)

    def _add(self, request: SampleRequest) -> None:
        (self._with_images if request.images else self._new).append(request)

    def _remove(self, rollout: int) -> None:
        super()._remove(rollout)
        if rollout in self._row_of:
            self._free.append(self._row_of.pop(rollout))

    def _has_work(self) -> bool:
        return bool(self._new or self._sampling or self._with_images)

    def _work(self) -> None:
        if not (self._new or self._sampling):  # The cache holds only text, so turns with images go through `generate`.
            requests, self._with_images = self._with_images, []
            for request, sampled in zip(requests, self._generate_plainly(requests), strict=True):
                request.answer.set_result(sampled)
            return
        if self._new:
            self._admit()
        rows = self._gather_at_front(list(self._sampling))
        logits = self._cache.forward(*_next_chunks(rows, [1] * len(rows)))
        requests = [self._sampling[row] for row in rows]
        tokens, logprobs = self._distribution.draw(logits, [row.tokens for row in rows], requests)
        for row, request, token, logprob in zip(rows, requests, tokens.tolist(), logprobs.tolist(), strict=True):
            row.tokens.append(token)
            row.sampled.append(token)
            row.logprobs.append(logprob)
            if len(row.sampled) >= request.max_tokens or request.should_stop(row.sampled):
                self._sampling.pop(row).answer.set_result(Tokens.sampled(row.sampled, row.logprobs))

    def _admit(self) -> None:
        """Bring the new requests' rows up to their last token. A first turn copies a prompt that another row has."""
        first_turns, rows = {}, []
        for request in self._new:
            if request.rollout not in self._row_of:
                self._row_of[request.rollout] = first_turns[request] = self._take_row()
            rows.append(row := self._row_of[request.rollout])
            row.cached = len(commonprefix([row.tokens[: row.cached], request.prompt[:-1]]))  # noqa: RUF071
            row.tokens, row.sampled, row.logprobs = [] if request in first_turns else list(request.prompt), [], []
            self._sampling[row] = request
        self._new, copies = [], {}
        for request, row in first_turns.items():
            prompt = request.prompt
            if donor := next((other for other in self._rows if other.tokens[: len(prompt)] == prompt), None):
                copies[row] = donor
            else:
                row.tokens = list(prompt)
        self._cache.reserve(max(len(self._rows), len(self._open)), 0)
        self._prefill([row for row in rows if row not in copies])
        for row in copies:
            row.tokens = list(self._sampling[row].prompt)
            row.cached = len(row.tokens) - 1
        if copies:
            longest = max(row.cached for row in copies)
            self._cache.copy_rows([donor.index for donor in copies.values()], [row.index for row in copies], longest)

    def _take_row(self) -> _Row:
        if not self._free:
            self._rows.append(_Row(len(self._rows)))
            return self._rows[-1]
        return self._free.pop()

    def _prefill(self, rows: list[_Row]) -> None:
        """Rows of about the same length share a forward pass, so little of it is padding."""
        while rows := sorted((row for row in rows if row.unread), key=lambda row: -row.unread):
            width = min(rows[0].unread, _PREFILL_TOKENS)
            batch = [row for row in rows if 4 * row.unread >= 3 * width][: _PREFILL_TOKENS // width]
            batch.sort(key=lambda row: row.index)
            self._cache.forward(*_next_chunks(batch, [min(row.unread, width) for row in batch]))

    def _gather_at_front(self, rows: list[_Row]) -> list[_Row]:
        """Swap `rows` into the first places of the cache, where the model can read them without a copy."""
        outside = [row for row in rows if row.index >= len(rows)]
        if outside:
            idle = [row for row in self._rows[: len(rows)] if row not in self._sampling]
            moved, places = outside + idle, [row.index for row in idle + outside]
            self._cache.copy_rows([row.index for row in moved], places, max(row.cached for row in moved))
            for row, index in zip(moved, places, strict=True):
                row.index, self._rows[index] = index, row
        return self._rows[: len(rows)]


def _next_chunks(rows: list[_Row], counts: list[int]) -> tuple[list[int], list[int], list[list[int]]]:
    """The arguments of a forward pass over each row's next tokens, which from now on count as cached."""
    starts = [row.cached for row in rows]
    for row, count in zip(rows, counts, strict=True):
        row.cached += count
    chunks = [row.tokens[start : row.cached] for row, start in zip(rows, starts, strict=True)]
    return [row.index for row in rows], starts, chunks


def why_no_cache(model: Any) -> str | None:
    """Why `TransformersSampler` cannot stand in for this model's `generate`, if it cannot."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    patched = "generate" in vars(model) or "generate" in vars(inner)
    if patched or type(inner).generate is not transformers.GenerationMixin.generate:
        return "the model's `generate` was replaced"
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return "the adapter adds tokens of its own"
    return why_unsupported(model)


def generate_plainly(
    model: Any, distribution: Distribution, requests: list[SampleRequest], vision: Any = None
) -> list[Tokens]:
    """One batch through the model's own `generate`, which reads each history again."""
    prompts = [torch.tensor(request.prompt, device=model.device) for request in requests]
    stopper = RequestStopper(requests)

    def choose(input_ids: Any, scores: Any) -> Any:
        histories = [request.prompt + ids for request, ids in zip(requests, stopper.sampled, strict=True)]
        tokens, _ = distribution.draw(scores, histories, requests)
        return torch.full_like(scores, -torch.inf).scatter(-1, tokens[:, None], 0)

    # We draw each token ourselves, so the model's own defaults for sampling are turned off.
    plain = {"do_sample": False, "repetition_penalty": 1.0, "use_cache": True, "pad_token_id": 0}
    most = max(request.max_tokens for request in requests)
    input_ids, images = pad(prompts, padding_side="left"), [request.images for request in requests]
    model.generate(
        input_ids=input_ids,
        **(vision.inputs_on_device(input_ids, images) if any(images) else {}),
        attention_mask=pad([torch.ones_like(prompt) for prompt in prompts], padding_side="left"),
        generation_config=transformers.GenerationConfig(max_new_tokens=most, **plain),
        logits_processor=[choose],
        stopping_criteria=stopper.criteria,
    )
    return [Tokens.sampled(ids) for ids in stopper.sampled]
