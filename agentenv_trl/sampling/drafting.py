"""Guesses a turn's next tokens from the turns that were sampled before it.

Most of a tool call is boilerplate. The model checks a whole draft in one forward pass, where it would take one pass for
each token to write it. A draft decides only how much is computed at once, and never which tokens are drawn.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

_CONTEXTS = (6, 3, 1)
"""The numbers of tokens that we look back on. The longest context that has been seen decides."""
_LEAST_CHANCE = 0.5
"""A token is drafted only while the draft is more likely right than wrong, since a wrong one is computed in vain."""
_LONGEST_DRAFT = 32
_MOST_CONTEXTS = 100_000
"""These take about 50 MB. The drafter then starts afresh, which also lets it follow a model that changes."""
END = -1
"""What follows the last token of a turn."""


class _Followers:
    """The tokens that have followed one context."""

    def __init__(self) -> None:
        self.counts, self.total, self.commonest = Counter[int](), 0, 0

    def add(self, token: int) -> None:
        self.counts[token] += 1
        self.total += 1
        if self.counts[token] >= self.counts[self.commonest]:
            self.commonest = token


class Drafter:
    def __init__(self) -> None:
        self._followers = defaultdict[tuple[int, ...], _Followers](_Followers)

    def learn(self, history: Sequence[int], token: int) -> None:
        if len(self._followers) >= _MOST_CONTEXTS:
            self._followers.clear()
        for length in _CONTEXTS:
            followers = self._followers[tuple(history[-length:])]
            followers.add(token)
            # A shorter context is asked only about what is new, so it must not count one phrase again and again.
            if followers.counts[token] > 1:
                break

    def draft(self, history: Sequence[int], most: int) -> list[int]:
        recent, draft, chance = list(history[-_CONTEXTS[0] :]), list[int](), 1.0
        while len(draft) < min(most, _LONGEST_DRAFT):
            contexts = (tuple(recent[-length:]) for length in _CONTEXTS)
            if (context := next((each for each in contexts if each in self._followers), None)) is None:
                break
            followers = self._followers[context]
            # We doubt a context that was seen only a few times, and more so if it is short.
            chance *= followers.counts[followers.commonest] / (followers.total + 2 / len(context))
            if chance <= _LEAST_CHANCE or followers.commonest == END:
                break
            draft.append(followers.commonest)
            recent.append(followers.commonest)
        return draft
