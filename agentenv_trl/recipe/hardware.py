"""The GPU: whether torch can use it, and what a model takes of it."""

import glob
import os
import subprocess
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils import parse_flag_from_env

from agentenv_trl.chat.models import base_model
from agentenv_trl.core.errors import SetupError

GIB = 2**30


def has_gpu() -> bool:
    """A card that torch cannot use is an error, and never a reason to train the toy policy."""
    available, hidden = torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if parse_flag_from_env("ACCELERATE_USE_CPU") or (not available and (hidden or not _cards())):
        return False
    try:
        if torch.version.cuda or not available:  # A torch that sees a card may still have no kernels for it.
            torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add(1).item()
    except (RuntimeError, AssertionError) as error:
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "a build without CUDA"
        raise SetupError(
            f"This machine has a GPU ({_cards()}), but torch {torch.__version__}, {build}, cannot use it: "
            f"{str(error).partition(chr(10))[0]}\nUpdate the NVIDIA driver, or install a torch for this card and for "
            "the CUDA version that `nvidia-smi` shows (https://pytorch.org/get-started). "
            "To train without the GPU, pass --use_cpu."
        ) from None
    return True


def _cards() -> str:
    """The NVIDIA cards as the system names them, or an empty text."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):  # nvidia-smi fails too when the driver is broken.
        return ", ".join(sorted(glob.glob("/dev/nvidia[0-9]*")))
    return "; ".join(dict.fromkeys(line.replace(", ", ", driver ") for line in listed.splitlines()))


def overflows_fp16(model: str) -> bool:
    """The activations of some families pass the range of fp16, and vLLM refuses to run them in it."""
    try:
        kind = transformers.AutoConfig.from_pretrained(base_model(model) or model, trust_remote_code=False).model_type
    except (OSError, ValueError):  # The run will say why it cannot load this model.
        kind = model.lower()
    return "gemma" in kind or "glm4" in kind


class Footprint(NamedTuple):
    """Estimates in bytes: the trainer and vLLM at rest, and one token in vLLM's cache and in the backward pass."""

    trainer: float
    vllm: float
    cached_token: float
    learned_token: float


def footprint(model_config: Any, lora_rank: int, checkpointing: bool, config: Any) -> Footprint:
    with torch.device("meta"):  # The model is built without weights, only to count them.
        model = transformers.AutoModel.from_config(model_config, trust_remote_code=config.trust_remote_code)
    text, width = model_config.get_text_config(), 2 if config.bf16 or config.fp16 else 4
    hidden, layers = text.hidden_size, text.num_hidden_layers
    parameters = model.num_parameters() + (0 if model_config.tie_word_embeddings else text.vocab_size * hidden)
    # A trained weight takes 16 bytes, with its gradient and Adam's moments. A reference model takes 4 more.
    adapter = lora_rank * sum(sum(each.weight.shape) for each in model.modules() if isinstance(each, torch.nn.Linear))
    frozen = 0.6 if "quantization_config" in (config.model_init_kwargs or {}) else width
    weights = frozen * parameters + 16 * adapter if lora_rank else (20 if config.beta else 16) * parameters
    sharded = config.distributed_state.distributed_type in ("FSDP", "DEEPSPEED") or config.fsdp or config.deepspeed
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * layers
    each_layer = zip(getattr(text, "per_layer_config", None) or [text] * layers, kinds, strict=False)
    caching = [layer for layer, kind in each_layer if kind not in ("linear_attention", "conv", "mamba")]
    kept_vectors = layers + 80 if checkpointing else 40 * layers  # A layer keeps about 40 for the backward pass.
    return Footprint(
        trainer=weights / (config.world_size if sharded else 1) + 1.5 * GIB,  # With CUDA's context, and the logits.
        vllm=width * parameters / config.vllm_tensor_parallel_size + 1.25 * GIB,  # With activations and CUDA graphs.
        cached_token=2 * width * max(1, sum(map(_key_size, caching))),
        learned_token=width * hidden * kept_vectors,
    )


def _key_size(layer: Any) -> int:
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return int(heads * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads))
