"""A teacher in this process, which gives its whole distribution."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel

from agentenv_trl.chat.models import base_model, evaluation_mode, is_text_only, load_config_and_tokenizer, load_model
from agentenv_trl.core.errors import SetupError
from agentenv_trl.trl.adapter import OutputLayer, prepare_frozen, reverse_kl
from agentenv_trl.trl.distillation.teacher import Divergence
from agentenv_trl.trl.distributed import is_sharded, on_any_rank
from agentenv_trl.trl.learning.loss_tokens import LossTokenScorer, Targets
from agentenv_trl.utils.trl_helpers import use_adapter

TEACHER_ADAPTER = "agentenv_trl_teacher"


def why_tokens_differ(teacher: Any, tokenizer: Any, trust_remote_code: bool) -> str | None:
    """For a model, or its name or folder. This loads no weights."""
    is_name = isinstance(teacher, str | os.PathLike)
    try:
        theirs = load_config_and_tokenizer(teacher, trust_remote_code=trust_remote_code)[1].get_vocab()
    except SetupError:
        if is_name:
            raise
        # A model that was made in memory has no tokenizer, so only its size can tell.
        size = teacher.config.get_text_config().vocab_size
        return None if size >= len(tokenizer) else f"it has {size:,} tokens, and the student {len(tokenizer):,}"
    ours = tokenizer.get_vocab()
    other = next((token for token in sorted(ours, key=ours.get) if theirs.get(token) != ours[token]), None)
    return other and f"the student's token {ours[other]}, {other!r}, is not the same in the teacher's tokenizer"


class LocalTeacher:
    def __init__(self, teacher: Any, trainer: Any) -> None:
        self._trainer = trainer
        self._is_adapter = _fits_the_students_base(teacher, trainer)
        if self._is_adapter:
            trainer.model.load_adapter(os.fspath(teacher), TEACHER_ADAPTER, is_trainable=False)
        self._own_model = None if self._is_adapter else prepare_frozen(trainer, _loaded(teacher, trainer))
        self._scorer = LossTokenScorer(trainer, self._model)

    @property
    def _model(self) -> Any:
        return self._trainer.model if self._own_model is None else self._own_model

    def share_prefixes(self, say: Callable[[str], None]) -> None:
        if reason := on_any_rank(self._scorer.why_no_tree(self._model)):
            say(f"The teacher reads a shared prompt again for each rollout, because {reason}.")
        self._scorer.shares_prefixes = reason is None

    def read(self, input_ids: Any, attention_mask: Any, targets: Targets, images: Mapping[str, Any]) -> Divergence:
        model, trainer = self._model, self._trainer
        bare = trainer.accelerator.unwrap_model(model)
        if images and bare.config.get_text_config() is bare.config:
            raise SetupError("These rollouts hold images, and the teacher reads only text. Choose one that can see.")
        with use_adapter(model, TEACHER_ADAPTER) if self._is_adapter else nullcontext(), evaluation_mode(model):
            states = self._scorer.hidden_states(model, input_ids, attention_mask, targets, images)

        def divergence(students_states: Any) -> Any:
            student = OutputLayer.of(trainer.accelerator.unwrap_model(trainer.model))
            with torch.no_grad():
                teacher = OutputLayer.of(bare)
            return reverse_kl(students_states, student, states, teacher, targets.is_real, trainer.temperature)

        return divergence


def _fits_the_students_base(teacher: Any, trainer: Any) -> bool:
    """Whether the teacher is a LoRA adapter that can lie beside the student's own, on the same weights."""
    student = trainer.model
    if not (isinstance(teacher, str | os.PathLike) and isinstance(student, PeftModel)) or is_sharded(trainer):
        return False
    base, own_base = base_model(os.fspath(teacher)), student.config.name_or_path
    if base is None or os.path.realpath(base) != os.path.realpath(own_base):
        return False
    if is_text_only(os.fspath(teacher)) and student.config.get_text_config() is not student.config:
        return False  # Its weights have other names in the student, which has towers.
    return all(
        type(config) is LoraConfig
        and config.bias == "none"
        and config.init_lora_weights in (True, False, "gaussian")  # The others, such as PiSSA, change the base.
        and not (config.modules_to_save or config.target_parameters or config.trainable_token_indices)
        and "lm_head" not in config.target_modules
        for config in (PeftConfig.from_pretrained(os.fspath(teacher)), student.active_peft_config)
    )


def _loaded(teacher: Any, trainer: Any) -> Any:
    if not isinstance(teacher, str | os.PathLike):
        return teacher.eval()
    args = trainer.args
    # The teacher takes no steps, so it needs no more bits than its passes are computed in.
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else trainer.model.dtype
    return load_model(teacher, dtype=dtype, trust_remote_code=args.trust_remote_code).requires_grad_(False).eval()
