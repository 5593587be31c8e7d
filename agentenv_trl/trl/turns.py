"""Where a turn ends, in tokens: stopping at `</tool_call>`, closing that turn, and going on inside `<think>`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from agentenv_trl.rollout.reading import STOP, Reading, read_turn

_TAIL_TOKENS = len(STOP) + 1  # enough to spell the stop string a character at a time

Sampled = tuple[list[list[int]], list[list[Any]] | None, list[list[list[int]]] | None]
"""Token ids, their log-probabilities, and the candidates that each was drawn from, for each prompt."""


@dataclass
class Turn:
    """One model turn. `budget` is the most tokens that it may take: none for a rollout that is over."""

    prompt: list[int]
    budget: int
    thinking: bool = False
    ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)
    closed_by_us: bool = False
    """Whether the last token was added rather than sampled, and so must carry no loss."""

    @property
    def room(self) -> int:
        return self.budget - len(self.ids)

    def cut(self, length: int) -> None:
        del self.ids[length:], self.logprobs[length:], self.candidates[length:]

    def close(self, token: int) -> None:
        self.ids.append(token)
        self.logprobs.append(0.0)
        self.candidates.append([token])
        self.closed_by_us = True


class TurnFormat:
    """How one tokenizer and template end turns."""

    def __init__(self, tokenizer: Any, template: str | None, end_ids: Sequence[int], stop: bool = True) -> None:
        self._tokenizer = tokenizer
        self.end_ids = frozenset(end_ids)
        after_call = _text_after_a_call(tokenizer, template)
        self.has_call_tags = after_call is not None
        closing = tokenizer.encode(after_call or "", add_special_tokens=False)
        # A template that ends a call in any other way than with an end token is left to the model.
        self.stops = stop and bool(closing) and closing[0] in self.end_ids
        self.end_of_turn: int = closing[0] if self.stops else tokenizer.eos_token_id
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode_short = lru_cache(maxsize=8192)(lambda ids: self._decode(list(ids)))
        self._may_finish_stop = lru_cache(maxsize=None)(lambda token: STOP[-1] in self._decode([token]))

    def decode(self, ids: Sequence[int]) -> str:
        """The ends of prompts and of calls recur in every rollout, so short runs are remembered."""
        return str(self._decode_short(tuple(ids)) if len(ids) <= _TAIL_TOKENS else self._decode(ids))

    def begin(self, prompt: list[int], budget: int) -> Turn:
        thinking = budget > 0 and self.decode(prompt[-_TAIL_TOKENS:]).rstrip().endswith("<think>")
        return Turn(prompt, budget, thinking)

    def is_ended(self, turn: Turn) -> bool:
        return bool(turn.ids) and turn.ids[-1] in self.end_ids

    def length_to_last_end(self, ids: Sequence[int]) -> int:
        return next((at + 1 for at in reversed(range(len(ids))) if ids[at] in self.end_ids), len(ids))

    def read(self, turn: Turn) -> Reading:
        return read_turn(self.decode(turn.ids[:-1] if self.is_ended(turn) else turn.ids), turn.thinking)

    def ends_on_stop_string(self, ids: Sequence[int]) -> bool:
        """Whether the last token completes `</tool_call>`. That token may hold more text after it."""
        if not (self.stops and ids and self._may_finish_stop(ids[-1])):
            return False
        return self.decode(ids[-_TAIL_TOKENS:]).count(STOP) > self.decode(ids[-_TAIL_TOKENS:-1]).count(STOP)

    def has_call(self, ids: Sequence[int], thinking: bool) -> bool:
        return read_turn(self.decode(ids), thinking).closed_calls > 0

    def settle(self, turn: Turn) -> bool:
        """Cut and close what was sampled so far, and say whether the turn must go on."""
        turn.cut(turn.budget)
        if not (self.stops and self.has_call(turn.ids, turn.thinking)):
            return turn.room > 0 and self.ends_on_stop_string(turn.ids)  # a call drafted while thinking
        end = bisect_left(range(len(turn.ids)), True, key=lambda n: self.has_call(turn.ids[:n], turn.thinking))
        # Padding also follows a stop, so an end token that doubles as padding may not have been sampled.
        closed_itself = turn.ids[end : end + 1] == [self.end_of_turn] != [self._tokenizer.pad_token_id]
        turn.cut(end + closed_itself)
        if not closed_itself and turn.room > 0:
            turn.close(self.end_of_turn)
        return False


def _text_after_a_call(tokenizer: Any, template: str | None) -> str | None:
    call = {"type": "function", "function": {"name": "probe", "arguments": {}}}
    messages = [{"role": "user", "content": "probe"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    _, stop, after = text.rpartition("probe")[2].rpartition(STOP)
    return str(after.lstrip()) if stop else None


def sample_turns(
    turns: Sequence[Turn],
    turn_format: TurnFormat,
    generate: Callable[[list[int], int], Sampled],
    context_length: int,
    agree: Callable[[int], int] = int,
) -> None:
    """Fill in `turns`, by `generate(indexes, most_tokens)`. `agree` gives the largest of a number over all ranks."""
    unfinished = [index for index, turn in enumerate(turns) if turn.room > 0]
    while most_tokens := agree(max((turns[index].room for index in unfinished), default=0)):
        ids, logprobs, candidates = generate(unfinished, most_tokens)
        for row, index in enumerate(unfinished):
            turns[index].ids += ids[row]
            turns[index].logprobs += logprobs[row] if logprobs else []
            turns[index].candidates += candidates[row] if candidates else []
        unfinished = [index for row, index in enumerate(unfinished) if ids[row] and turn_format.settle(turns[index])]
        unfinished = [i for i in unfinished if len(turns[i].prompt) + len(turns[i].ids) < context_length]


class TurnStopper:
    """A stopping criterion for transformers' `generate`: each row stops at its own call, or its own budget."""

    def __init__(self, turns: Sequence[Turn], turn_format: TurnFormat) -> None:
        self._turns, self._format = turns, turn_format
        self._sampled = [list(turn.ids) for turn in turns]
        self._stopped = [False] * len(turns)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if not self._stopped[row]:
                ids, turn = self._sampled[row], self._turns[row]
                ids.append(token)
                called = self._format.ends_on_stop_string(ids) and self._format.has_call(ids, turn.thinking)
                self._stopped[row] = called or len(ids) >= turn.budget
        return input_ids.new_tensor(self._stopped).bool()
