"""Helps the user's reward functions: gives them the outcomes, and keeps failed rollouts away from them."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agentenv_trl.backends.wrap.backend import ROUTE
from agentenv_trl.backends.wrap.view import view_of
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.ranking import Standing, ranked
from agentenv_trl.env.factory import playing_in, reservation_of
from agentenv_trl.utils.trl_helpers import calls_get_reward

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
    """A reward function that never sees a failed rollout. For TRL's own `GRPOTrainer`.

    A fault gets `None`, and a crash ranks last in its group. In the function's lists, a sound rollout stands in for
    each failed one, so they keep the length of the batch.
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
    return callable(function) and not hasattr(function, "named_parameters")  # A reward model gets tokens.


class _Guard:
    """A class, not a closure, so that it pickles."""

    def __init__(self, function: RewardFunction, name: str) -> None:
        self._function, self.__name__ = function, name

    def __call__(self, **columns: Any) -> Any:
        batch = _Batch(columns)
        return batch.ranked(None if batch.columns is None else self._function(**batch.columns))


class _AsyncGuard(_Guard):
    async def __call__(self, **columns: Any) -> Any:
        batch = _Batch(columns)
        return batch.ranked(None if batch.columns is None else await self._function(**batch.columns))


class _Batch:
    def __init__(self, columns: dict[str, Any]) -> None:
        self._environments = columns.get("environments") or []  # `AsyncGRPOTrainer` passes none.
        self._outcomes = _end_all(self._environments)
        self._failed = [each is not None and each.failure is not None for each in self._outcomes]
        self.columns = _sound_columns(columns, self._failed) if self._environments else columns
        """The function's arguments, or `None` if every rollout failed."""

    def ranked(self, rewards: Any) -> Any:
        if self.columns is None:
            return [None] * len(self._failed)
        if not self._environments or len(rewards) != len(self._failed):  # TRL explains a wrong length.
            return rewards
        rewards = [None if failed else reward for failed, reward in zip(self._failed, rewards, strict=True)]
        groups: defaultdict[tuple[type, str], dict[int, Standing]] = defaultdict(dict)
        for place, (environment, outcome) in enumerate(zip(self._environments, self._outcomes, strict=True)):
            if outcome is not None:
                groups[type(environment), outcome.task.id][place] = outcome.standing
        for group in groups.values():
            its_rewards = ranked([rewards[place] for place in group], list(group.values()))
            for place, reward in zip(group, its_rewards, strict=True):
                rewards[place] = reward
        return rewards


def _sound_columns(columns: dict[str, Any], failed: list[bool]) -> dict[str, Any] | None:
    if all(failed):
        return None
    sound = failed.index(False)
    places = [sound if has_failed else place for place, has_failed in enumerate(failed)]
    columns = {
        name: [column[place] for place in places] if isinstance(column, list) and len(column) == len(places) else column
        for name, column in columns.items()
        if name != ROUTE
    }
    _unwrap(columns)
    return columns


def _unwrap(columns: dict[str, Any]) -> None:
    """Put in the user's instances, and the values of theirs that a mix had to replace with its own."""
    for place, environment in enumerate(columns["environments"]):
        reservation = reservation_of(environment)
        if reservation is not None and reservation.instance is not None:
            columns["environments"][place] = view_of(reservation.instance)
            for name in columns.keys() & reservation.row.keys() & {"task_id", "environment"}:
                columns[name][place] = reservation.row[name]
