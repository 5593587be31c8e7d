"""The warm start's trainer. It has `SFTTrainer`'s gradient, and computes a prefix that games share only once."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

from trl import SFTTrainer

from agentenv_trl.core.errors import logger
from agentenv_trl.trl.adapter import TokenScores, score_targets
from agentenv_trl.trl.learning.loss_tokens import LossTokenScorer, choose_scorer
from agentenv_trl.trl.model_cards import HidesLocalBase
from agentenv_trl.trl.saving import KeepsWork
from agentenv_trl.trl.warm_start import NO_LOSS


class PlainWarmStartTrainer(KeepsWork, HidesLocalBase, SFTTrainer):  # type: ignore[misc]
    """It learns as `SFTTrainer` does."""


class WarmStartTrainer(PlainWarmStartTrainer):
    """For games without images, and `SFTConfig`'s default loss."""

    @cached_property
    def _scorer(self) -> LossTokenScorer | None:
        # GRPO's trainer follows, and tells the user which speed-ups this model cannot have.
        return choose_scorer(self, _score_every_token, None, logger.debug)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._scorer.training_step() if self._scorer else nullcontext():
            return super().training_step(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        if self._scorer is None or self.aux_loss_enabled or num_items_in_batch is None:
            return super().compute_loss(model, inputs, *args, num_items_in_batch=num_items_in_batch, **kwargs)
        rows, loss_mask = (inputs["input_ids"], inputs["attention_mask"]), inputs["labels"][:, 1:] != NO_LOSS
        logprobs, *_ = self._scorer.score(model, *rows, loss_mask.size(1), loss_mask=loss_mask)
        # The count is then of all ranks' tokens, and the ranks' gradients are averaged.
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return -logprobs.sum() * ranks / max(num_items_in_batch, 1)


def _score_every_token(model: Any, input_ids: Any, attention_mask: Any, width: int) -> TokenScores:
    inputs = {"input_ids": input_ids[:, :-1], "attention_mask": attention_mask[:, :-1]}
    return score_targets(model, inputs, input_ids[:, 1:], None, False)[0][:, -width:], None, None
