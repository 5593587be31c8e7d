"""The private names of TRL's that folders below `trl/` need. All others are in `trl/adapter.py`.

Importing this module loads neither TRL nor torch. Each helper is loaded and checked when it is imported from here.
"""

import importlib
import importlib.metadata
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from agentenv_trl.core.errors import SetupError

TESTED_VERSION = "1.20.0"

# What TRL does not export: its module, and for a function the leading parameters that we rely on.
HELPERS = {
    "pad": ("trainer.utils", "tensors padding_value padding_side pad_to_multiple_of"),
    "nanstd": ("trainer.utils", "tensor dim keepdim"),
    "maybe_gather_lm_head_ctx": ("trainer.utils", "params"),
    "use_adapter": ("trainer.utils", "model adapter_name"),
    "prepare_deepspeed": ("models.utils", "model accelerator"),
    "prepare_fsdp": ("models.utils", "model accelerator"),
    "ChunkedLogProbFunction": ("kernels.chunked_logprob", ""),
    "_chunked_divergence_loss": (
        "trainer.distillation_trainer",
        "student_hidden_states teacher_hidden_states student_lm_head_weight teacher_lm_head_weight completion_mask "
        "beta num_items_in_batch student_lm_head_bias teacher_lm_head_bias student_logit_scale teacher_logit_scale "
        "student_final_logit_softcapping teacher_final_logit_softcapping temperature",
    ),
    "create_model_from_path": ("trainer.utils", "model_id architecture"),
    "extract_logprobs": ("generation.vllm_generation", "all_outputs"),
    "VLLMGeneration": ("generation.vllm_generation", ""),
    "VLLMClient": ("generation.vllm_client", "base_url"),
    "parse_response": ("chat_template_utils", "tokenizer ids prefix tools"),
    "is_chat_template_prefix_preserving": ("chat_template_utils", "processing_class"),
    "qwen3_instruct_2507_training_chat_template": ("chat_template_utils", ""),
    "gptoss_template": ("chat_template_utils", ""),
    "lfm2_2_5_template": ("chat_template_utils", ""),
    "lfm2_2_5_v3_template": ("chat_template_utils", ""),
}

_GET_REWARD = "GRPOTrainer.__init__.<locals>.get_reward"
"""The reward function in which `GRPOTrainer` calls each environment's `get_reward`."""
_CALLERS_SEARCHED = 6


def unsupported(change: str) -> SetupError:
    """The error for a TRL that is not as we expect. Going on could train the model on wrong values."""
    return SetupError(
        f"agentenv_trl does not support this TRL ({importlib.metadata.version('trl')}), in which {change}. "
        f"Run `pip install trl=={TESTED_VERSION}`."
    )


def __getattr__(name: str) -> Any:
    if name not in HELPERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load(name)


def load(name: str) -> Any:
    """One of `HELPERS`."""
    module, parameters = HELPERS[name]
    try:
        helper = vars(importlib.import_module(f"trl.{module}")).get(name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("trl."):
            raise
        helper = None
    if helper is None:
        raise unsupported(f"`trl.{module}.{name}` is gone")
    if parameters and not takes(helper, parameters):
        raise unsupported(f"`trl.{module}.{name}` takes other arguments")
    return helper


def takes(function: Any, parameters: str) -> bool:
    """Whether these are the function's leading parameters. A user's own wrapper may name them as it likes."""
    if not is_trls_own(function.__init__ if inspect.isclass(function) else inspect.unwrap(function)):
        return True
    expected = parameters.split()
    return list(inspect.signature(function).parameters)[: len(expected)] == expected


def is_trls_own(function: Any) -> bool:
    """`functools.wraps` copies a function's name and module, and so only its globals show where it was written.

    TRL's experimental trainers, such as GMPO's, change the loss just as a user's subclass would.
    """
    module = getattr(function, "__globals__", {}).get("__name__", "")
    is_own = module.startswith("trl.") and not module.startswith("trl.experimental.")
    return is_own and (not hasattr(function, "__wrapped__") or is_trls_own(function.__wrapped__))


def shipped_chat_templates() -> list[str]:
    members = vars(importlib.import_module("trl.chat_template_utils"))
    return [text for name, text in members.items() if name.endswith("_chat_template") and isinstance(text, str)]


def vllm_handles(generation: Any) -> tuple[Any, Any]:
    """The server's client and the colocated `LLM` of a trainer's `vllm_generation`. Either may be `None`."""
    return getattr(generation, "vllm_client", None), getattr(generation, "llm", None)


def vllm_logprobs(output: Any) -> list[float | None]:
    """The log-probability of each token in one of vLLM's outputs, which has one completion."""
    match load("extract_logprobs")([output]):
        case [[logprobs], _] if len(logprobs) == len(output.outputs[0].token_ids):
            return [top[0] for top in logprobs]
    raise unsupported("`extract_logprobs` does not return a log-probability for each token")


def check_get_reward() -> None:
    """If `GRPOTrainer` is loaded, check that the two functions below can recognise its calls of `get_reward`."""
    trainer = getattr(sys.modules.get("trl.trainer.grpo_trainer"), "GRPOTrainer", None)
    if trainer is None or not is_trls_own(init := inspect.unwrap(trainer.__init__)):
        return
    inner = [code for code in init.__code__.co_consts if getattr(code, "co_qualname", "") == _GET_REWARD]
    if not inner or any(code.co_varnames[:1] != ("environments",) for code in inner):
        raise unsupported("`GRPOTrainer` calls `get_reward` in another way")


def calls_get_reward(function: Callable[..., Any]) -> bool:
    """Whether TRL made this reward function for an environment class."""
    return getattr(function, "__qualname__", "") == _GET_REWARD


def batch_being_scored() -> Sequence[Any] | None:
    """The environments of `GRPOTrainer`'s batch, if that trainer is asking for their rewards.

    It passes nothing to `get_reward`, so we read the caller's argument. Under another caller the other episodes may
    still be playing, and must not be ended for their scores.
    """
    frame = inspect.currentframe()
    for _ in range(_CALLERS_SEARCHED):
        if frame is None or frame.f_code.co_qualname == _GET_REWARD:
            break
        frame = frame.f_back
    if frame is None or frame.f_code.co_qualname != _GET_REWARD:
        return None
    if not isinstance(environments := frame.f_locals.get("environments"), list):
        raise unsupported("`GRPOTrainer` passes reward functions no list of `environments`")
    return environments
