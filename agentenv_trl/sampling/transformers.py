"""Samples from a transformers model in this process."""

from array import array
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from os.path import commonprefix
from typing import Any, TypeVar

import torch
import transformers

from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.sampling.base import Sampler, SampleRequest
from agentenv_trl.sampling.drafting import END, Drafter
from agentenv_trl.sampling.kv_cache import Chunk, KVCache, why_unsupported
from agentenv_trl.sampling.lockstep import RequestStopper
from agentenv_trl.utils.trl_helpers import pad

T = TypeVar("T")

_PREFILL_TOKENS = 2048
"""The most tokens of prompts in one forward pass, which bounds the memory of its attention mask."""
_DRAFT_TOKENS = 256
"""The most drafted tokens in one forward pass, which bounds the memory of its logits."""
_REWRITTEN_TOKENS = 8
"""A template that rewrites a history also drops the end of its prompt, such as an opening `<think>`."""


@dataclass(frozen=True)
class Distribution:
    """How tokens are drawn. The fields are `GRPOConfig`'s, and a temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    suppress_tokens: Sequence[int] = ()

    def draw(self, logits: Any, histories: Iterable[list[int]], lucks: Sequence[float]) -> tuple[Any, Any]:
        """A token for each row, and its log-probability. Each row has a random number from 0 to 1 in `lucks`."""
        # Drawing makes several copies of the logits. A CPU is six times faster while those fit in its cache.
        size, histories = 16 if logits.is_cpu else 128, iter(histories)
        drawn = [
            self._draw(logits[start : start + size], islice(histories, size), lucks[start : start + size])
            for start in range(0, len(logits), size)
        ]
        return torch.cat([tokens for tokens, _ in drawn]), torch.cat([logprobs for _, logprobs in drawn])

    def _draw(self, logits: Any, histories: Iterable[list[int]], lucks: Sequence[float]) -> tuple[Any, Any]:
        logprobs = self._scores(logits.float(), histories).log_softmax(-1)
        if self.temperature:
            # In float32, the sum over a large vocabulary is too coarse for its rare tokens. Apple's GPUs have no more.
            cumulative = logprobs.exp().cumsum(-1, dtype=None if logits.is_mps else torch.float64)
            luck = cumulative.new_tensor([[1 - each] for each in lucks])
            if not cumulative[:, -1].isfinite().all():
                raise RuntimeError("The model's logits are not finite. Lower the learning rate, or use bf16, not fp16.")
            tokens = torch.searchsorted(cumulative, luck * cumulative[:, -1:])
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]

    def _scores(self, scores: Any, histories: Iterable[list[int]]) -> Any:
        if self.repetition_penalty != 1:
            histories = list(histories)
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
    opening: bytes = b""
    """Nearly all of the prompt with which its history last began anew. Its recurrent state is saved there."""
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def opening_length(self) -> int:
        return len(self.opening) // array("q").itemsize

    @property
    def has_read_opening(self) -> bool:
        return self.cached >= self.opening_length


class TransformersSampler(Sampler):
    """Continuous batching. A rollout keeps its row of the cache across turns, and equal prompts are run once.

    In each forward pass, a row reads what is new to it, and then samples as far as its draft turns out to be right.
    Run it inside `evaluation_mode(model)`.
    """

    def __init__(
        self, model: Any, distribution: Distribution, vision: Any = None, drafter: Drafter | None = None
    ) -> None:
        """A `drafter` that has served earlier batches can draft the first turns too."""
        super().__init__()
        self._generate_plainly = partial(generate_plainly, model, distribution, vision=vision)
        self._with_images: list[SampleRequest] = []
        self._cache, self._device_type = KVCache(model), model.device.type
        self._is_recurrent = bool(self._cache.mixers.recurrent)
        self._distribution, self._drafter = distribution, drafter or Drafter()
        self._rows: list[_Row] = []
        self._free: list[_Row] = []
        self._row_of: dict[int, _Row] = {}
        self._sampling: dict[_Row, SampleRequest] = {}

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return super().run(coroutine)
        finally:
            self._cache.clear()  # Finished episodes keep their sampler alive, and learning needs the memory.

    async def call(self, function: Callable[[], T]) -> T:
        """A tool that computes with torch must not inherit the precision and the lack of gradients of sampling."""

        def call_plainly() -> T:
            with torch.enable_grad(), torch.autocast(self._device_type, enabled=False):
                return function()

        return await super().call(call_plainly)

    def _add(self, request: SampleRequest) -> None:
        if request.images:
            self._with_images.append(request)
            return
        is_first = request.rollout not in self._row_of
        if is_first:
            self._row_of[request.rollout] = self._take_row()
        row, prompt = self._row_of[request.rollout], request.prompt
        if is_first or len(prompt) <= row.cached or prompt[: row.cached] != row.tokens[: row.cached]:
            self._begin_anew(row, prompt)
        row.tokens, row.sampled, row.logprobs = list(prompt), [], []
        self._sampling[row] = request

    def _take_row(self) -> _Row:
        if not self._free:
            self._rows.append(_Row(len(self._rows)))
            self._cache.reserve(max(len(self._rows), len(self._open)), 0)
            return self._rows[-1]
        return self._free.pop()

    def _begin_anew(self, row: _Row, prompt: list[int]) -> None:
        """Take a row back to what its tokens have in common with the prompt's opening, or as near as it can go."""
        opening = prompt[: -_REWRITTEN_TOKENS if self._is_recurrent else -1]
        shared = len(commonprefix([row.tokens[: row.cached], opening]))  # noqa: RUF071
        if self._is_recurrent:
            shared = row.opening_length if shared >= row.opening_length else 0
            self._cache.restore_states([row.index])
        row.cached, row.opening = shared, array("q", opening).tobytes()

    def _remove(self, rollout: int) -> None:
        super()._remove(rollout)
        if rollout in self._row_of:
            self._free.append(self._row_of.pop(rollout))

    def _has_work(self) -> bool:
        return bool(self._sampling or self._with_images)

    def _work(self) -> None:
        if not self._sampling:  # The cache holds only text, so turns with images go through `generate`.
            requests, self._with_images = self._with_images, []
            for request, sampled in zip(requests, self._generate_plainly(requests), strict=True):
                request.answer.set_result(sampled)
            return
        self._gather_at_front()
        self._copy_openings()
        chunks = self._next_chunks()
        logits, _ = self._cache.forward(list(chunks.values()))
        for row, chunk in chunks.items():
            row.cached += len(chunk.ids)
        self._cache.save_states([row.index for row in chunks if row.cached == row.opening_length])
        if drafts := {row: each.ids[len(each.ids) - each.logits + 1 :] for row, each in chunks.items() if each.logits}:
            self._sample(drafts, logits)

    def _gather_at_front(self) -> None:
        """Swap the rows that are sampling into the first places of the cache, where they can attend in one call."""
        count = len(self._sampling)
        if outside := [row for row in self._sampling if row.index >= count]:
            idle = [row for row in self._rows[:count] if row not in self._sampling]
            moved, places = outside + idle, [row.index for row in idle + outside]
            self._cache.copy_rows([row.index for row in moved], places, max(row.cached for row in moved))
            for row, index in zip(moved, places, strict=True):
                row.index, self._rows[index] = index, row

    def _copy_openings(self) -> None:
        """A row takes its opening from one that has read the same."""
        donors = {row.opening: row for row in self._rows if row.has_read_opening}
        if rows := [row for row in self._sampling if not row.has_read_opening and row.opening in donors]:
            targets = [row.index for row in rows]
            longest = max(row.opening_length for row in rows)
            self._cache.copy_rows([donors[row.opening].index for row in rows], targets, longest)
            self._cache.restore_states(targets)
            for row in rows:
                row.cached = row.opening_length

    def _next_chunks(self) -> dict[_Row, Chunk]:
        """Of the rows with the same opening, one reads it, and the others wait to copy it."""
        chunks, being_read = {}, set[bytes]()
        # A recurrent state could not take back the tokens of a wrong draft.
        to_read, to_draft = _PREFILL_TOKENS, 0 if self._is_recurrent else _DRAFT_TOKENS
        for row, request in self._sampling.items():  # The oldest requests come first.
            if not row.has_read_opening:
                if row.opening in being_read:
                    continue
                being_read.add(row.opening)
            end = len(row.tokens) if row.has_read_opening else row.opening_length
            ids = row.tokens[row.cached : min(end, row.cached + max(1, to_read))]
            to_read -= len(ids) - 1
            if row.cached + len(ids) < len(row.tokens):
                chunks[row] = Chunk(row.index, row.cached, ids)
                continue
            draft = self._drafter.draft(row.tokens, min(to_draft, request.max_tokens - len(row.sampled) - 1))
            to_draft -= len(draft)
            chunks[row] = Chunk(row.index, row.cached, ids + draft, logits=1 + len(draft))
        return dict(sorted(chunks.items(), key=lambda pair: pair[0].index))

    def _sample(self, drafts: dict[_Row, list[int]], logits: Any) -> None:
        """Draw a token at every place, as if there were no drafts. A draw counts if the draft was right up to it."""
        places = [(row, at) for row, draft in drafts.items() for at in range(1 + len(draft))]
        histories = (row.tokens + drafts[row][:at] for row, at in places)
        lucks = [self._sampling[row].luck(len(row.sampled) + at) for row, at in places]
        tokens, logprobs = self._distribution.draw(logits, histories, lucks)
        finished = set[_Row]()
        for (row, at), token, logprob in zip(places, tokens.tolist(), logprobs.tolist(), strict=True):
            if row in finished:
                continue
            self._drafter.learn(row.tokens, token)
            row.cached = len(row.tokens)
            row.tokens.append(token)
            row.sampled.append(token)
            row.logprobs.append(logprob)
            request = self._sampling[row]
            if len(row.sampled) >= request.max_tokens or request.should_stop(row.sampled):
                self._drafter.learn(row.tokens, END)
                self._sampling.pop(row).answer.set_result(Tokens.sampled(row.sampled, row.logprobs))
            if row not in self._sampling or drafts[row][at : at + 1] != [token]:
                finished.add(row)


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
        turns = list(zip(requests, stopper.sampled, strict=True))
        histories = (request.prompt + ids for request, ids in turns)
        tokens, _ = distribution.draw(scores, histories, [request.luck(len(ids)) for request, ids in turns])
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
