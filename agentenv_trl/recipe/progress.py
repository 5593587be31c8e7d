"""What a run shows of itself: a progress bar, a short line for each log, its trackers, and the reward plot."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback, TrackioCallback

from agentenv_trl.recipe.evaluations import describe, figures
from agentenv_trl.runs.stats import MISHAPS

_SHOWN = (
    "reward",
    "solve_rate",
    "unscored_rate",
    "crash_rate",
    "malformed_call_rate",
    "teacher_kl",
    "loss",
    "grad_norm",
    "world_wait_seconds",
)


class _Lines(TrainerCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            names = (name for name in _SHOWN if logs.get(name) is not None and (logs[name] or name not in MISHAPS))
            shown = "  ".join(f"{name} {logs[name]:.3f}" for name in names)
            tqdm.write(f"  step {state.global_step:>4}/{state.max_steps}  {shown}")


class _Bar(_Lines, ProgressCallback):  # type: ignore[misc]
    pass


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
        axes.annotate(f"{rate:.2f}", (step, rate), xytext=(0, -14), textcoords="offset points", ha="center")
    axes.set_xlabel("GRPO step")
    axes.margins(y=0.15)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
