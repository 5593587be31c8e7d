"""Attention that runs on any device, with soft-capping and sinks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_MASK_ALIGNMENT = 16
_MOST_SCORES = 2**26
"""Without a kernel, we compute the scores for as many queries at a time as this allows."""


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Any = None
    """For each head, the score of a key that has no value."""
    dropout: float = 0.0

    @property
    def is_plain(self) -> bool:
        """PyTorch's own kernels know neither soft-capping nor sinks."""
        return self.softcap is None and self.sinks is None


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Have the layers that share this configuration use another of the functions that transformers knows."""
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On recent GPUs, PyTorch would have cuDNN build a graph for each new shape, and our shapes keep changing."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def causal_mask(places: torch.Tensor, keys: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    """What to add to the scores of queries at these places among the keys. It gains a last dimension, for the keys."""
    # A GPU's kernel would copy a mask in each layer, unless its rows lie at aligned addresses.
    columns = torch.arange(keys + -keys % _MASK_ALIGNMENT, device=places.device)
    hidden = columns > places[..., None]
    if window is not None:
        hidden |= columns <= places[..., None] - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[..., :keys]


def attend(query: Any, key: Any, value: Any, mask: Any, options: AttentionOptions) -> torch.Tensor:
    """The tensors have the shape (batch, heads, tokens, head size), and the sinks broadcast to that of the scores.

    With no mask, attention must be plain, and is causal.
    """
    if options.is_plain:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, options.dropout, is_causal=mask is None, scale=options.scale
        )
    size = max(1, _MOST_SCORES // key.shape[:3].numel())
    sinks = None if options.sinks is None else options.sinks.expand(*query.shape[:3], 1)
    outputs = []
    for part in (slice(start, start + size) for start in range(0, query.size(2), size)):
        its_options = options if sinks is None else options._replace(sinks=sinks[:, :, part])
        outputs.append(_weigh(query[:, :, part], key, value, mask[:, :, part], its_options))
    return torch.cat(outputs, dim=2)


def _weigh(query: Any, key: Any, value: Any, mask: Any, options: AttentionOptions) -> torch.Tensor:
    scores = query @ key.transpose(-1, -2) * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.to(scores.dtype)], dim=-1)
    weights = scores.softmax(-1)[..., : key.size(-2)]
    return functional.dropout(weights, options.dropout).to(value.dtype) @ value
