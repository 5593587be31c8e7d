"""Decides which parts of the fast learning step give TRL's own gradient in a trainer's set-up."""

from collections.abc import Callable
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from agentenv_trl.trl.regrouping import DIVISORS
from agentenv_trl.trl.scoring import LossTokenScorer
from agentenv_trl.trl.segments import Scores

ALL_OFF = "Learning as TRL does, from every token, because %s."


class FastLearning(NamedTuple):
    scorer: LossTokenScorer | None = None
    skips_rollouts: bool = False


def choose(trainer: Any, plain: Callable[..., Scores], has_own_loss: bool, say: Callable[..., None]) -> FastLearning:
    """`plain` is TRL's way to score tokens. Every rank must call this, and gets the same answer."""
    scorer = LossTokenScorer(trainer.accelerator, shares_prefixes=False)
    reason = "the loss was overridden" if has_own_loss else _why_not_at_all(trainer)
    if reason := reason or _on_any_rank(scorer.why_wrong(trainer.model, plain)):
        say(ALL_OFF, reason)
        return FastLearning()
    scorer.shares_prefixes = True
    if reason := _on_any_rank(scorer.why_wrong(trainer.model, plain)):
        say("Computing a shared prompt again for each rollout, because %s.", reason)
        scorer.shares_prefixes = False
    if reason := _why_every_rollout_counts(trainer.args):
        say("Learning also from groups with equal rewards, because %s.", reason)
    return FastLearning(scorer, skips_rollouts=reason is None)


def _on_any_rank(reason: str | None) -> str | None:
    return next(filter(None, gather_object([reason])), None)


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


def _why_every_rollout_counts(args: Any) -> str | None:
    if args.beta:
        return "the KL term of `beta` gives them a gradient"
    if args.entropy_coef or args.use_adaptive_entropy:
        return "the entropy bonus gives them a gradient"
    if args.top_entropy_quantile < 1:
        return "`top_entropy_quantile` ranks their tokens too"
    return None if args.loss_type in DIVISORS else f"the loss type {args.loss_type!r} is new to this package"
