"""A run makes several trainers in turn. This carries FSDP, DeepSpeed and the process group from each to the next."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from agentenv_trl.recipe.cards import keep_to_one_card

_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def for_next_trainer(config: Any) -> Any:
    """Call this before the model loads, since ZeRO-3 shards the weights as they are read.

    accelerate keeps the first trainer's sharding for the whole process, and DeepSpeed's settings keep the batch sizes
    from before the plan. Making the config anew renews both.
    """
    if config.world_size > 1 or config.deepspeed_plugin:
        config = dataclasses.replace(config, generation_batch_size=None)
    return placed(config)


def placed(config: Any) -> Any:
    """A new config, changed so that its trainer can start on this machine and can save a whole model."""
    keep_to_one_card(config)
    if (plugin := config.deepspeed_plugin) and plugin.zero_stage == 3:
        plugin.deepspeed_config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def sharding_of(config: Any) -> dict[str, Any]:
    """The settings that shard a warm start like GRPO. Its batch sizes, optimizer and schedule stay its own."""
    settings = {name: copy.deepcopy(getattr(config, name)) for name in ("fsdp", "fsdp_config", "ddp_timeout")}
    if config.deepspeed:
        given = copy.deepcopy(config.hf_deepspeed_config.config)
        kept = {name: value for name, value in given.items() if name not in ("optimizer", "scheduler")}
        settings["deepspeed"] = kept | dict.fromkeys(_SIZES, "auto")
    return settings


@contextmanager
def saving_whole(trainer: Any) -> Iterator[None]:
    """Where FSDP keeps its checkpoints in shards, `save_model` would write nothing."""
    if not trainer.is_fsdp_enabled:
        yield
        return
    plugin = trainer.accelerator.state.fsdp_plugin
    before = plugin.state_dict_type
    plugin.state_dict_type = type(before).FULL_STATE_DICT
    try:
        yield
    finally:
        plugin.state_dict_type = before


def keep_process_group(llm: Any) -> None:
    """When vLLM's engine is collected it ends the process group, which on several ranks is accelerate's."""
    if finalizer := llm and getattr(llm.llm_engine.engine_core, "_finalizer", None):
        finalizer.detach()
