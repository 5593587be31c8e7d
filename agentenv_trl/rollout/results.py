"""What is kept of an ended episode: its whole record for the traces, and the part that statistics need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agentenv_trl.core.content import Messages
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.task import Task


@dataclass(frozen=True)
class EpisodeRecord:
    """An ended episode, with the facts that only its player knows."""

    outcome: Outcome
    world: str
    task_id: str
    phase: str = "play"
    """`train`, `eval` or `play`."""
    step: int | None = None
    group: str | None = None
    """Equal for the rollouts of one GRPO group, across ranks."""
    prompt: Messages | None = None
    completion: Messages | None = None
    """The messages as the policy saw and wrote them. Without them, the outcome's own are stored."""
    waited: float | None = None
    """Seconds that the player spent waiting for worlds, as this episode's share of its batch."""
    tools: Sequence[dict[str, Any]] = ()
    run: str = ""
    attempt: str = ""
    """Both ids are equal across ranks. A resumed run keeps the first, and gets a new second."""
    problem: Task | None = None
    """What `Backend.problem` makes of the outcome's task. Without it, that task stands for itself."""
    rollout: int | None = None
    """Its number among its task's rollouts in an evaluation, which decides its seed."""


class Recorder(Protocol):
    """Where a suite's episodes are written."""

    folder: Path

    def __call__(self, record: EpisodeRecord) -> None: ...

    def write_step(self, step: int, figures: Mapping[str, float]) -> None: ...


class Result(NamedTuple):
    """The part of an episode that statistics need."""

    world: str
    task_id: str
    group: str | None
    ending: str
    reward: float | None
    solved: bool | None
    fault: str | None
    metrics: tuple[tuple[str, float], ...] = ()
    """The world's, as pairs, so that results can be sorted and hashed."""
    crash: str | None = None


def unscored_cause(fault: str | None, reward: float | None) -> str | None:
    """A wrapped class may give no score without any fault, and leave that to reward functions."""
    return fault or ("no_score" if reward is None else None)
