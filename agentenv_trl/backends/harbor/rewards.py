"""Reads the reward that a task's tests have written."""

import json
import math
from collections.abc import Mapping

from agentenv_trl.core.errors import CrashError
from agentenv_trl.core.score import Score

RewardChoice = str | dict[str, float] | None
"""One of the names in `reward.json`, or the weights of several."""


def score_of(files: Mapping[str, bytes], choice: RewardChoice, printed: str) -> Score:
    """`files` are those in /logs/verifier, and `printed` is the tests' output."""
    written = [_parsed(files, name) for name in ("reward.json", "reward.txt") if name in files]
    if not written or not (rewards := written[0]):
        raise CrashError(f"the tests wrote no reward to /logs/verifier. They printed: {printed[-1000:]}", "no_reward")
    main = next(iter(rewards)) if len(rewards) == 1 and not choice else "reward"
    if len(written) == 2 and main in rewards:
        # Harbor reads only the JSON if there are both, so code under test could outbid the tests by writing one.
        rewards[main] = min(rewards[main], written[1]["reward"])
    choice = choice or main
    weights = {choice: 1.0} if isinstance(choice, str) else choice
    if missing := [name for name in weights if name not in rewards]:
        raise CrashError(
            f"the tests gave {list(rewards)!s:.300}, and no {missing[0]!r}. "
            "Choose one with reward='NAME', or weigh them with reward={'NAME': 0.5, ...}.",
            "no_reward",
        )
    metrics = {name: value for name, value in rewards.items() if name != "reward"}
    return Score(math.fsum(weight * rewards[name] for name, weight in weights.items()), metrics=metrics, reason=printed)


def _parsed(files: Mapping[str, bytes], name: str) -> dict[str, float]:
    try:
        given = json.loads(files[name]) if name.endswith(".json") else {"reward": float(files[name])}
        if all(isinstance(value, int | float) and math.isfinite(value) for value in given.values()):
            return {key: float(value) for key, value in given.items()}
    except (ValueError, AttributeError, OverflowError, RecursionError):
        pass
    wanted = "an object of finite numbers" if name.endswith(".json") else "a finite number"
    raise CrashError(f"{name} must hold {wanted}, not {files[name][:100].decode(errors='replace')!r}", "invalid_score")
