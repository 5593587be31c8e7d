"""What a world scores, and the check that makes it fit for training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from agentenv_trl.core.content import shorten
from agentenv_trl.core.errors import MAX_MESSAGE_CHARS, CrashError

MAX_REWARD = 1e15
"""Larger rewards are clamped: TRL squares them in float32, where they would overflow."""


class _NoScore(Enum):  # A member of an enum is still itself after it has been sent to another process.
    NO_SCORE = auto()


NO_SCORE: Any = _NoScore.NO_SCORE
"""What a backend's world scores when the reward is left to a judge or to the trainer's reward functions."""


@dataclass(frozen=True)
class Score:
    """Without `solved`, a reward from 1 counts as solved. `metrics` are averaged, and `reason` goes into traces."""

    reward: float
    solved: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    reason: str = ""


def checked_score(value: Any, earned: float = 0.0, defines_solved: bool = True) -> Score:
    """What `World.score` returned, as plain numbers. `earned` is what its turns earned.

    Without `defines_solved`, no reward implies a solve, so `solved` may stay `None`.
    """
    score = value if isinstance(value, Score) else Score(value)
    reward = checked_reward(score.reward)
    metrics = {str(name): _number(number, f"metric {name!r}") for name, number in score.metrics.items()}
    implied = reward >= 1 if defines_solved else None
    solved = implied if score.solved is None else bool(score.solved)
    # A NaN metric means "does not apply to this episode".
    finite = {name: number for name, number in metrics.items() if math.isfinite(number)}
    return Score(_clamped(reward + earned), solved, finite, shorten(str(score.reason or ""), MAX_MESSAGE_CHARS))


def checked_reward(value: Any) -> float:
    if not math.isfinite(reward := _number(value, "score")):
        raise CrashError(f"the score is {reward}; it must be a finite number", "invalid_score")
    return _clamped(reward)


def _clamped(number: float) -> float:
    return max(-MAX_REWARD, min(MAX_REWARD, number))


def _number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise CrashError(f"the {what} is {value!r:.80}; it must be a number", "invalid_score")
    return float(_clamped(value) if isinstance(value, int) else value)
