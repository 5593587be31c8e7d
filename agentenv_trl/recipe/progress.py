"""What a run shows of itself: a progress bar, a short line for each log, its trackers, and the reward plot."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback, TrackioCallback
from transformers.trainer_utils import has_length

from agentenv_trl.recipe.evaluations import describe, figures
from agentenv_trl.runs.stats import MISHAPS

_SHOWN = {
    "reward": "reward {:.3f}",
    "solve_rate": "solved {:.0%}",
    "unscored_rate": "unscored {:.1%}",
    "crash_rate": "crashed {:.1%}",
    "malformed_call_rate": "malformed {:.1%}",
    "teacher_kl": "teacher_kl {:.3f}",
    "loss": "loss {:.3f}",
    "grad_norm": "grad_norm {:.2f}",
    "world_wait_seconds": "waited {:.0f} s",
}


def step_line(step: int, steps: int, logs: Mapping[str, Any]) -> str:
    """It leaves out what did not happen, a wait of under a second, and GRPO's loss, which says nothing of progress."""
    hidden = {name for name in MISHAPS if not logs.get(name)}
    hidden |= {"loss"} if "reward" in logs else set()
    hidden |= {"world_wait_seconds"} if (logs.get("world_wait_seconds") or 0) < 1 else set()
    shown = (
        form.format(logs[name]) for name, form in _SHOWN.items() if name not in hidden and logs.get(name) is not None
    )
    return f"  step {step:>4}/{steps}  {'  '.join(shown)}"


class _Lines(TrainerCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            tqdm.write(step_line(state.global_step, state.max_steps, logs))


class _Bar(_Lines, ProgressCallback):  # type: ignore[misc]
    prediction_bar: Any

    def on_prediction_step(
        self, args: Any, state: Any, control: Any, eval_dataloader: Any = None, **kwargs: Any
    ) -> None:
        """An evaluation's bar gives way to its table. This is first called when a batch has been played already."""
        if self.prediction_bar is not None:
            self.prediction_bar.update()
        elif state.is_world_process_zero:
            total = len(eval_dataloader) if has_length(eval_dataloader) else None
            self.prediction_bar = tqdm(desc="Evaluating", total=total, initial=1, unit="batch", leave=False)


class _Evaluations(TrainerCallback):  # type: ignore[misc]
    """Prints those that `eval_strategy` asks for. The run itself prints those before and after training."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)  # A cycle would keep the model on the GPU.

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        trainer: Any = self._trainer()
        if state.is_world_process_zero and trainer.is_in_train:
            kept = figures(metrics | state.log_history[-1], trainer.evaluated)
            tqdm.write(describe(f"Evaluation at step {state.global_step}", kept))


def quieten(trainer: Any) -> None:
    """Print a line of the main metrics in place of all of them, which still reach `report_to` and the checkpoints."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ in ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback"):
            trainer.remove_callback(callback)
    trainer.add_callback(_Lines() if trainer.args.disable_tqdm else _Bar())
    trainer.add_callback(_Evaluations(trainer))


def open_trackers(trainer: Any) -> None:
    """Trackers expect `train()` to come first. Outside it, TensorBoard writes to `./runs`, and Trackio raises."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = f"{trainer.args.output_dir}/runs"  # A resumed run joins its curve there.
        elif isinstance(callback, TrackioCallback):
            trainer.args.run_name = trainer.args.run_name or trainer.args.output_dir  # Trackio resumes a run by name.
            callback.on_train_begin(trainer.args, trainer.state, trainer.control, model=trainer.model)


def close_trackers(trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback | TrackioCallback):
            callback.on_train_end(trainer.args, trainer.state, trainer.control, model=trainer.model)


def plot_rewards(history: Sequence[Mapping[str, Any]], summary: Mapping[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, label in (("reward", "reward (training)"), ("solve_rate", "solve rate (training)")):
        points = [(entry["step"], entry[name]) for entry in history if entry.get(name) is not None]
        if points:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
    evaluations = [(0, summary["before"]), (summary["steps"], summary["after"])]
    for step, kept in evaluations:
        if None not in (interval := kept["intervals"].get("solve_rate", [None])):
            axes.vlines(step, *interval, color="black", linewidth=1)
    ends = [(step, kept["solve_rate"]) for step, kept in evaluations if kept["solve_rate"] is not None]
    if ends:
        label = f"solve rate (evaluation, {summary['after']['games']} games)"
        axes.scatter(*zip(*ends, strict=True), color="black", zorder=3, label=label)
    for step, rate in ends:
        axes.annotate(f"{rate:.2f}", (step, rate), xytext=(7, -3), textcoords="offset points")
    axes.set_xlabel("GRPO step")
    axes.margins(x=0.08, y=0.15)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
