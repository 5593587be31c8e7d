"""Merges an adapter into its base, and tells whether the result is still the model that the run played."""

from typing import Any

from peft import PeftModel
from peft.tuners import lora

from agentenv_trl.chat.models import base_model, loading_weights, without_adapter
from agentenv_trl.recipe.export.weights import Weights

_LEAST_KEPT = 0.9


def load_merged(weights: Weights, base: str | None, dtype: str | None, trusted: bool) -> tuple[Any, list[str]]:
    """The model, and a sentence on each way in which it may differ from the one that the run played.

    It has the dtype in which the run played. An adapter that was played unmerged leaves in float32 if that dtype would
    lose over a tenth of it. vLLM is sent merged weights, so what it played was already rounded.
    """
    name, played = str(weights.folder), weights.played_with
    is_converted = dtype not in (None, played.dtype, None if played.vllm else "float32")
    doubts = [f"They were converted to {dtype} after the run."] * is_converted
    with loading_weights(name):
        model = without_adapter(name, base, {"dtype": dtype or played.dtype, "trust_remote_code": trusted})
        if base_model(name) is None:
            return model, doubts
        if getattr(model, "is_quantized", False):  # Rounding the sum to 4 or 8 bits would lose most of the adapter.
            model = model.dequantize()
        elif played.quantised:
            doubts.append("The run played the adapter on a quantised copy of its base.")
        adapted, narrow = PeftModel.from_pretrained(model, name, torch_device="cpu"), dtype_of(model)
        if not played.vllm and narrow != "float32" and (kept := _kept(adapted)) < _LEAST_KEPT:
            loss = f"A merge in {narrow} keeps only {kept:.0%} of the adapter's change."
            if dtype:
                doubts.append(loss)
            else:  # This comes first, since a process that runs out of memory is killed without a word.
                size = f"So the export is in float32, which needs {4 * model.num_parameters() / 1e9:.1f} GB of memory."
                print(f"{loss} {size} To round it all the same, pass --dtype {narrow}.", flush=True)
                model.float()
        return adapted.merge_and_unload(safe_merge=True), doubts


def _kept(model: Any) -> float:
    """The share of the adapter's change that a merge keeps: the rounded change, projected on the exact."""
    along, whole = 0.0, 0.0
    for layer in model.modules():
        if isinstance(layer, lora.Linear):
            change = layer.get_delta_weight(model.active_adapter).detach().float()
            weight = layer.get_base_layer().weight.detach()
            along += (((weight + change).to(weight.dtype).float() - weight) * change).sum().item()
            whole += change.square().sum().item()
    return along / whole if whole else 1.0


def dtype_of(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")
