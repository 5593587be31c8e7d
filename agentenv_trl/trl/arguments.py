"""Checks the arguments of `AgentGRPOTrainer`, so that a set-up that cannot work stops before any weights load.

`given` holds the arguments that are `GRPOTrainer`'s, by name.
"""

import inspect
import math
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, ProcessorMixin

from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.templates import has_tool_template, trl_refuses
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import is_reserved
from agentenv_trl.env.factory import suite_of
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.trl.distillation.loss import require_distillable


def check_rollouts(given: dict[str, Any], sampler: str) -> None:
    if given.get("rollout_func") is not None or not (given.get("environment_factory") or given.get("tools")):
        raise SetupError("AgentGRPOTrainer needs `environment_factory=env.factory`, and takes no `rollout_func`.")
    if sampler not in ("auto", "trl"):
        raise SetupError(f'`sampler` is "auto" or "trl", not {sampler!r}.')


def check_task_selection(given: dict[str, Any], adaptive_sampling: bool, refill: float) -> None:
    args = given.get("args")
    if not (isinstance(refill, int | float) and 0 <= refill < math.inf):
        raise SetupError(f"`refill` is the most extra rollouts, as a multiple of a batch, such as 1. Got {refill!r}.")
    if (adaptive_sampling or refill) and not isinstance(given.get("train_dataset"), Dataset):
        raise SetupError("`adaptive_sampling` and `refill` draw tasks by index, so they need a `datasets.Dataset`.")
    if refill and args and (args.scale_rewards == "batch" or args.multi_objective_aggregation != "sum_then_normalize"):
        raise SetupError(
            "`refill` plays a batch in rounds, so an advantage must depend on its own group alone. "
            'Use scale_rewards="group" or "none", and multi_objective_aggregation="sum_then_normalize".'
        )


def check_rewards(given: dict[str, Any], world_weight: float, turn_advantages: bool) -> None:
    args = given.get("args")
    if not (isinstance(world_weight, int | float) and math.isfinite(world_weight)):
        raise SetupError(f"`world_weight` must be a finite number, not {world_weight!r}.")
    if turn_advantages and args and args.multi_objective_aggregation != "sum_then_normalize":
        raise SetupError(
            '`turn_advantages` splits one total reward. Use multi_objective_aggregation="sum_then_normalize".'
        )


def check_teacher(given: dict[str, Any], teacher: Any, teacher_weight: float, selects_tasks: bool) -> None:
    if not (isinstance(teacher_weight, int | float) and 0 <= teacher_weight < math.inf):
        raise SetupError(f"`teacher_weight` must be a finite number that is not negative, not {teacher_weight!r}.")
    if teacher is not None and teacher is given["model"] and not isinstance(teacher, str):
        raise SetupError("The teacher is the student's own model, from which it can learn nothing. Pass another.")
    if teacher is not None and teacher_weight and selects_tasks:
        raise SetupError(
            "`adaptive_sampling` and `refill` avoid groups with equal rewards, and a teacher teaches from those too. "
            "Leave them out."
        )
    if teacher is not None:
        processing_class = _processing_class(given)
        trusts = getattr(given.get("args"), "trust_remote_code", False)
        require_distillable(teacher, getattr(processing_class, "tokenizer", processing_class), trusts)


def _processing_class(given: dict[str, Any]) -> Any:
    model, args = given["model"], given.get("args")
    return given.get("processing_class") or AutoTokenizer.from_pretrained(
        model if isinstance(model, str) else model.config.name_or_path,
        revision=(getattr(args, "model_init_kwargs", None) or {}).get("revision"),
        trust_remote_code=getattr(args, "trust_remote_code", False),
        padding_side="left",
    )


def checked_processing_class(given: dict[str, Any]) -> Any:
    """Refuse an unusable chat template. A result of `None` leaves the choice of a processor to TRL."""
    args, processing_class, candidate = given.get("args"), given.get("processing_class"), _processing_class(given)
    has_tools = offers_tools(given)
    may_call = has_tools or any(suite.is_agent for suite in suites_in(given))
    if may_call and isinstance(candidate, ProcessorMixin) and not has_tool_template(candidate):
        candidate = processing_class = candidate.tokenizer  # It borrows a template. The processor serves for images.
    needs_our_set_up = has_tools and trl_refuses(candidate)
    renderer = Renderer(candidate, getattr(args, "chat_template_kwargs", None), parses_calls=has_tools)
    return candidate if renderer.borrowed_template or needs_our_set_up else processing_class


def factories_in(given: dict[str, Any]) -> list[Any]:
    factories = given.get("environment_factory") or {}
    return list(factories.values()) if isinstance(factories, dict) else [factories]


def suites_in(given: dict[str, Any]) -> set[Suite]:
    return set(filter(None, map(suite_of, factories_in(given))))


def offers_tools(given: dict[str, Any]) -> bool:
    methods = (name for factory in factories_in(given) for name, _ in inspect.getmembers(factory, inspect.isfunction))
    return bool(given.get("tools")) or not all(map(is_reserved, methods))
