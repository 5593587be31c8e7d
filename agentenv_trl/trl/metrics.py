"""What `AgentGRPOTrainer` logs. Each metric is a list of values that TRL averages."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback

from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.health import Health
from agentenv_trl.rollout.policy import Trajectory
from agentenv_trl.rollout.source import Source
from agentenv_trl.rollout.traces import Result, TraceWriter
from agentenv_trl.trl.rollouts import Rollout

UNSCORED = "unscored_rate"
Metrics = dict[str, list[float]]


@dataclass(frozen=True)
class Summary:
    """One rollout, small enough to gather from every rank."""

    health: Health
    result: Result
    values: dict[str, float]

    @property
    def unscored(self) -> bool:
        return self.health.fault is not None and self.result.reward is None


def summarize(source: Source, rollout: Rollout, trajectory: Trajectory, group: str) -> Summary:
    outcome = trajectory.outcome
    values: dict[str, float] = {UNSCORED: outcome.fault is not None}
    world = f"/{source.prefix}" if source.prefix else ""
    if outcome.fault is None:
        malformed = outcome.ending is Ending.MALFORMED
        values |= {
            "malformed_call_rate": malformed,
            "no_call_rate": not (rollout.policy.call_turns or malformed),
            "out_of_tokens_rate": outcome.ending is Ending.TOKEN_BUDGET,
            "mistakes": sum(call.mistake for call in outcome.calls),
            "turns_answered": rollout.episode.turn,
            "turns_left_open": outcome.turns_left_open,
            "segments": len(trajectory.segments),
        }
        values |= {f"world{world}/{name}": value for name, value in outcome.metrics.items()}
    if outcome.solved is not None and outcome.reward is not None:
        values |= {"solve_rate": outcome.solved, f"solve_rate{world}": outcome.solved}
        values |= {f"reward{world}": outcome.reward} if world else {}
    return Summary(source.health(outcome), source.result(outcome, group), values)


def add_rollouts(metrics: Metrics, summaries: Sequence[Summary]) -> None:
    for summary in summaries:
        for name, value in summary.values.items():
            metrics.setdefault(name, []).append(float(value))
        if (fault := summary.health.fault) is not None:
            metrics.setdefault(f"{UNSCORED}/{fault.cause}", []).append(1.0)
    for name, values in metrics.items():
        if name.startswith(f"{UNSCORED}/"):  # It is a share of all rollouts, also of the batches without this cause.
            values += [0.0] * (len(metrics[UNSCORED]) - len(values))


class StepClock(TrainerCallback):  # type: ignore[misc]
    """Splits each training step into generation, waiting for worlds, and learning."""

    def __init__(self, train_metrics: Callable[[], Metrics]) -> None:
        self.writers: set[TraceWriter] = set()
        self._train_metrics = train_metrics
        self.on_step_begin()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started, self._seconds = time.perf_counter(), {"generation": 0.0, "waiting": 0.0}

    @contextmanager
    def not_learning(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._started += time.perf_counter() - started

    def add_batch(self, metrics: Metrics, ranks: Sequence[tuple[float, Mapping[str, float]]]) -> None:
        """Each rank gives the seconds that its batch took, and its waits. The slowest rank's figures are the step's."""
        seconds, waits = max(ranks, key=lambda rank: rank[0])
        waiting = sum(waits.values())
        figures = {"generation_seconds": seconds - waiting, "world_wait_seconds": waiting}
        for name, value in (figures | {f"world_wait_seconds/{phase}": wait for phase, wait in waits.items()}).items():
            metrics.setdefault(name, []).append(value)
        self._seconds["generation"] += seconds - waiting
        self._seconds["waiting"] += waiting

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        learning = time.perf_counter() - self._started
        self._train_metrics().setdefault("learning_seconds", []).append(learning)
        for writer in self.writers if state.is_world_process_zero else ():
            writer.write_step(state.global_step - 1, {**self._seconds, "learning": learning})
