"""Within a group, breaking things and walking away never earn more than playing on and losing."""

import math
from collections.abc import Sequence
from enum import StrEnum


class Standing(StrEnum):
    """How a rollout's reward may compare with the others of its group."""

    COMPLETE = "complete"
    CUT_OFF = "cut_off"  # a limit on tokens, calls or turns ended its game while the model was still playing
    INCOMPLETE = "incomplete"  # the model left its game, or a part of its reward is missing
    CRASHED = "crashed"
    UNSCORED = "unscored"


def ranked(rewards: Sequence[float | None], standings: Sequence[Standing]) -> list[float | None]:
    """One group's rewards, as training uses them.

    An incomplete rollout gets at most the worst complete one's reward, and a crashed one at most the worst of all.
    A reward that is missing or not finite, in some rollouts only, counts as 0, or as the worst if that is lower.
    """
    finite = [reward if reward is not None and math.isfinite(reward) else None for reward in rewards]
    rollouts = list(zip(finite, standings, strict=True))
    given = [reward for reward, standing in rollouts if reward is not None and standing is not Standing.UNSCORED]
    if not given:
        return finite
    missing = min(0.0, *given)
    scored = [
        (missing if reward is None else reward, standing)
        for reward, standing in rollouts
        if standing is not Standing.UNSCORED
    ]
    complete = [reward for reward, standing in scored if standing is Standing.COMPLETE]
    ceilings = {
        Standing.INCOMPLETE: min(complete, default=math.inf),
        Standing.CRASHED: min(reward for reward, _ in scored),
    }
    limited = (min(reward, ceilings.get(standing, math.inf)) for reward, standing in scored)
    return [reward if standing is Standing.UNSCORED else next(limited) for reward, standing in rollouts]
