"""Decides which parts of the fast learning step give TRL's own gradient in a trainer's set-up."""

from collections.abc import Callable
from typing import Any

from agentenv_trl.trl.regrouping import DIVISORS
from agentenv_trl.trl.samplers import on_any_rank
from agentenv_trl.trl.scoring import LossTokenScorer
from agentenv_trl.trl.segments import Scores

ALL_OFF = "Learning as TRL does, from every token, because {}."


def choose_scorer(
    trainer: Any, plain: Callable[..., Scores], has_own_loss: bool, say: Callable[[str], None]
) -> LossTokenScorer | None:
    """`plain` is TRL's way to score tokens. Every rank must call this, and gets the same answer."""
    scorer = LossTokenScorer(trainer.accelerator, trainer.pad_to_multiple_of)
    reason = "the loss was overridden" if has_own_loss else _why_not_at_all(trainer)
    if reason := reason or on_any_rank(scorer.why_wrong(trainer.model, plain)):
        say(ALL_OFF.format(reason))
        return None
    scorer.shares_prefixes = True
    if reason := _why_batches_matter(trainer) or on_any_rank(scorer.why_wrong(trainer.model, plain)):
        say(f"Computing a shared prompt again for each rollout, because {reason}.")
        scorer.shares_prefixes = False
    return scorer


def _why_not_at_all(trainer: Any) -> str | None:
    args = trainer.args
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return "FSDP or DeepSpeed is in use"
    if args.n_gpu > 1 or getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        return "a batch or the model is split across devices"
    if args.torch_compile:
        return "`torch_compile` would compile the model again for each batch"
    if trainer.aux_loss_enabled:
        return "the loss that balances the experts counts every token"
    return None


def _why_batches_matter(trainer: Any) -> str | None:
    rope = getattr(trainer.model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    return "the model's positions depend on the batch's longest row" if kinds & {"longrope", "dynamic"} else None


def why_every_rollout_counts(trainer: Any) -> str | None:
    """This reads the trainer's attributes, as TRL's loss does, since a callback may change them between steps."""
    if trainer.beta:
        return "the KL term of `beta` gives them a gradient"
    if trainer.entropy_coef or trainer.use_adaptive_entropy:
        return "the entropy bonus gives them a gradient"
    if trainer.top_entropy_quantile < 1:
        return "`top_entropy_quantile` ranks their tokens too"
    if trainer.loss_type not in DIVISORS:
        return f"the loss type {trainer.loss_type!r} is new to this package"
    return _why_batches_matter(trainer)
