"""Causal attention for sequences of varying lengths that lie end to end, with no padding.

A sequence may have fewer queries than keys. Its queries then stand for its last tokens.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface
from transformers.utils import is_torch_greater_or_equal
from transformers.utils.generic import is_flash_attention_requested

from agentenv_trl.modeling.attention import (
    AttentionOptions,
    attend,
    attention_implementation,
    causal_mask,
    without_cudnn,
)
from agentenv_trl.modeling.mixing import UnsupportedModelError

_BLOCK_QUERIES = 256
"""A mask makes a kernel compute all pairs, so masked queries go in blocks, each with only the keys that it can see."""
_BLOCK_QUERIES_ON_A_GPU = 1024


class VarlenAttention:
    """Serves all layers of one forward pass that have the same window and device."""

    def __init__(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int], implementation: str, device: torch.device
    ) -> None:
        """`implementation` is the attention that the model was loaded with."""
        self._query_lengths, self._key_lengths, self._implementation = query_lengths, key_lengths, implementation
        self._query_bounds, self._key_bounds = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (query_lengths, key_lengths)
        )
        self._block = _BLOCK_QUERIES if device.type == "cpu" else _BLOCK_QUERIES_ON_A_GPU
        self._largest_mask: torch.Tensor | None = None

    def __call__(self, module: Any, query: Any, key: Any, value: Any, options: AttentionOptions) -> torch.Tensor:
        """The tensors and the result have the shape (tokens, heads, head size)."""
        if is_flash_attention_requested(requested_attention_implementation=self._implementation):
            return self._by_the_models_flash_attention(module, query, key, value, options)
        if _fits_torchs_flash_attention(query, key, value, options):
            return self._by_torchs_flash_attention(query, key, value, options)
        if not options.is_plain and self._implementation != "eager":
            raise UnsupportedModelError(f"its {self._implementation} needs less memory than our attention would")
        sequences = (query.split(self._query_lengths), key.split(self._key_lengths), value.split(self._key_lengths))
        with without_cudnn():
            return torch.cat([self._in_blocks(*sequence, options) for sequence in zip(*sequences, strict=True)])

    def _by_the_models_flash_attention(
        self, module: Any, query: Any, key: Any, value: Any, options: AttentionOptions
    ) -> torch.Tensor:
        with attention_implementation(module.config, self._implementation):
            output, _ = AttentionInterface()[self._implementation](
                module,
                *(states.transpose(0, 1)[None] for states in (query, key, value)),
                attention_mask=None,
                dropout=options.dropout,
                scaling=options.scale,
                sliding_window=options.window,
                softcap=options.softcap,
                s_aux=options.sinks,
                cu_seq_lens_q=self._query_bounds,
                cu_seq_lens_k=self._key_bounds,
                max_length_q=max(self._query_lengths),
                max_length_k=max(self._key_lengths),
            )
        return output[0]

    def _by_torchs_flash_attention(self, query: Any, key: Any, value: Any, options: AttentionOptions) -> torch.Tensor:
        from torch.nn.attention import varlen

        return varlen.varlen_attn(
            *(query.contiguous(), key, value, self._query_bounds, self._key_bounds),
            *(max(self._query_lengths), max(self._key_lengths)),
            scale=options.scale,
            window_size=(-1 if options.window is None else options.window - 1, 0),
            enable_gqa=True,
        )

    def _in_blocks(self, query: Any, key: Any, value: Any, options: AttentionOptions) -> torch.Tensor:
        # The key heads serve as the batch, and each is shared by its query heads without a copy.
        key_heads, groups, window = key.size(1), query.size(1) // key.size(1), options.window or len(key)
        query = query.unflatten(1, (key_heads, groups)).permute(1, 2, 0, 3)
        key, value = (states.transpose(0, 1)[:, None].expand(-1, groups, -1, -1) for states in (key, value))
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.view(key_heads, groups, 1, 1))
        queries, keys = query.size(2), key.size(2)
        if options.is_plain and keys <= window and (queries == keys or _has_kernel_for_later_queries(query)):
            diagonal = None if queries == keys else causal_lower_right(queries, keys)
            return attend(query, key, value, diagonal, options).permute(2, 0, 1, 3).flatten(1, 2)
        outputs, end = [], keys - queries
        for block in query.split(self._block, dim=2):
            seen, end = slice(max(0, end - window + 1), end + block.size(2)), end + block.size(2)
            mask = self._mask(block, seen.stop - seen.start, options.window)
            if options.is_plain and query.is_cuda:  # A GPU's kernel needs the mask to start at an aligned address.
                mask = mask.clone()
            outputs.append(attend(block, key[:, :, seen], value[:, :, seen], mask, options).permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)

    def _mask(self, block: Any, keys: int, window: int | None) -> torch.Tensor:
        """Every block's diagonal ends in the bottom right corner, so each mask is a corner of the largest."""
        if self._largest_mask is None:
            height = min(self._block, max(self._query_lengths))
            width = min(max(self._key_lengths), height + (window or math.inf))
            places = torch.arange(width - height, width, device=block.device)
            self._largest_mask = causal_mask(places[None, None], int(width), window, block.dtype)
        return self._largest_mask[:, :, -block.size(2) :, -keys:]


def _has_kernel_for_later_queries(query: Any) -> bool:
    """Elsewhere, `causal_lower_right` would make a whole mask in each call."""
    return bool(query.is_cuda)


def _fits_torchs_flash_attention(query: Any, key: Any, value: Any, options: AttentionOptions) -> bool:
    """It needs 16 bits, a GPU from Ampere on, and heads of a size that this GPU can take."""
    if not (query.is_cuda and options.is_plain and not options.dropout and is_torch_greater_or_equal("2.13")):
        return False
    one_token = (states[None, :1].transpose(1, 2) for states in (query, key, value))
    parameters = torch.backends.cuda.SDPAParams(*one_token, None, 0.0, False, True)
    return query.size(-1) % 8 == 0 and bool(torch.backends.cuda.can_use_flash_attention(parameters))
