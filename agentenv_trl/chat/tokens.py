"""A conversation as token ids, with what the sampler said about each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Tools = list[Any]
"""The schemas that a chat template shows the model. A trainer's own tools may be plain functions."""


@dataclass
class Tokens:
    """Token ids, with the sampler's log-probability and candidate set for each, where the sampler gives those."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)

    @classmethod
    def sampled(cls, ids: Sequence[int], logprobs: Any = None, candidates: Any = None) -> "Tokens":
        given = cls.given(ids)
        return cls(given.ids, list(logprobs or given.logprobs), list(candidates or given.candidates), [1] * len(ids))

    @classmethod
    def given(cls, ids: Sequence[int]) -> "Tokens":
        """Tokens from the chat template. They carry no loss, and each is its own only candidate, as in TRL."""
        return cls(list(ids), [0.0] * len(ids), [[token] for token in ids], [0] * len(ids))

    def extend(self, other: "Tokens") -> None:
        for name, column in vars(self).items():
            column.extend(getattr(other, name))

    def cut(self, length: int) -> None:
        for column in vars(self).values():
            del column[length:]


@dataclass
class Segment:
    """A context, and the tokens that were appended to it. A history that is rewritten starts a new segment."""

    context: list[int]
    completion: Tokens = field(default_factory=Tokens)
    turn_lengths: list[int] = field(default_factory=list)
    """How many tokens were sampled in each of its turns."""
    images: list[Any] = field(default_factory=list)
    """Those whose tokens it holds."""

    @property
    def ids(self) -> list[int]:
        return self.context + self.completion.ids

    @property
    def length(self) -> int:
        return len(self.context) + len(self.completion.ids)
