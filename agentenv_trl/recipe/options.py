"""A run's settings: defaults for the hardware at hand, under a recipe's own, a `--config` file's and the flags."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml
from trl import GRPOConfig, TrlParser

from agentenv_trl.core.errors import SetupError, did_you_mean
from agentenv_trl.recipe.folder import claim_folder

SCRATCH = "scratch"
GPU_MODEL = "Qwen/Qwen3-1.7B"
# transformers 5.23 renamed this setting, and vLLM may hold transformers below that.
_RENAMED = hasattr(GRPOConfig, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"


def _option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class Options:
    """What a recipe takes besides the fields of `GRPOConfig`."""

    model_name_or_path: str = _option(
        "", f"A model, or `{SCRATCH}` for a tiny new one. {GPU_MODEL} with a GPU, else {SCRATCH}.", aliases=["--model"]
    )
    use_peft: bool = _option(True, "Train a LoRA adapter rather than all weights.")
    lora_r: int = _option(32, "The adapter's rank.")
    warm_start_steps: int = _option(150, "Steps of supervised training on the expert's games; 0 for none.")
    warm_start_batch_size: int = _option(16, "Games in one warm-start step, on each device.")
    warm_start_games: int = _option(20_000, "The most games that the expert plays for the warm start.")
    warm_start_learning_rate: float = _option(2e-4, "The warm start's learning rate.")
    eval_games: int = _option(512, "Games in the evaluations before and after GRPO.")
    base_games: int = _option(64, "Games in the evaluation before the warm start; 0 for none.")
    skip_checks: list[str] | None = field(default=None, metadata={"help": "Quick checks to leave out, by name."})
    vllm_fallback: bool = _option(True, "Use transformers' generation, with a notice, if colocated vLLM cannot start.")

    @property
    def from_scratch(self) -> bool:
        return self.model_name_or_path == SCRATCH


AnyOptions = TypeVar("AnyOptions", bound=Options)

_EVERYWHERE = {
    "num_generations": 8,
    "num_generations_eval": 1,
    "max_completion_length": 768,
    "chat_template_kwargs": {"enable_thinking": False},
    "logging_steps": 5,
    "save_steps": 25,
    "save_total_limit": 2,
}
_CPU = {"use_cpu": True, "bf16": False, "pad_to_multiple_of": None, CHECKPOINTING: False}
_SCRATCH = {
    "use_peft": False,
    "warm_start_steps": 500,
    "warm_start_batch_size": 32,
    "warm_start_games": 8_000,
    "warm_start_learning_rate": 2e-3,
    "eval_games": 1024,
    "per_device_train_batch_size": 64,
    "per_device_eval_batch_size": 64,
    "max_completion_length": 256,
    "learning_rate": 3e-4,
    "max_steps": 100,
    "logging_steps": 10,
    "save_steps": 50,
}
# A pretrained model on a CPU is too slow to learn. These sizes prove the path.
_PRETRAINED_ON_CPU = {
    "warm_start_steps": 30,
    "warm_start_batch_size": 1,
    "warm_start_learning_rate": 1e-3,
    "eval_games": 4,
    "base_games": 0,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 192,
    "learning_rate": 2e-5,
    "max_steps": 2,
    "logging_steps": 1,
}


def _gpu_defaults() -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(0)
    bf16, small = gpu.major >= 8, gpu.total_memory < 20 * 2**30
    batch = 4 if small else 16
    return {
        "bf16": bf16,
        "fp16": not bf16,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_server_host": "127.0.0.1",
        "vllm_gpu_memory_utilization": 0.4 if small else 0.3,
        "vllm_max_model_length": 4096,
        "warm_start_batch_size": batch,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": 8,
        "per_device_eval_batch_size": 4 * batch,
        "learning_rate": 2e-5,
        "max_steps": 200,
    }


def hardware_defaults(model: str, use_cpu: bool = False) -> dict[str, Any]:
    gpu = torch.cuda.is_available() and not use_cpu
    model = model or (GPU_MODEL if gpu else SCRATCH)
    if model == SCRATCH:
        chosen = {**_CPU, "use_cpu": not gpu, **_SCRATCH}
    else:
        chosen = _gpu_defaults() if gpu else {**_CPU, **_PRETRAINED_ON_CPU}
    return {**_EVERYWHERE, **chosen, "model_name_or_path": model}


def configure(name: str, **settings: Any) -> tuple[Options, GRPOConfig]:
    """Settings from Python, for a notebook: any field of `Options` or of `GRPOConfig`."""
    own = {each.name for each in dataclasses.fields(Options)}
    defaults = hardware_defaults(settings.get("model_name_or_path", ""), settings.get("use_cpu", False))
    values = {**defaults, "output_dir": f"outputs/{name}", **settings}
    values["model_name_or_path"] = defaults["model_name_or_path"]
    options = Options(**{key: value for key, value in values.items() if key in own})
    config = GRPOConfig(**{key: value for key, value in values.items() if key not in own})
    claim_folder(options, config, may_renumber="output_dir" not in settings)
    return options, config


def parse_command_line(
    name: str,
    options_type: type[AnyOptions],
    *,
    scratch: Mapping[str, Any] | None = None,
    pretrained: Mapping[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> tuple[AnyOptions, GRPOConfig]:
    """Flags and `--config FILE`. `scratch` and `pretrained` are the recipe's defaults for either kind of model."""
    words = [part for word in (sys.argv[1:] if argv is None else argv) for part in _split_config_flag(word)]
    parser = TrlParser((options_type, GRPOConfig), allow_abbrev=False)
    try:
        from_file = _take_config_file(words, options_type)
        parser.set_defaults_with_config(**from_file)
        given, _ = parser.parse_known_args(words)
        defaults = hardware_defaults(given.model_name_or_path, given.use_cpu)
        defaults |= (scratch if defaults["model_name_or_path"] == SCRATCH else pretrained) or {}
        parser.set_defaults_with_config(**{**defaults, "output_dir": f"outputs/{name}", **from_file})
        options, config = parser.parse_args_and_config(words)
        claim_folder(options, config, may_renumber=given.output_dir is None)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
    return options, config


def _split_config_flag(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--config=") else [word]


def _take_config_file(words: list[str], options_type: type[Options]) -> dict[str, Any]:
    """Remove `--config FILE` from `words`, and read it: the hardware's defaults depend on what it says."""
    if "--config" not in words:
        return {}
    at = words.index("--config")
    path = "".join(words[at + 1 : at + 2])
    del words[at : at + 2]
    try:
        values = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"--config needs a YAML file in UTF-8 or UTF-16, and {path!r} is not one: {error}") from None
    if not isinstance(values, dict) or not isinstance(values.get("env", {}), dict):
        raise SetupError(f"{path} must hold settings, one to a line, such as `max_steps: 100`.")
    os.environ.update({name: str(value) for name, value in values.pop("env", {}).items()})
    values = {"model_name_or_path" if key == "model" else key: value for key, value in values.items()}
    known = {each.name for kind in (options_type, GRPOConfig) for each in dataclasses.fields(kind)}
    for key in values.keys() - known:
        raise SetupError(f"{path}: there is no setting {key!r}.{did_you_mean(str(key), known)}")
    return values
