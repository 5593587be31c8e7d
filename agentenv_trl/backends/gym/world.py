"""Plays an environment with Gymnasium's interface. Each step's reward goes to the call that earned it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from agentenv_trl.backends.fleet import Fleet, FleetWorld
from agentenv_trl.core.content import as_text
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.score import Score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World

FORFEIT = "agentenv_trl.forfeit"
"""The key in a step's `info` that makes an ended game count as one that was given up."""
_DIGITS = 4
_MAX_NUMBERS = 2000
_COLOURS = ("grey", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


class GymStep(NamedTuple):
    view: str
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Mapping[str, Any] = {}


def reset(env: Any, seed: int) -> GymStep:
    return GymStep(view(env, env.reset(seed=seed)[0]))


def step(env: Any, action: Any) -> GymStep:
    observation, reward, terminated, truncated, info = env.step(action)
    return GymStep(view(env, observation), float(reward), bool(terminated), bool(truncated), info)


def view(env: Any, observation: Any) -> str:
    """The observation if it is text, else the environment's own text picture, else the observation as JSON."""
    if not isinstance(observation, str) and getattr(env, "render_mode", None) == "ansi":
        return _without_colours(env.render())
    return as_text(_rounded(observation))


def _without_colours(picture: str) -> str:
    """Gymnasium's text pictures show where the player is by a background colour alone. Brackets take its place.

    Taxi's passenger and destination are letters in other colours, so a line below the picture names those.
    """
    from rich.text import Text

    text = Text.from_ansi(picture)
    marked = {at for span in text.spans if getattr(span.style, "bgcolor", None) for at in range(span.start, span.end)}
    plain = "".join(f"[{char}]" if at in marked else char for at, char in enumerate(text.plain)).strip("\n")
    colours = [(text.plain[span.start : span.end], getattr(span.style, "color", None)) for span in text.spans]
    named = [f"{part} is {_COLOURS[colour.number % 8]}." for part, colour in colours if colour and colour.number]
    return f"{plain}\n{' '.join(named)}" if named else plain


def _rounded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.size > _MAX_NUMBERS:
        raise SetupError(
            f"An observation has {value.size:,} numbers, and the limit is {_MAX_NUMBERS:,}. "
            "Describe it in words, with `gymnasium.wrappers.TransformObservation`."
        )
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if not isinstance(value, float):
        return value
    return float(f"{value:.{_DIGITS}g}") if abs(value) < 10**_DIGITS else round(value, 0)


@functools.cache
def _warn_that_giving_up_wins() -> None:
    logger.warning(
        "This game's steps cost reward, so giving up at once wins in a group that finishes no game. "
        "Set a negative `unfinished_reward`."
    )


class GymWorld(World):
    def __init__(self, make: Any, unfinished_reward: float, has_goal: bool) -> None:
        """With `has_goal`, a last step that earns a reward has won, unless its `info` says otherwise."""
        self._make, self._unfinished_reward, self._has_goal = make, unfinished_reward, has_goal
        self._env: Any = None

    def reset(self, task: Task) -> None:
        self._env = self._make()
        self._last = reset(self._env, task.seed)

    def observe(self) -> str:
        return self._last.view

    def act(self, action: Any) -> str:
        self._last = last = self._step(action)
        self.add_reward(last.reward)
        if last.terminated or last.truncated:
            self.finish()
        return last.view

    def _step(self, action: Any) -> GymStep:
        return step(self._env, action)

    def score(self, reply: str) -> Score:
        last = self._last
        is_finished = (last.terminated or last.truncated) and not last.info.get(FORFEIT)
        if not is_finished and sum(self._context.rewards) < 0 <= self._unfinished_reward:
            _warn_that_giving_up_wins()
        # The registry's `reward_threshold` is for a mean over many games, and says nothing of one.
        success = last.info.get("is_success", last.info.get("success", last.reward > 0 if self._has_goal else None))
        solved = None if success is None else is_finished and bool(success)
        return Score(0.0 if is_finished else self._unfinished_reward, solved, reason=last.info.get("reason", ""))

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


class GymFleetWorld(GymWorld, FleetWorld):
    def __init__(self, fleet: Fleet, unfinished_reward: float, has_goal: bool) -> None:
        super().__init__(None, unfinished_reward, has_goal)
        self.fleet = fleet

    def reset(self, task: Task) -> None:  # type: ignore[override]
        self._last = self.lease.reset(task.seed).result()

    def _step(self, action: Any) -> GymStep:
        return self.lease.step(action).result()  # type: ignore[no-any-return]

    def close(self) -> None:  # type: ignore[override]
        self._release_lease()
