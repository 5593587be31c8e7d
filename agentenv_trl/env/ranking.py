"""Ranks crashed and incomplete rollouts last under TRL's own trainers, which ask for one reward at a time."""

import inspect
import math
import os
from collections.abc import Sequence
from typing import Any

from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.ranking import Standing, ranked

GET_REWARD = "GRPOTrainer.__init__.<locals>.get_reward"
"""The reward function in which `GRPOTrainer` calls each environment's `get_reward`."""
_CALLERS_SEARCHED = 6


def batch_being_scored() -> Sequence[Any] | None:
    """The environments of `GRPOTrainer`'s batch, if that trainer is asking for their rewards.

    It passes nothing to `get_reward`, so we read the caller's argument. Under another caller the other episodes may
    still be playing, and must not be ended for their scores.
    """
    frame = inspect.currentframe()
    for _ in range(_CALLERS_SEARCHED):
        if frame is None or frame.f_code.co_qualname == GET_REWARD:
            break
        frame = frame.f_back
    return frame.f_locals.get("environments") if frame and frame.f_code.co_qualname == GET_REWARD else None


class Ranker:
    """One for each world. Where a rollout's group is out of sight, the lowest rewards so far stand in for it."""

    def __init__(self) -> None:
        self._lowest: dict[Standing, float] = {}

    def see(self, outcome: Outcome) -> None:
        if outcome.reward is not None:
            self._lowest[outcome.standing] = min(outcome.reward, self._lowest.get(outcome.standing, math.inf))

    def reward(self, outcome: Outcome, batch: Sequence[Outcome] | None) -> float | None:
        """`batch` holds this process's outcomes in this world, if they are known."""
        for each in batch or ():
            self.see(each)
        if batch is None or os.environ.get("WORLD_SIZE", "1") != "1":
            others: list[tuple[Standing, float | None]] = list(self._lowest.items())
        else:
            others = [(each.standing, each.reward) for each in batch if each.task.id == outcome.task.id]
        standings, rewards = zip((outcome.standing, outcome.reward), *others, strict=True)
        return ranked(rewards, standings)[0]
