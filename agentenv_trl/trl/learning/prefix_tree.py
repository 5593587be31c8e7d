"""Runs a batch of sequences as a tree of their prefixes, so that a token which several share is computed once.

The model sees the tree's nodes as one long sequence. Only attention needs to know which node follows which. There the
sequences are laid out side by side again, and go through plain causal attention, which has the fastest kernels.
"""

import os
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface

from agentenv_trl.sampling.kv_cache import require_plain_attention
from agentenv_trl.utils.trl_helpers import pad

ATTENTION = "agentenv_trl_prefix_tree"


class PrefixTree:
    """A tree of the tokens in `input_ids` that are marked in `included`."""

    def __init__(self, input_ids: torch.Tensor, included: torch.Tensor, pad_to_multiple_of: int | None = None) -> None:
        sequences = [ids[marked].tolist() for ids, marked in zip(input_ids.cpu(), included.cpu(), strict=True)]
        tokens, positions, branches = list[int](), list[int](), list[int]()
        paths: list[list[int]] = [[] for _ in sequences]
        leaves: list[list[int]] = []
        last_sequence, last_path = list[int](), list[int]()
        # In sorted order, a sequence shares the most with the one before it.
        for row in sorted(range(len(sequences)), key=sequences.__getitem__, reverse=True):
            sequence = sequences[row]
            shared = len(os.path.commonprefix([last_sequence, sequence]))  # noqa: RUF071
            new = len(sequence) - shared
            paths[row] = [*last_path[:shared], *range(len(tokens), len(tokens) + new)]
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            branches += [len(leaves)] * new
            leaves += [paths[row]] * bool(new)
            last_sequence, last_path = sequence, paths[row]
        self.input_ids, self.position_ids = input_ids.new_tensor([tokens]), input_ids.new_tensor([positions])
        nodes = input_ids.new_tensor([node for path in paths for node in path])
        self.nodes = torch.zeros_like(input_ids).masked_scatter(included, nodes)
        """The node of each included token."""
        self.windows: dict[Any, int | None] = {}
        """Each attention module that has run on this tree, with its sliding window."""
        self._leaves = pad([torch.tensor(path) for path in leaves], pad_to_multiple_of=pad_to_multiple_of).to(
            input_ids.device
        )
        self._places = input_ids.new_tensor(branches) * self._leaves.size(1) + self.position_ids[0]

    def attend(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
        leaves, places = self._leaves.to(query.device), self._places.to(query.device)

        def side_by_side(states: torch.Tensor) -> torch.Tensor:
            # Heads that share a key get a copy each. Otherwise older GPUs would take the slowest kernel.
            by_node = states[0].transpose(0, 1).to(value.dtype).repeat_interleave(query.size(1) // states.size(1), 1)
            return by_node.index_select(0, leaves.flatten()).unflatten(0, leaves.shape).transpose(1, 2)

        # The padding follows each sequence, where no token looks, and so only a sliding window needs a mask.
        window = self.windows[module] = options.get("sliding_window")
        mask, length = None, leaves.size(1)
        if window is not None and window < length:
            mask = leaves.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)[None, None]
        output = functional.scaled_dot_product_attention(
            side_by_side(query),
            side_by_side(key),
            side_by_side(value),
            attn_mask=mask,
            dropout_p=options.get("dropout", 0.0),
            is_causal=mask is None,
            scale=options.get("scaling"),
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, places)[None]


def _attention(module: Any, query: Any, key: Any, value: Any, *_: Any, tree: PrefixTree, **options: Any) -> Any:
    require_plain_attention(options)
    return tree.attend(module, query, key, value, **options), None


AttentionInterface.register(ATTENTION, _attention)
