"""Runs a batch of sequences as a tree of their prefixes, so that a token which several share is computed once.

The model sees the tree's nodes as one long sequence, branch after branch. A branch is the part of one sequence that no
earlier branch has. In attention, a branch's queries see the keys of its whole path from the root. A recurrent layer
runs in stages, and a branch takes over the state of the one that it leaves.
"""

import itertools
import os
from functools import cached_property
from typing import Any, NamedTuple

import torch

from agentenv_trl.modeling.attention import AttentionOptions
from agentenv_trl.modeling.mixing import Recur, TokenMixing
from agentenv_trl.modeling.recurrence import RecurrentState
from agentenv_trl.modeling.varlen import VarlenAttention


class _Branch(NamedTuple):
    path: list[int]
    """The nodes from the root to its end."""
    shared: int
    """How many of those belong to earlier branches."""

    def own_between(self, start: int, end: int) -> range:
        """The positions of its own nodes."""
        return range(max(start, self.shared), min(end, len(self.path)))


class _Stage(NamedTuple):
    """One call of a recurrent layer, with a row for each branch that has nodes between two positions."""

    nodes: torch.Tensor
    parents: torch.Tensor
    """For each row, the row of the stage before whose state it goes on from."""


class PrefixTree(TokenMixing):
    """A tree of the tokens in `input_ids` that are marked in `included`.

    `implementation` is the attention that the model was loaded with. A stage of a recurrent layer may run
    `spare_tokens` needlessly, as repeats or as padding, before it is worth starting another.
    """

    def __init__(self, input_ids: Any, included: Any, implementation: str, spare_tokens: float) -> None:
        super().__init__()
        sequences = [ids[marked].tolist() for ids, marked in zip(input_ids.cpu(), included.cpu(), strict=True)]
        tokens, positions = list[int](), list[int]()
        paths: list[list[int]] = [[] for _ in sequences]
        self._branches: list[_Branch] = []
        last_sequence, last_path = list[int](), list[int]()
        # In sorted order, a sequence shares the most with the one before it.
        for row in sorted(range(len(sequences)), key=sequences.__getitem__, reverse=True):
            sequence = sequences[row]
            shared = len(os.path.commonprefix([last_sequence, sequence]))  # noqa: RUF071
            paths[row] = [*last_path[:shared], *range(len(tokens), len(tokens) + len(sequence) - shared)]
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            if len(sequence) > shared:
                self._branches.append(_Branch(paths[row], shared))
            last_sequence, last_path = sequence, paths[row]
        self.input_ids, self.position_ids = input_ids.new_tensor([tokens]), input_ids.new_tensor([positions])
        self.occurrences = input_ids.new_tensor([node for path in paths for node in path])
        """The node of each included token, row after row."""
        self.nodes = torch.zeros_like(input_ids).masked_scatter(included, self.occurrences)
        """The same, in the places of the tokens."""
        self._implementation, self._spare_tokens = implementation, spare_tokens
        self._attention: dict[tuple[int | None, torch.device], tuple[torch.Tensor, VarlenAttention]] = {}

    def attend(self, module: Any, query: Any, key: Any, value: Any, options: AttentionOptions) -> torch.Tensor:
        if (kind := (options.window, query.device)) not in self._attention:
            self._attention[kind] = self._lay_out_attention(*kind)
        seen, attention = self._attention[kind]
        return attention(module, query, key.index_select(0, seen), value.index_select(0, seen), options)

    def _lay_out_attention(self, window: int | None, device: torch.device) -> tuple[torch.Tensor, VarlenAttention]:
        """The nodes that each branch sees, end to end, and the attention over them."""
        seen = [path[max(0, shared - window + 1) if window else 0 :] for path, shared in self._branches]
        own = [len(path) - shared for path, shared in self._branches]
        nodes = torch.tensor([node for each in seen for node in each], device=device)
        return nodes, VarlenAttention(own, list(map(len, seen)), self._implementation, device)

    def recur(self, module: Any, run: Recur, hidden_states: Any) -> torch.Tensor:
        (stages, places), device = self._stages, hidden_states.device
        state, outputs = RecurrentState(), []
        for nodes, parents in stages:
            state = state.of_rows(parents.to(device))
            inputs = hidden_states.index_select(0, nodes.flatten().to(device)).unflatten(0, nodes.shape)
            outputs.append(run(inputs, state).flatten(0, 1))
        return torch.cat(outputs).index_select(0, places.to(device))

    @cached_property
    def _stages(self) -> tuple[list[_Stage], torch.Tensor]:
        """The stages, and where each node's result lies once their results are laid end to end."""
        stages, places, results = [], [0] * self.input_ids.size(1), 0
        row_ending_in: dict[int, int] = {}
        for start, end in itertools.pairwise(self._stage_bounds()):
            branches = [branch for branch in self._branches if branch.own_between(start, end)]
            for branch in branches:
                for position in branch.own_between(start, end):
                    places[branch.path[position]] = results + position - start
                results += end - start
            # Padding follows a branch's end, and spoils only a state that nothing goes on from.
            rows = [path[start:end] + [0] * (end - len(path)) for path, _ in branches]
            parents = [row_ending_in[path[start - 1]] if start else 0 for path, _ in branches]
            stages.append(_Stage(self.input_ids.new_tensor(rows), self.input_ids.new_tensor(parents)))
            row_ending_in = {path[end - 1]: row for row, (path, _) in enumerate(branches) if len(path) >= end}
        return stages, self.input_ids.new_tensor(places)

    def _stage_bounds(self) -> list[int]:
        """A stage ends where a branch starts or ends, as late as the spare tokens allow."""
        events = sorted({position for path, shared in self._branches for position in (shared, len(path))})
        bounds = [0]
        while (start := bounds[-1]) < events[-1]:
            # A single token would go to the kernels for decoding, which have no backward pass.
            end, *later = [position for position in events if position > start + 1] or [start + 2]
            for position in later:
                owned = (len(branch.own_between(start, position)) for branch in self._branches)
                if sum(position - start - count for count in owned if count) > self._spare_tokens:
                    break
                end = position
            bounds.append(end)
        return bounds
