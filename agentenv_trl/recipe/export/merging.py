"""Merges an adapter into its base, and tells whether the result is still the model that the run played."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from transformers import PreTrainedConfig

from agentenv_trl.chat.models import base_model, loading_weights, without_adapter
from agentenv_trl.recipe.export.weights import Weights

_MOST_LOST = 0.1
"""The share of an adapter's change by which two roundings of it may differ, and still count as one model."""


@dataclass(frozen=True)
class Merged:
    model: Any
    why_float32: str | None = None
    difference: str | None = None
    """A sentence on how it differs from the model that the run played, if it does."""


def load_merged(weights: Weights, base: str | None, dtype: str | None, trust_remote_code: bool) -> Merged:
    """The weights keep their dtype, unless the run played an adapter unmerged that this dtype would round away."""
    name = str(weights.folder)
    with loading_weights(name):
        model = without_adapter(name, base, {"dtype": dtype or "auto", "trust_remote_code": trust_remote_code})
        if base_model(name) is not None:
            return _with_adapter(model, weights, may_widen=dtype is None)
        is_rounded = dtype not in (None, "float32", PreTrainedConfig.get_config_dict(name)[0].get("dtype"))
        return Merged(model, difference=f"They were rounded to {dtype} after the run." if is_rounded else None)


def _with_adapter(base: Any, weights: Weights, may_widen: bool) -> Merged:
    played, why_float32, difference = weights.played_with, None, None
    if getattr(base, "is_quantized", False):  # Rounding the sum to 4 or 8 bits would lose most of the adapter.
        base = base.dequantize()
    elif played.quantised:
        difference = "The run played the adapter on a quantised copy of its base."
    dtype = dtype_of(base)
    model = PeftModel.from_pretrained(base, str(weights.folder), torch_device="cpu")
    # vLLM is sent rounded sums. Any other sampler plays the adapter unmerged, which rounds nothing away.
    played_in = played.dtype if played.vllm else "float32"
    kept, kept_in_play = (1.0, 1.0) if dtype == played_in else (_kept(model, dtype), _kept(model, played_in))
    if abs(kept - kept_in_play) > _MOST_LOST:
        reason = f"A merge in {dtype} keeps {kept:.0%} of the adapter's change, and the run played {kept_in_play:.0%}."
        if may_widen and not played.vllm:
            base.float()
            why_float32 = f"{reason} So the export is in float32. To round it all the same, pass --dtype {dtype}."
        else:
            difference = difference or f"{reason} `export --dtype {played_in}` gives what it played."
    return Merged(model.merge_and_unload(safe_merge=True), why_float32, difference)


def _kept(model: Any, dtype: str) -> float:
    """The share of the adapter's change that a merge in `dtype` keeps: the rounded change, projected on the exact."""
    along, whole, rounded = 0.0, 0.0, getattr(torch, dtype)
    for layer in model.modules():
        if isinstance(layer, lora.Linear):
            change = layer.get_delta_weight(model.active_adapter).detach().float()
            weight = layer.get_base_layer().weight.detach().to(rounded).float()
            along += (((weight + change).to(rounded).float() - weight) * change).sum().item()
            whole += change.square().sum().item()
    return along / whole if whole else 1.0


def dtype_of(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")
