"""Where a model's turn ends, in tokens: at its end token, or at a `</tool_call>` that stands outside `<think>`."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import Any, Self

from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.chat.turns import STOP, TurnText, after_reasoning, read_turn

_TAIL_TOKENS = len(STOP) + 1  # This is enough to spell the stop string a character at a time.


class TurnFormat:
    """`thinking` means, in every method here, that the prompt has already opened `<think>`."""

    def __init__(self, tokenizer: Any, call_turn: str, end_ids: Collection[int], stop_at_tool_call: bool) -> None:
        """`call_turn` is a turn with one call, as the chat template writes it."""
        self._tokenizer = tokenizer
        self.end_ids = frozenset(end_ids)
        self._decode: Callable[[Sequence[int]], str] = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode_short = lru_cache(maxsize=8192)(lambda ids: self._decode(list(ids)))
        self._may_finish_stop = lru_cache(maxsize=None)(lambda token: STOP[-1] in self._decode([token]))
        _, tag, after_call = call_turn.rpartition(STOP)
        self.has_call_tags = bool(tag)
        self._closing: list[int] = tokenizer.encode(after_call, add_special_tokens=False) if tag else []
        # We can close a turn ourselves only if nothing but white space stands between a call and the end token.
        self._can_close = closes = (
            bool(self._closing) and self._closing[-1] in self.end_ids and not self.decode(self._closing[:-1]).strip()
        )
        self.stop_strings: Sequence[str] = ()
        """An agent's own. They count only outside reasoning."""
        self.stops = stop_at_tool_call and closes
        self.end_of_turn: int = self._closing[-1] if closes else tokenizer.eos_token_id

    def decoding_with(self, decode: Callable[[Sequence[int]], str]) -> Self:
        """The same format, with a faster way to decode long runs."""
        other = copy.copy(self)
        other._decode = decode
        return other

    def for_request(self, one_call: bool, stop_strings: Sequence[str]) -> Self:
        """The same format, with turns that end where an agent's request says."""
        other = copy.copy(self)
        other.stops, other.stop_strings = one_call and self._can_close, stop_strings
        return other

    def decode(self, ids: Sequence[int]) -> str:
        """The ends of prompts and of calls recur in every rollout, so short runs are remembered."""
        return str(self._decode_short(tuple(ids)) if len(ids) <= _TAIL_TOKENS else self._decode(ids))

    def opens_thinking(self, prompt: Sequence[int]) -> bool:
        return self.decode(prompt[-_TAIL_TOKENS:]).rstrip().endswith("<think>")

    def last_end(self, ids: Sequence[int]) -> int | None:
        """The place of the last end token."""
        return next((at for at in reversed(range(len(ids))) if ids[at] in self.end_ids), None)

    def is_ended(self, ids: Sequence[int]) -> bool:
        return bool(ids) and ids[-1] in self.end_ids

    def read(self, ids: Sequence[int], thinking: bool) -> TurnText:
        return read_turn(self.decode(ids[:-1] if self.is_ended(ids) else ids), thinking)

    def should_stop(self, ids: Sequence[int], thinking: bool) -> bool:
        """Whether the turn is complete with its newest token."""
        if self.stop_strings and self._ends_near_own_stop(ids) and self.stop_string_in(ids, thinking):
            return True
        return self.is_ended(ids) or (self.stops and self._ends_on_stop_string(ids) and self._has_call(ids, thinking))

    def after_reasoning(self, ids: Sequence[int], thinking: bool) -> str:
        return after_reasoning(self.decode(ids[:-1] if self.is_ended(ids) else ids), thinking)

    def stop_string_in(self, ids: Sequence[int], thinking: bool) -> str:
        """The first of `stop_strings` in the turn, or nothing."""
        text = self.after_reasoning(ids, thinking) if self.stop_strings else ""
        return min((each for each in self.stop_strings if each in text), key=text.index, default="")

    def settle(self, turn: Tokens, budget: int, thinking: bool) -> bool:
        """Cut the turn where it should have stopped, and close it.

        Returns whether it must go on. vLLM also stops at a call that is only drafted, or that is one of several.
        """
        turn.cut(budget)
        if is_stopped := bool(self.stop_string_in(turn.ids, thinking)):
            lengths = range(len(turn.ids))
            turn.cut(bisect_left(lengths, True, key=lambda n: bool(self.stop_string_in(turn.ids[:n], thinking))))
        if not (self.stops and self._has_call(turn.ids, thinking)):
            if is_stopped and not self.is_ended(turn.ids):
                turn.extend(Tokens.given([self.end_of_turn] * (len(turn.ids) < budget)))
            is_open = len(turn.ids) < budget and not self.is_ended(turn.ids)
            return is_open and (self._ends_on_stop_string(turn.ids) or self._ends_near_own_stop(turn.ids))
        end = bisect_left(range(len(turn.ids)), True, key=lambda n: self._has_call(turn.ids[:n], thinking))
        # Padding also follows a stop, so an end token that doubles as padding may not have been sampled.
        closed_itself = turn.ids[end:] == self._closing != [self._tokenizer.pad_token_id]
        if not closed_itself:
            turn.cut(end)
            # The token that completes the tag may also hold the white space that the template puts after it.
            has_space = not self.decode(turn.ids[-1:]).endswith(STOP[-1])
            turn.extend(Tokens.given(self._closing[-1:] if has_space else self._closing))
            turn.cut(budget)
        return False

    def _ends_on_stop_string(self, ids: Sequence[int]) -> bool:
        """Whether the last token completes `</tool_call>`. That token may hold more text after it."""
        if not (self._can_close and ids and self._may_finish_stop(ids[-1])):
            return False
        return self.decode(ids[-_TAIL_TOKENS:]).count(STOP) > self.decode(ids[-_TAIL_TOKENS:-1]).count(STOP)

    def _ends_near_own_stop(self, ids: Sequence[int]) -> bool:
        return any(each in self.decode(ids[-len(each.encode(errors="replace")) - 1 :]) for each in self.stop_strings)

    def _has_call(self, ids: Sequence[int], thinking: bool) -> bool:
        return read_turn(self.decode(ids), thinking).closed_calls > 0
