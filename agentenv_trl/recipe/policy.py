"""Loading the model that a run trains, and its supervised warm start."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM
from transformers.utils import cached_file, has_file
from trl import SFTConfig, SFTTrainer

from agentenv_trl.chat.models import base_model, is_text_only, load_config_and_tokenizer, load_model
from agentenv_trl.chat.templates import ensure_tool_template
from agentenv_trl.chat.vision import Vision
from agentenv_trl.recipe.options import CHECKPOINTING, Options
from agentenv_trl.recipe.progress import quieten
from agentenv_trl.recipe.ranks import placed, saving_whole, sharding_of
from agentenv_trl.recipe.trainable import add_adapter, freeze_towers, weights_dtype
from agentenv_trl.runs.summaries import write_json
from agentenv_trl.trl.warm_start import IMAGES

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


def _collate_with_images(collate: Any, vision: Vision, rows: list[dict[str, Any]]) -> Any:
    batch = collate(rows)
    return batch | vision.inputs(batch["input_ids"], [row[IMAGES] for row in rows])


def supervise(load: Callable[[], tuple[Any, Any]], dataset: Any, options: Options, config: Any, save_to: Path) -> float:
    """Train the model and tokenizer that `load` gives on `dataset`, save to `save_to`, and return the last loss."""
    from agentenv_trl.trl.supervised import WarmStartTrainer  # This imports vLLM, so it comes late.

    with tempfile.TemporaryDirectory() as unused:
        shared = ("seed", "use_cpu", "bf16", "fp16", CHECKPOINTING, "pad_to_multiple_of", "disable_tqdm")
        arguments = SFTConfig(
            output_dir=unused,
            max_steps=options.warm_start_steps,
            per_device_train_batch_size=options.warm_start_batch_size,
            learning_rate=options.warm_start_learning_rate,
            warmup_steps=options.warm_start_steps // 20,
            logging_steps=max(1, options.warm_start_steps // 8),
            max_length=None,
            save_strategy="no",
            **{name: getattr(config, name) for name in shared},
            **sharding_of(config),
        )
        has_images = IMAGES in dataset.column_names
        arguments.remove_unused_columns = not has_images
        kind = WarmStartTrainer if options.fast_learning and not has_images else SFTTrainer
        model, tokenizer = load()  # ZeRO-3 shards it by the settings that were made last.
        trainer = kind(model, placed(arguments), train_dataset=dataset, processing_class=tokenizer)
        if has_images:
            trainer.data_collator = partial(
                _collate_with_images, trainer.data_collator, Vision(tokenizer, model.config)
            )
        quieten(trainer)
        trainer.train()
    # The folder appears whole or not at all, since a later run takes it for a finished warm start.
    draft = save_to.with_name(f"{save_to.name}.tmp")
    save_policy(trainer, draft)
    if trainer.args.should_save:
        draft.replace(save_to)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()  # DeepSpeed's engine would otherwise keep the model.
    return float([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1])
