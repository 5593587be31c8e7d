"""Finds the checkpoint to resume from, and makes a resumed run train with the settings that it was given."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.trl.checkpoints import damage_to, last_whole_checkpoint


def named_checkpoint(config: Any) -> str | None:
    named = str(config.resume_from_checkpoint)
    return None if named.lower() in ("none", "false", "true", "last", "latest") else named


def checkpoint_to_resume(config: Any, say: Callable[[str], None] = lambda text: None) -> str | None:
    """The checkpoint that was named, or else the folder's last whole one."""
    if named := named_checkpoint(config):
        if damage := damage_to(Path(named)):
            raise SetupError(
                f"{named} is not a checkpoint that can be resumed: {damage}. Name a folder such as "
                f"{config.output_dir}/checkpoint-50, or pass `true` for the last whole one."
            )
        return named
    return last_whole_checkpoint(config.output_dir, say)


class _LoadedError(Exception):
    """The trainer has read its checkpoint, and would now take a step."""


class _StopWhenLoaded(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, *args: Any, **parts: Any) -> None:
        raise _LoadedError


def load_without_training(trainer: Any, checkpoint: str) -> None:
    """Only resuming can read a sharded checkpoint, and it always takes a step, even where none is left."""
    trainer.callback_handler.callbacks.insert(0, _StopWhenLoaded())  # No other callback hears of a start.
    try:
        with contextlib.suppress(_LoadedError):
            trainer.train(resume_from_checkpoint=checkpoint)
    finally:
        trainer.remove_callback(_StopWhenLoaded)
        trainer.is_in_train = False
    trainer.load_best_if_asked()


class GivenSettings(TrainerCallback):  # type: ignore[misc]
    """A checkpoint brings back its own learning rate, optimizer settings and intervals. This puts the run's back."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not state.global_step:
            return
        state.compute_steps(args, state.max_steps)
        schedule = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])  # accelerate may wrap it
        if not isinstance(schedule, LambdaLR):
            logger.warning("With %s, a resumed run keeps its checkpoint's learning rate.", type(schedule).__name__)
            return
        groups = schedule.optimizer.param_groups
        groups[0]["weight_decay"] = args.weight_decay  # The other group holds the biases and norms, which never decay.
        for group in groups:
            group["initial_lr"] = args.learning_rate
            if "adam" in args.optim:
                group.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
        schedule.base_lrs = [args.learning_rate] * len(groups)
        # The saved rate follows the old schedule, and is 0 if that had ended. Taking the last step again sets it anew.
        schedule.last_epoch -= 1
        schedule.step()
