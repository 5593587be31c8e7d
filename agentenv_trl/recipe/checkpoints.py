"""Finds the checkpoint to resume from, and makes a resumed run train with the settings that it was given."""

import contextlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from agentenv_trl.core.errors import SetupError, logger

STATE = "trainer_state.json"


def checkpoint_to_resume(config: Any, say: Callable[[str], None] = lambda text: None) -> str | None:
    """The checkpoint that was named, or else the folder's last whole one."""
    named = str(config.resume_from_checkpoint)
    if named.lower() not in ("none", "false", "true", "last", "latest"):
        if damage := _damage(Path(named)):
            raise SetupError(
                f"{named} is not a checkpoint that can be resumed: {damage}. Name a folder such as "
                f"{config.output_dir}/checkpoint-50, or pass `true` for the last whole one."
            )
        return named
    folders = Path(config.output_dir).glob("checkpoint-*")
    steps = {int(end): folder for folder in folders if (end := folder.name.rpartition("-")[2]).isdecimal()}
    for step in sorted(steps, reverse=True):
        if not (damage := _damage(steps[step])):
            return str(steps[step])
        say(f"Passing over {steps[step]}: {damage}.")
    return None


def step_of(checkpoint: str | Path) -> int:
    return int(json.loads(Path(checkpoint, STATE).read_bytes())["global_step"])


def _damage(checkpoint: Path) -> str | None:
    """A kill tears the file that was being written. A full disk or an unfinished copy can tear any of them."""
    try:
        step_of(checkpoint)
    except (OSError, ValueError, LookupError, TypeError):
        return f"{STATE} is missing or cut short"
    weights = ("*.safetensors", "*_model*.bin", "*/")  # FSDP and DeepSpeed keep their shards in folders
    if not any(any(checkpoint.glob(pattern)) for pattern in weights):
        return "it has no weights"
    return next((f"{file.name} is cut short" for file in sorted(checkpoint.iterdir()) if not _is_whole(file)), None)


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")  # This compares the header with the file's size.
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, OSError, ValueError):
        return False
    return file.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(file)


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
