"""Adds the divergence from a teacher to the loss, within the forward pass that GRPO makes anyway."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from agentenv_trl.core.errors import SetupError
from agentenv_trl.trl.adapter import Batch, Metrics, TokenScores
from agentenv_trl.trl.distillation import local, served
from agentenv_trl.trl.distillation.teacher import Teacher
from agentenv_trl.trl.learning.loss_tokens import Targets, backbone

DIVERGENCE = "teacher_kl"


def why_not_distillable(teacher: Any, tokenizer: Any, trust_remote_code: bool = False) -> str | None:
    """Why this teacher cannot score the student's tokens, if it cannot. This loads no weights."""
    if served.is_url(teacher):
        return served.why_tokens_differ(teacher, tokenizer)
    return local.why_tokens_differ(teacher, tokenizer, trust_remote_code)


def require_distillable(teacher: Any, tokenizer: Any, trust_remote_code: bool) -> None:
    if reason := why_not_distillable(teacher, tokenizer, trust_remote_code):
        raise SetupError(
            f"This teacher cannot score the student's tokens: {reason}. Choose a larger model of the student's own "
            "family. Any other can still play games for a warm start, with `agentenv-trl train --teacher`."
        )


class Distiller:
    def __init__(self, teacher: Any, trainer: Any) -> None:
        kind = served.ServedTeacher if served.is_url(teacher) else local.LocalTeacher
        self.teacher: Teacher = kind(teacher, trainer)
        self._trainer = trainer
        self._sums: list[Any] = []

    def score(
        self,
        score: Callable[..., TokenScores],
        images: Mapping[str, Any],
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        width: int,
        *,
        taught: Any,
        **masks: Any,
    ) -> TokenScores:
        """Call `score`, and keep the divergence at the tokens that `taught` marks."""
        targets = Targets.of(attention_mask, taught)
        divergence = self.teacher.read(input_ids, attention_mask, targets, images)

        def hook(module: Any, arguments: Any, output: Any) -> None:
            # This runs inside the model's own call, as FSDP and DeepSpeed require of whatever uses its weights.
            states = output.last_hidden_state
            is_kept = "loss_mask" in masks  # The fast scorer has kept only the targets' states.
            self._sums.append(divergence(states[0] if is_kept else states[targets.rows, targets.places - 1]))

        with backbone(self._trainer.accelerator, model).register_forward_hook(hook):
            return score(model, input_ids, attention_mask, width, **masks)

    def add_to(self, trl_loss: Callable[[], Any], batch: Batch, metrics: Metrics) -> Any:
        """The mean is over the tokens of a whole optimizer step on all ranks, whatever GRPO's `loss_type` is."""
        trainer = self._trainer
        try:
            loss, total = trl_loss(), torch.stack(self._sums).sum()
        finally:
            self._sums = []
        sums = trainer.accelerator.reduce(total.new_tensor([total.item(), batch.loss_tokens]), reduction="sum")
        if sums[1]:
            metrics[DIVERGENCE].append(float(sums[0] / sums[1]))
        share = trainer.current_gradient_accumulation_steps / trainer.args.steps_per_generation
        tokens = batch.total_loss_tokens.clamp(min=1) * share / trainer.accelerator.num_processes
        return loss + trainer.teacher_weight * total.to(loss.device) / tokens
