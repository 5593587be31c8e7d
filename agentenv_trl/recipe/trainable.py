"""Which of a model's weights a run trains, and in which precision. The plan counts what these functions make."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from agentenv_trl.chat.models import base_model


def weights_dtype(has_adapter: bool, config: Any) -> Any:
    """Weights that are trained stay in float32, since small updates vanish in 16 bits."""
    half = torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else None
    return (half if has_adapter else None) or torch.float32


def freeze_towers(model: Any) -> Any:
    """Text never reaches a vision tower, and DDP stops at a trainable weight that gets no gradient."""
    for name, weight in model.named_parameters() if _has_towers(model) else ():
        weight.requires_grad &= "language_model" in name or "lm_head" in name
    return model


def add_adapter(model: Any, rank: int, like: str | None = None) -> Any:
    """A new adapter on the language model's linear layers, or on those that the checkpoint `like` has one on."""
    if like and base_model(like) is not None:
        lora = LoraConfig.from_pretrained(like)
        lora.inference_mode, lora.base_model_name_or_path = False, None
    else:
        towers = "(?!.*language_model).*" if _has_towers(model) else None
        lora = LoraConfig(
            r=rank, lora_alpha=rank, target_modules=_targets(model), exclude_modules=towers, task_type="CAUSAL_LM"
        )
    return get_peft_model(model, lora)


def _has_towers(model: Any) -> bool:
    return any(name.endswith("language_model") for name, _ in model.named_modules())


def _targets(model: Any) -> str | list[str]:
    """Routed experts get no adapter, although peft's `all-linear` would give each of them one.

    For Qwen3-30B-A3B that would be 2 billion weights, or 30 GiB with their gradients and Adam's moments. peft would
    also work out the update of every expert in each pass, although a token goes through only a few of them.
    """
    modules = dict(model.named_modules())
    if not any(name.endswith(".experts") for name in modules):
        return "all-linear"
    linear = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear) and ".experts." not in name]
    # Each name keeps its parent's, since peft takes a bare `down_proj` to mean the experts' too.
    return sorted(
        {".".join(name.split(".")[-2:]) for name in linear if modules[name] is not model.get_output_embeddings()}
    )
