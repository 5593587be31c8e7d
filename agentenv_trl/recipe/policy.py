"""Loads and saves the model that a run trains."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM
from transformers.utils import cached_file, has_file

from agentenv_trl.chat.models import base_model, is_text_only, load_config_and_tokenizer, load_model
from agentenv_trl.chat.templates import ensure_tool_template
from agentenv_trl.recipe.options import Options
from agentenv_trl.recipe.ranks import saving_whole
from agentenv_trl.recipe.trainable import add_adapter, freeze_towers, weights_dtype
from agentenv_trl.runs.summaries import write_json

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def describe_policy(name: str, config: Any) -> tuple[Any, Any]:
    """A model's configuration and its tokenizer, which are small downloads."""
    revision = (config.model_init_kwargs or {}).get("revision")
    model, tokenizer = load_config_and_tokenizer(name, revision=revision, trust_remote_code=config.trust_remote_code)
    ensure_tool_template(tokenizer)
    tokenizer.padding_side = "left"
    return model, tokenizer


def load_policy(path: str, options: Options, config: Any, checkpoint: str | None = None) -> Any:
    """An adapter is trained on, and a whole model gets a new one if `use_peft` is set."""
    name = os.path.abspath(path) if os.path.isdir(path) else path  # An adapter must find its base from anywhere.
    is_adapter = base_model(name) is not None
    keywords = {"dtype": weights_dtype(options.use_peft or is_adapter, config)}
    keywords |= {"trust_remote_code": config.trust_remote_code, **(config.model_init_kwargs or {})}
    if checkpoint and is_text_only(checkpoint):  # Its weights would find no place in another class.
        keywords["architecture"] = AutoModelForCausalLM
    model = load_model(name, is_trainable=True, **keywords)
    if is_adapter or not options.use_peft:
        return freeze_towers(model)
    model = add_adapter(model, options.lora_r, like=checkpoint)
    model.active_peft_config.revision = keywords.get("revision")  # Whatever loads the adapter gets the same base.
    return model


def follow_moved_model(folder: Path, model: str) -> None:
    """A run's adapters name their base by its absolute path, which goes stale when the project moves."""
    for path in folder.glob("*/adapter_config.json") if os.path.isdir(model) and not base_model(model) else ():
        with contextlib.suppress(ValueError):  # A torn checkpoint is passed over.
            config = json.loads(path.read_bytes())
            if os.path.isabs(base := config["base_model_name_or_path"]) and not os.path.isdir(base):
                write_json(path, config | {"base_model_name_or_path": os.path.abspath(model)})


def save_policy(trainer: Any, folder: Path) -> None:
    with saving_whole(trainer):
        trainer.save_model(str(folder))
    origin = trainer.model.config.name_or_path
    if trainer.args.should_save and origin and hasattr(trainer.model.config, "vision_config"):
        copy_processor(origin, folder)


def copy_processor(origin: str, folder: Path) -> bool:
    """vLLM loads a vision model only together with its processor's files, which a tokenizer does not save.

    Returns whether the folder now has any.
    """
    for name in _PROCESSOR_FILES:
        if not (folder / name).exists() and has_file(origin, name):
            shutil.copyfile(cached_file(origin, name), folder / name)
    return any((folder / name).exists() for name in _PROCESSOR_FILES)
