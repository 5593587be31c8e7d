"""Before we run a model in a way of our own, we try that way on a few tokens, beside the model's usual pass."""

from typing import Any

import torch


def ordinary_tokens(model: Any, count: int) -> torch.Tensor:
    """A vocabulary often begins and ends with tokens that were never trained, on which rounding errors explode."""
    first = model.config.get_text_config().vocab_size // 16
    return torch.arange(first, first + count)


def is_within_rounding(found: torch.Tensor, expected: torch.Tensor, is_float32: bool = False) -> bool:
    """For SmolLM2 in bf16, rounding gives 0.03 of the figures' spread, and a history in the wrong order 0.3 or more."""
    is_exact = is_float32 and not (expected.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool((found - expected).norm() <= (1e-3 if is_exact else 0.1) * (expected - expected.mean()).norm())
