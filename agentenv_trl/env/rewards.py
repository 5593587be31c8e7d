"""Helps the user's reward functions: gives them the outcomes, and keeps faulted rollouts away from them."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agentenv_trl.backends.wrap.backend import ROUTE
from agentenv_trl.backends.wrap.view import View
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.env.factory import BaseEnvironment, playing_in

RewardFunction = Callable[..., Any]


def outcomes_of(environments: Sequence[object]) -> list[Outcome]:
    """For a reward function: each rollout's `Outcome`, with its task, its calls and the world's score."""
    outcomes = _end_all(environments)
    if None in outcomes:
        raise SetupError(
            "outcomes_of takes the `environments` that a reward function gets, and they must come from `env.factory`. "
            "With a plain or wrapped TRL class, read the instances' own attributes."
        )
    return [outcome for outcome in outcomes if outcome is not None]


def _end_all(environments: Sequence[object]) -> list[Outcome | None]:
    """All scores are asked for first, so that they are worked out at once."""
    scoring = [playing[1].end() if (playing := playing_in(each)) else None for each in environments]
    return [None if future is None else runtime.wait(future) for future in scoring]


def skip_faults(function: RewardFunction) -> RewardFunction:
    """A reward function that never sees a faulted rollout, and gives it `None`. For TRL's own `GRPOTrainer`.

    In its lists, a sound rollout stands in for each faulted one, so they keep the length of the batch.
    """
    if not _is_function(function):
        raise SetupError(f"skip_faults takes one reward function, not {function!r:.80}. Apply it to each in a list.")
    if isinstance(function, _Guard):
        return function
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
    return (_AsyncGuard if is_async else _Guard)(function, getattr(inner, "__name__", type(inner).__name__))


def skip_faults_in_all(functions: Sequence[Any]) -> list[Any]:
    """A trainer's reward functions, of which the user's own now skip faults."""
    return [skip_faults(each) if _is_function(each) and not calls_get_reward(each) else each for each in functions]


def _is_function(function: object) -> bool:
    return callable(function) and not hasattr(function, "named_parameters")  # TRL feeds a reward model tokens


def calls_get_reward(function: RewardFunction) -> bool:
    return getattr(function, "__qualname__", "") == "GRPOTrainer.__init__.<locals>.get_reward"


class _Guard:
    """A class, not a closure, so that it pickles."""

    def __init__(self, function: RewardFunction, name: str) -> None:
        self._function, self.__name__ = function, name

    def __call__(self, **columns: Any) -> Any:
        faulted, columns = _sound_columns(columns)
        return _without(faulted, None if columns is None else self._function(**columns))


class _AsyncGuard(_Guard):
    async def __call__(self, **columns: Any) -> Any:
        faulted, columns = _sound_columns(columns)
        return _without(faulted, None if columns is None else await self._function(**columns))


def _without(faulted: list[bool], rewards: Any) -> Any:
    if rewards is None and faulted and all(faulted):
        return [None] * len(faulted)
    if not any(faulted) or len(rewards) != len(faulted):  # TRL explains a wrong length
        return rewards
    return [None if fault else reward for fault, reward in zip(faulted, rewards, strict=True)]


def _sound_columns(columns: dict[str, Any]) -> tuple[list[bool], Any]:
    """Which rollouts faulted, and the function's arguments: `None` if they all did."""
    environments = columns.get("environments")
    if not environments:  # AsyncGRPOTrainer passes none
        return [], columns
    faulted = [outcome is not None and outcome.fault is not None for outcome in _end_all(environments)]
    if all(faulted):
        return faulted, None
    sound = faulted.index(False)
    places = [sound if fault else place for place, fault in enumerate(faulted)]
    columns = {
        name: [column[place] for place in places] if isinstance(column, list) and len(column) == len(places) else column
        for name, column in columns.items()
        if name != ROUTE
    }
    _unwrap(columns)
    return faulted, columns


def _unwrap(columns: dict[str, Any]) -> None:
    """Put in the user's instances, and the values of theirs that a mix had to replace with its own."""
    for place, environment in enumerate(columns["environments"]):
        hold = getattr(environment, "_agentenv_hold", None) if isinstance(environment, BaseEnvironment) else None
        if hold is not None and hold.instance is not None:
            columns["environments"][place] = View(hold.instance)
            for name in columns.keys() & hold.row.keys() & {"task_id", "environment"}:
                columns[name][place] = hold.row[name]
