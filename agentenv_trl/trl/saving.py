"""Keeps a trainer's work: it saves by elapsed time and when it has to stop, and never gives up a good checkpoint.

transformers' `enable_jit_checkpoint` is no substitute. It knows only SIGTERM, waits for a step's rollouts, lets each
rank decide alone, and ends as if training had finished.
"""

import copy
import random
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from transformers import ProgressCallback, TrainerCallback
from transformers.trainer_utils import rotate_checkpoints

from agentenv_trl.core.disk import NoRoomError, writing
from agentenv_trl.core.errors import SetupError, TeacherError, logger
from agentenv_trl.core.shutdown import HeldSignals
from agentenv_trl.rollout.health import TooManyFaultsError
from agentenv_trl.trl.adapter import CheckpointAdapter
from agentenv_trl.trl.checkpoints import STATE, last_whole_checkpoint, step_of
from agentenv_trl.trl.distributed import on_any_rank, relaying
from agentenv_trl.utils.attributes import replaced

T = TypeVar("T")
_WORK_PER_SAVE = 20
"""The clock waits this many times as long as the last save took, so a slow disk costs at most a twentieth."""


class _WholeStep:
    """What the next step changes before it touches the weights: the random numbers, and adaptive sampling's record."""

    def __init__(self, state: Any, device: torch.device) -> None:
        self._state, self._records = state, copy.deepcopy(state.stateful_callbacks)
        self._generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._card = None if device.type == "cpu" else torch.get_device_module(device)
        self._cards_generator = self._card and self._card.get_rng_state()

    def restore(self) -> None:
        self._state.stateful_callbacks = self._records
        python, numpy, cpu = self._generators
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if self._card:
            self._card.set_rng_state(self._cards_generator)


class _Training(TrainerCallback):  # type: ignore[misc]
    """Follows one call of `train`. Every rank reaches each of its events."""

    def __init__(self, minutes: float, checkpoint: str | Path | None) -> None:
        self.signals = HeldSignals()
        self.checkpoint = Path(checkpoint) if checkpoint else None
        """The last one that was saved or resumed."""
        self.unsaved: _WholeStep | None = None
        """The last step, while the weights are its own and no checkpoint holds it."""
        self.by_time: Path | None = None
        """The last checkpoint, if only the clock asked for it."""
        self.began_saving = time.monotonic()
        self._seconds, self._due_at = 60 * minutes, time.monotonic() + 60 * minutes

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **parts: Any) -> None:
        # TRL's sampler shuffles anew each time that it is begun, so a resumed run would get the first epoch's order.
        for _ in range(int(state.epoch or 0)):
            next(iter(getattr(train_dataloader, "batch_sampler", None) or ()), None)

    def stop_if_signalled(self, *args: Any, **parts: Any) -> None:
        if error := on_any_rank(self.signals.error):
            self.signals.hold(error)
            raise error

    on_step_begin = on_substep_end = stop_if_signalled

    def on_pre_optimizer_step(self, *args: Any, **parts: Any) -> None:
        self.unsaved = None

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.unsaved = _WholeStep(state, args.device)

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.unsaved = self.unsaved and _WholeStep(state, args.device)  # An evaluation draws random numbers too.

    def on_save(self, *args: Any, **parts: Any) -> None:
        """This callback comes last, so a tracker's upload counts as a part of the save."""
        now = time.monotonic()
        self._due_at = now + max(self._seconds, _WORK_PER_SAVE * (now - self.began_saving))

    def is_due(self) -> bool:
        """Every rank must call this."""
        return bool(self._seconds and self.unsaved and on_any_rank(time.monotonic() >= self._due_at))


class KeepsWork(CheckpointAdapter):
    """At a signal, a teacher's outage or too many faults, it gives up the step in hand and saves the one before."""

    save_minutes: float = 0
    _training: _Training | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:  # transformers would take a torn one.
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir, logger.warning)
            if resume_from_checkpoint is None:
                raise SetupError(f"No valid checkpoint found in {self.args.output_dir}, so there is none to resume.")
        training = _Training(self.save_minutes, resume_from_checkpoint)
        with replaced(self, _training=training), training.signals, relaying(training.signals):
            self.add_callback(training)
            try:
                output = super().train(resume_from_checkpoint, *args, **kwargs)
                training.stop_if_signalled()
            except BaseException as error:
                self._end_early(training, error)
                raise
            finally:
                self.remove_callback(training)
                self.is_in_train = False
        return output

    def _stop_if_signalled(self) -> None:
        """Every rank must call this."""
        if self._training:
            self._training.stop_if_signalled()

    def _or_stop(self, work: Callable[[], T]) -> T:
        """Every rank must call this. A signal breaks into the work, so that must hold no collective call."""
        if self._training is None:
            return work()
        result = self._training.signals.unless_signalled(work)
        self._stop_if_signalled()
        return cast(T, result)

    def _end_early(self, training: _Training, error: BaseException) -> None:
        """Saving may be a collective call, so it follows only the errors that all ranks raise together."""
        signalled = training.signals.error
        if not (error is signalled or isinstance(error, TeacherError | TooManyFaultsError)):
            return
        for callback in self.callback_handler.callbacks:  # An open bar would run into the lines that follow.
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.on_train_end(self.args, self.state, self.control)
        if training.unsaved:
            if signalled and self.is_world_process_zero():
                logger.warning("Saving step %d. Another Ctrl-C stops without it.", self.state.global_step)
            training.unsaved.restore()
            self.model.zero_grad()
            self.save_checkpoint_now()
        if training.checkpoint and self.is_world_process_zero():
            (logger.warning if signalled else error.add_note)(_where_saved(training.checkpoint))

    def _after_regular_save(self) -> None:
        if (training := self._training) and training.is_due():
            self.save_checkpoint_now()
            training.by_time = training.checkpoint
            self.callback_handler.on_save(self.args, self.state, self.control)

    def _write_checkpoint(self, folder: Path, write: Callable[[], None]) -> None:
        training = self._training or _Training(0, None)
        training.began_saving = time.monotonic()
        try:
            # transformers would delete old checkpoints while other ranks are still writing the new one.
            with writing(folder), replaced(self.args, save_total_limit=None):
                if self.args.should_save:
                    (folder / STATE).unlink(missing_ok=True)  # It is written last, and marks a checkpoint as whole.
                write()
        except NoRoomError as error:
            shutil.rmtree(folder, ignore_errors=True)
            if training.checkpoint and (training.checkpoint / STATE).exists():
                error.add_note(_where_saved(training.checkpoint))
            raise
        self.accelerator.wait_for_everyone()  # A rank that failed never comes, and its launcher ends the others.
        if self.args.should_save:
            best = self.state.best_model_checkpoint
            if training.by_time and training.by_time not in (folder, best and Path(best)):
                shutil.rmtree(training.by_time, ignore_errors=True)  # With no `save_total_limit`, they would pile up.
            limit = self.args.save_total_limit
            rotate_checkpoints(str(folder.parent), save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)
        training.checkpoint, training.unsaved, training.by_time = folder, None, None


def _where_saved(checkpoint: Path) -> str:
    return f"Step {step_of(checkpoint)} is saved in {checkpoint}."
