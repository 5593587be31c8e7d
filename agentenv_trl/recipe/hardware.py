"""The GPU: whether torch can use it, and in which precision."""

import glob
import os
import subprocess

import torch
import transformers
from accelerate.utils import parse_flag_from_env

from agentenv_trl.chat.models import base_model
from agentenv_trl.core.errors import SetupError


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
