"""What `AgentGRPOTrainer` logs. Each metric is a list of values that TRL averages."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from transformers import TrainerCallback

from agentenv_trl.core.outcome import Ending
from agentenv_trl.core.ranking import Standing
from agentenv_trl.rollout.health import FaultMonitor, Health
from agentenv_trl.rollout.results import Recorder, Result
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.stats import solvable_worlds
from agentenv_trl.runs.trace_writer import TEACHER_KL, new_id
from agentenv_trl.trl.adapter import Metrics
from agentenv_trl.trl.distillation.loss import DIVERGENCE
from agentenv_trl.trl.rollouts import Rollout, group_size

_RUN_KEY = "agentenv_trl.run"
UNSCORED, CRASHED = "unscored_rate", "crash_rate"


class Timing(NamedTuple):
    """How long one rank took to play its batch, and how much of that it waited for worlds."""

    seconds: float
    waits: Mapping[str, float]


class RolloutSummary(NamedTuple):
    """One rollout, small enough to gather from every rank."""

    health: Health
    result: Result
    standing: Standing
    values: dict[str, float]


def _summarize(suite: Suite, rollout: Rollout, group: str) -> RolloutSummary:
    outcome = rollout.played.outcome
    values: dict[str, float] = {UNSCORED: outcome.fault is not None}
    world = f"/{suite.prefix}" if suite.prefix else ""
    if outcome.fault is None:
        malformed = outcome.ending is Ending.MALFORMED
        values |= {
            "malformed_call_rate": malformed,
            "no_call_rate": not (rollout.policy.call_turns or malformed),
            "out_of_tokens_rate": outcome.ending is Ending.TOKEN_BUDGET,
            "mistakes": sum(call.mistake for call in outcome.calls),
            "turns_answered": rollout.episode.turn,
            "turns_left_open": outcome.turns_left_open,
            "segments": len(rollout.played.segments),
            CRASHED: outcome.crash is not None,
        }
        if outcome.crash is not None:
            values[f"{CRASHED}/{outcome.crash.cause}"] = 1
        values |= {f"world{world}/{name}": value for name, value in outcome.metrics.items()}
    if outcome.fault is None and outcome.reward is not None:
        values |= dict.fromkeys(("solve_rate", f"solve_rate{world}"), bool(outcome.solved))
        values |= {f"reward{world}": outcome.reward} if world else {}
    return RolloutSummary(suite.health(outcome), suite.result(outcome, group), outcome.standing, values)


def _add_rollouts(metrics: Metrics, summaries: Iterable[RolloutSummary], solvable: set[str]) -> None:
    for summary in summaries:
        for name, value in summary.values.items():
            if summary.result.world in solvable or not name.startswith("solve_rate"):
                metrics[name].append(float(value))
        if (fault := summary.health.fault) is not None:
            metrics[f"{UNSCORED}/{fault.cause}"].append(1.0)
    for name, values in metrics.items():
        total, has_cause, _ = name.partition("/")
        if has_cause and total in (UNSCORED, CRASHED):  # It is a share of the rollouts without this cause too.
            values += [0.0] * (len(metrics[total]) - len(values))


def _shared_id() -> str:
    """Every rank takes the first one's."""
    return str(gather_object([new_id()])[0])


class RunLog(TrainerCallback):  # type: ignore[misc]
    """Turns each batch into metrics and traces, stops a run that faults too often, and times each training step."""

    def __init__(self, train_metrics: Metrics) -> None:
        self.evaluated: list[Result] = []
        self._train_metrics = train_metrics
        self._monitor = FaultMonitor()
        self._writers: set[Recorder] = set()
        self._solvable: set[str] = set()
        self._batches = 0
        self._run = self._attempt = _shared_id()
        self._has_trained = False
        self.on_step_begin()

    def add_batch(
        self, trainer: Any, rollouts: Sequence[Rollout], timing: Timing, metrics: Metrics
    ) -> dict[int, RolloutSummary]:
        """Gather every rank's outcomes, so that all log the same and stop together. Returns them by row."""
        mine = self._record(trainer, rollouts, waited=sum(timing.waits.values()) / len(rollouts))
        by_rank, timings = zip(*gather_object([(mine, timing)]), strict=True)
        summaries = {row: summary for rank in by_rank for row, summary in rank.items()}
        self._solvable |= solvable_worlds(summary.result for summary in summaries.values())
        _add_rollouts(metrics, summaries.values(), self._solvable)
        self._add_seconds(metrics, max(timings, key=lambda each: each.seconds))
        self.evaluated += [summary.result for summary in summaries.values() if not trainer.model.training]
        self._monitor.check([summary.health for summary in summaries.values()])
        self._batches += 1
        return summaries

    def _record(self, trainer: Any, rollouts: Sequence[Rollout], waited: float) -> dict[int, RolloutSummary]:
        """Write this rank's traces, and return its summaries by row. A plain TRL class has neither."""
        phase, step = "train" if trainer.model.training else "eval", trainer.state.global_step
        saved = trainer.state.stateful_callbacks  # A checkpoint carries the run's id to the next attempt.
        self._run = saved[_RUN_KEY] = trainer.run_id or saved.get(_RUN_KEY, self._run)
        ids, summaries = {"run": self._run, "attempt": self._attempt}, {}
        for rollout in rollouts:
            if (suite := rollout.suite) is None:
                continue
            played, group = rollout.played, f"{step}-{self._batches}-{rollout.row // group_size(trainer)}"
            summaries[rollout.row] = _summarize(suite, rollout, group)
            if suite.recorder is not None and not trainer.off_the_record:
                messages = {"prompt": played.prompt, "completion": played.completion}
                suite.record(played.outcome, phase=phase, step=step, group=group, waited=waited, **messages, **ids)
                self._writers.add(suite.recorder)
        return summaries

    def _add_seconds(self, metrics: Metrics, slowest: Timing) -> None:
        waiting = sum(slowest.waits.values())
        metrics["generation_seconds"].append(slowest.seconds - waiting)
        metrics["world_wait_seconds"].append(waiting)
        for phase, seconds in slowest.waits.items():
            metrics[f"world_wait_seconds/{phase}"].append(seconds)
        self._seconds["generation"] += slowest.seconds - waiting
        self._seconds["waiting"] += waiting

    @contextmanager
    def not_learning(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._started += time.perf_counter() - started

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._has_trained:
            self._run = self._attempt = _shared_id()
        self._has_trained = True

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started, self._seconds = time.perf_counter(), {"generation": 0.0, "waiting": 0.0}
        self._earlier_divergences = len(self._train_metrics.get(DIVERGENCE, ()))  # They pile up until the next log.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        learning = time.perf_counter() - self._started
        self._train_metrics["learning_seconds"].append(learning)
        figures = {**self._seconds, "learning": learning}
        if divergences := self._train_metrics.get(DIVERGENCE, [])[self._earlier_divergences :]:
            figures[TEACHER_KL] = fmean(divergences)
        for writer in self._writers if state.is_world_process_zero else ():
            writer.write_step(state.global_step - 1, figures)
