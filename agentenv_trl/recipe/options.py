"""A run's settings, and their defaults for the hardware at hand."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from trl import GRPOConfig

from agentenv_trl.core.errors import SetupError
from agentenv_trl.recipe.cards import allow_several_cards
from agentenv_trl.recipe.folder import BUDGET, OUTPUTS, claim_folder
from agentenv_trl.recipe.hardware import has_gpu, overflows_fp16
from agentenv_trl.trl.checkpoints import check_save_minutes
from agentenv_trl.utils.keywords import keywords_from_pairs

Settings = Mapping[str, Any]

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

    model_name_or_path: str = _option("", f"A name or a folder; `{SCRATCH}` is a tiny new one.", aliases=["--model"])
    teacher: str | None = _option(None, "A better model: its name, folder or URL#MODEL.")
    teacher_games: int = _option(512, "The most games that it plays for the warm start.")
    teacher_weight: float = _option(1.0, "The weight of distillation from it; 0 for none.")
    world_weight: float = _option(1.0, "The weight of the world's reward; 0 for none.")
    use_peft: bool = _option(True, "Train a LoRA adapter rather than all weights.")
    lora_r: int = _option(32, "The adapter's rank.")
    warm_start_steps: int = _option(150, "Supervised steps before GRPO; 0 for none.")
    warm_start_traces: str | None = _option(None, "A folder of earlier games for those steps.")
    warm_start_batch_size: int = _option(16, "Games in one such step, on each device.")
    warm_start_games: int = _option(20_000, "The most games that the expert plays.")
    warm_start_learning_rate: float = _option(2e-4, "The warm start's learning rate.")
    eval_games: int = _option(512, "Games played before and after GRPO.")
    base_games: int = _option(64, "Games played before the warm start.")
    skip_checks: list[str] | None = _option(None, "Checks to leave out, by name.")  # noqa: RUF009
    vllm_fallback: bool = _option(True, "Go on without vLLM if it cannot start.")
    allow_changes: bool = _option(False, "Go on from the folder's run in spite of a change.")
    save_minutes: float = _option(10.0, "Also save after this long; 0 for never.")
    sampler: Literal["auto", "trl"] = _option("auto", "auto, or trl for TRL's own, in lockstep.")
    fast_learning: bool = _option(True, "Skip work that cannot change the gradient.")
    adaptive_sampling: bool = _option(False, "Draw tasks with equal rewards less often.")
    refill: float = _option(0.0, "Extra batches to replace equal groups.")
    option: list[str] | None = _option(None, "NAME=VALUE for AgentEnv: tool_timeout=5.", aliases=["-o"])  # noqa: RUF009
    defaults_used: Settings = field(default_factory=dict, init=False, repr=False, compare=False)
    """The defaults that the user left alone. A run's plan may change these, and no other setting."""

    @property
    def from_scratch(self) -> bool:
        return self.model_name_or_path == SCRATCH

    def env_keywords(self, **defaults: Any) -> dict[str, Any]:
        """Keywords for an `AgentEnv`: those of `-o NAME=VALUE`, over a recipe's own."""
        return defaults | keywords_from_pairs(self.option)


@dataclass
class SourceOptions(Options):
    source: str = _option("", "What to train on. --help-all lists the kinds.")
    tasks: str | None = _option(None, "Task files, in place of the source's own.")
    """With several `--tasks`, this is a list, which `AgentEnv` takes too."""


_EVERYWHERE = {
    "num_generations": 8,
    "num_generations_eval": 1,
    "max_completion_length": 768,
    "chat_template_kwargs": {"enable_thinking": False},
    "logging_steps": 5,
    "save_steps": 25,
    "save_total_limit": 2,
    "hub_private_repo": True,  # `push_to_hub` uploads the whole folder, with the games of held-out tasks.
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


def _gpu_defaults(model: str) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(0)
    bf16, small = gpu.major >= 8, gpu.total_memory < 20 * 2**30
    batch = 4 if small else 16
    return {
        "bf16": bf16,
        "fp16": not bf16 and (model == GPU_MODEL or not overflows_fp16(model)),
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_server_host": "127.0.0.1",
        "vllm_gpu_memory_utilization": GRPOConfig.vllm_gpu_memory_utilization,  # The plan works out a better one.
        "vllm_enable_sleep_mode": False,  # The plan turns it on where vLLM would not fit otherwise.
        "warm_start_batch_size": batch,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": 8,
        "per_device_eval_batch_size": 4 * batch,
        "learning_rate": 2e-5,
        "max_steps": 200,
    }


def hardware_defaults(model: str, use_cpu: bool = False) -> dict[str, Any]:
    gpu = not use_cpu and has_gpu()
    model = model or (GPU_MODEL if gpu else SCRATCH)
    if model == SCRATCH:
        chosen = {**_CPU, "use_cpu": not gpu, **_SCRATCH}
    else:
        chosen = _gpu_defaults(model) if gpu else {**_CPU, **_PRETRAINED_ON_CPU}
    return {**_EVERYWHERE, **chosen, "model_name_or_path": model}


def settle(name: str, kind: type[Options], given: Settings, scratch: Settings, pretrained: Settings) -> tuple[Any, Any]:
    """The user's settings, over a recipe's defaults for either kind of model, over the hardware's."""
    defaults = hardware_defaults(given.get("model_name_or_path", ""), given.get("use_cpu", False))
    model = defaults["model_name_or_path"]
    defaults |= scratch if model == SCRATCH else pretrained
    if given.get("bf16") or given.get("fp16"):
        defaults |= {"bf16": False, "fp16": False}
    defaults["output_dir"] = f"{OUTPUTS}/{name}"
    values = {**defaults, **given, "model_name_or_path": model}
    own = {each.name for each in dataclasses.fields(kind)}
    options = kind(**{key: value for key, value in values.items() if key in own})
    _check_teaching(options)
    check_save_minutes(options.save_minutes)
    allow_several_cards()
    config = GRPOConfig(**{key: value for key, value in values.items() if key not in own})
    if given.get("fp16") and overflows_fp16(model):
        raise SetupError(f"{model} overflows in fp16. Leave --fp16 out, and it trains in bf16 or float32.")
    fixed = {*given}
    if fixed & {"generation_batch_size", "steps_per_generation"}:
        fixed |= {"per_device_train_batch_size", "gradient_accumulation_steps"}
    if model == SCRATCH or BUDGET in pretrained:  # The plan leaves the demonstration's budget alone, and a recipe's.
        fixed.add(BUDGET)
    options.defaults_used = {key: value for key, value in defaults.items() if key not in fixed}
    claim_folder(options, config)
    return options, config


def _check_teaching(options: Options) -> None:
    if not isinstance(options.teacher, str | os.PathLike | None):
        raise SetupError("`teacher` is a model's name, its folder or a URL. Only AgentGRPOTrainer takes a loaded one.")
    for name in ("teacher_games", "teacher_weight", "world_weight"):
        if not 0 <= getattr(options, name) < math.inf:
            raise SetupError(f"--{name} must be a finite number that is not negative, not {getattr(options, name)}.")
    if not (options.world_weight or (options.teacher and options.teacher_weight)):
        raise SetupError("With --world_weight 0, only distillation teaches. Give a --teacher, with a weight above 0.")
    if options.warm_start_traces and not options.warm_start_steps:
        raise SetupError("--warm_start_traces is for the warm start, and --warm_start_steps is 0. Leave one out.")


def configure(name: str, **settings: Any) -> tuple[Options, GRPOConfig]:
    """Settings from Python, for a notebook: any field of `Options` or of `GRPOConfig`."""
    return settle(name, Options, settings, {}, {})
