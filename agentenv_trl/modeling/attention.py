"""Attention that runs on any device, with soft-capping and sinks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_MASK_ALIGNMENT = 16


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


def without_cudnn() -> AbstractContextManager[Any]:
    """On recent GPUs, PyTorch would have cuDNN build a graph for each new shape, and our shapes keep changing."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]
    kernels: AbstractContextManager[Any] = sdpa_kernel(backends)
    return kernels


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
    scores = query @ key.transpose(-1, -2) * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : key.size(-2)]
    return functional.dropout(weights, options.dropout).to(value.dtype) @ value
