"""What `AgentGRPOTrainer` logs. Each metric is a list of values, one for each rollout, that TRL averages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.rollout.health import Health
from agentenv_trl.rollout.source import Source
from agentenv_trl.trl.batch import Seat

UNSCORED = "unscored_rate"


@dataclass(frozen=True)
class Summary:
    """One rollout, small enough to gather from every rank."""

    health: Health
    unscored: bool
    values: dict[str, float]


def summarize(seat: Seat, source: Source, outcome: Outcome) -> Summary:
    values: dict[str, float] = {UNSCORED: outcome.fault is not None}
    world = f"/{source.prefix}" if source.prefix else ""
    if outcome.fault is None:
        malformed = outcome.ending is Ending.MALFORMED
        values |= {
            "malformed_call_rate": malformed,
            "no_call_rate": not (seat.called or malformed),
            "out_of_tokens_rate": outcome.ending is Ending.TOKEN_BUDGET,
            "mistakes": sum(call.mistake for call in outcome.calls),
            "turns_left_open": outcome.turns_left_open,
        }
        values |= {f"world{world}/{name}": value for name, value in outcome.metrics.items()}
    if outcome.solved is not None and outcome.reward is not None:
        values |= {"solve_rate": outcome.solved, f"solve_rate{world}": outcome.solved}
        values |= {f"reward{world}": outcome.reward} if world else {}
    return Summary(source.health(outcome), outcome.fault is not None and outcome.reward is None, values)


def add_to(metrics: dict[str, list[float]], summaries: Sequence[Summary], waits: Sequence[Mapping[str, float]]) -> None:
    """Add a batch of all ranks. The slowest rank's wait is the step's."""
    for summary in summaries:
        for name, value in summary.values.items():
            metrics.setdefault(name, []).append(float(value))
        if (fault := summary.health.fault) is not None:
            metrics.setdefault(f"{UNSCORED}/{fault.cause}", []).append(1.0)
    for name, values in metrics.items():
        if name.startswith(f"{UNSCORED}/"):  # a share of all rollouts, also of the batches without this cause
            values += [0.0] * (len(metrics[UNSCORED]) - len(values))
    slowest = max(waits, key=lambda wait: sum(wait.values()))
    metrics.setdefault("world_wait_seconds", []).append(sum(slowest.values()))
    for phase, seconds in slowest.items():
        metrics.setdefault(f"world_wait_seconds/{phase}", []).append(seconds)
