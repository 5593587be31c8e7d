"""Loads a model with the class that TRL would pick. Importing this loads transformers, peft and TRL.

The class decides the names of the parameters, and vLLM's weight sync goes by those names. `AutoModelForCausalLM` gives
Qwen3.5 and Gemma 3 a text-only class, whose names vLLM does not know.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.utils import find_adapter_config_file, has_file

from agentenv_trl.core.errors import SetupError
from agentenv_trl.utils.trl_helpers import create_model_from_path


def base_model(name: str) -> str | None:
    """The model below an adapter, or `None` if `name` is no adapter."""
    adapter = _adapter_config(name)
    return None if adapter is None else str(adapter["base_model_name_or_path"])


def _adapter_config(name: str) -> dict[str, Any] | None:
    if (path := find_adapter_config_file(name)) is None:
        return None
    with loading_weights(name), open(path, encoding="utf-8") as file:
        return dict(json.load(file))


def load_model(name_or_path: str | os.PathLike[str], *, is_trainable: bool = False, **keywords: Any) -> Any:
    """A model, or a LoRA adapter on its base. `keywords` go to `from_pretrained`; the default is float32 on the CPU."""
    name = os.fspath(name_or_path)
    with loading_weights(name):
        model = without_adapter(name, None, keywords)
        return model if base_model(name) is None else PeftModel.from_pretrained(model, name, is_trainable=is_trainable)


@contextlib.contextmanager
def loading_weights(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except (OSError, ValueError, NotImplementedError, SafetensorError) as error:
        raise SetupError(f"Cannot load the weights of {name!r}: {error}") from error


def without_adapter(name: str, base: str | None, keywords: dict[str, Any]) -> Any:
    """The model `name`, or the one below it if it is an adapter. `base` stands in for the one that it names."""
    adapter, keywords = _adapter_config(name), {"device_map": None, **keywords}
    if adapter and not base:
        base, keywords = adapter["base_model_name_or_path"], {"revision": adapter.get("revision"), **keywords}
    config = AutoConfig.from_pretrained(
        base or name, revision=keywords.get("revision"), trust_remote_code=keywords.get("trust_remote_code", False)
    )
    if not config.architectures or (adapter and is_text_only(name)):
        keywords["architecture"] = AutoModelForCausalLM
    return create_model_from_path(base or name, **keywords)


@contextlib.contextmanager
def evaluation_mode(model: Any) -> Iterator[None]:
    """No dropout and no gradients, as sampling needs."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def load_config_and_tokenizer(model: Any, tokenizer: Any = None, **keywords: Any) -> tuple[Any, Any]:
    """For a loaded model, or the name or folder of a model or an adapter. A `tokenizer` that is given is kept."""
    is_name = isinstance(model, str | os.PathLike)
    name = os.fspath(model) if is_name else model.config.name_or_path
    try:
        base = base_model(name) if is_name else None
        config = AutoConfig.from_pretrained(base or name, **keywords) if is_name else model.config
        return config, _load_tokenizer(name, base, keywords) if tokenizer is None else tokenizer
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot load the model {name!r}: {str(error).partition(chr(10))[0]}\n"
            "Give a model's name on the Hub, or a folder with a model or an adapter, and its tokenizer."
        ) from error


def _load_tokenizer(name: str, base: str | None, keywords: dict[str, Any]) -> Any:
    """An adapter need not bring a tokenizer, and then uses that of its base."""
    has_own = base is None or has_file(name, "tokenizer_config.json")
    return AutoTokenizer.from_pretrained(name if has_own else base, **keywords)


def is_text_only(name: str) -> bool:
    """Whether these weights are of a text-only class. A whole vision model would only warn, and leave them out."""
    if base_model(name) is None:
        architectures = PreTrainedConfig.get_config_dict(name)[0].get("architectures") or ()
        return any(architecture.endswith("ForCausalLM") for architecture in architectures)
    text_modules = ("base_model.model.model.layers.", "base_model.model.lm_head.")
    return all(key.startswith(text_modules) for key in load_peft_weights(name, device="cpu"))
