"""The class that TRL is handed in place of the user's. It keeps each instance as it is until its rewards are in."""

import inspect
import uuid
from collections.abc import Mapping
from typing import Any, cast

from agentenv_trl.backends.wrap.backend import ROUTE, Reservation, WrapBackend
from agentenv_trl.backends.wrap.view import Hidden, blank_subclass, read, read_failed
from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.outcome import Ending
from agentenv_trl.core.runtime import AwaitableFuture
from agentenv_trl.core.task import Task
from agentenv_trl.env.factory import BaseEnvironment, Environment, is_resetting_batch
from agentenv_trl.env.rewards import skip_faults_in_all
from agentenv_trl.rollout.suite import Suite

_FAILED = (Ending.FAULT, Ending.CRASHED)


class WrappedEnvironment(BaseEnvironment):
    """Attributes that it does not have are the instance's. Its own have long names, so as to hide none of those."""

    _agentenv_left: tuple[Episode, AwaitableFuture[None]] | None = None

    @property
    def _agentenv_backend(self) -> WrapBackend:
        return cast(WrapBackend, self._spec.suite.backend)

    @property
    def _agentenv_instance(self) -> Any:
        runtime.wait(self._playing().opened)
        return self._agentenv_reservation and self._agentenv_reservation.instance

    @classmethod
    def _bases(cls, suite: Suite) -> tuple[type, ...]:
        return cls, blank_subclass(cast(WrapBackend, suite.backend).cls)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._episode is None or self._agentenv_reservation is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r} before its first reset")
        runtime.wait(self._episode.opened)
        instance = self._agentenv_reservation.instance
        if instance is None or self._episode.ending in _FAILED:
            return read_failed(instance, name, is_unscored=self._episode.ending is Ending.FAULT)
        return read(instance, name)

    def __setattr__(self, name: str, value: Any) -> None:
        reservation = self._agentenv_reservation
        if reservation is None or not isinstance(inspect.getattr_static(type(self), name, Hidden(None)), Hidden):
            return super().__setattr__(name, value)
        runtime.wait(self._playing().opened)
        return None if reservation.instance is None else setattr(reservation.instance.target, name, value)

    @classmethod
    def _guard_rewards(cls, functions: list[Any]) -> list[Any]:
        return skip_faults_in_all(functions)

    def reset(self, /, **row: Any) -> Any:
        if self._unreported and not self._agentenv_backend.has_reward:
            self._report()  # Without a `get_reward`, this is the first sign that the last episode is over.
        return super().reset(**row)

    def _task_for(self, row: dict[str, Any]) -> Task:
        backend, in_mix = self._agentenv_backend, bool(self._spec.suite.prefix)
        task = super()._task_for({"task_id": row[ROUTE]} if ROUTE in row and not in_mix else row)
        self._leave()  # This frees the last reservation, so it must come before the new one replaces that.
        key = uuid.uuid4().hex
        self._agentenv_reservation = backend.reservations[key] = Reservation(
            _users_row(row, backend.rows[task.config["row"]], task, in_mix)
        )
        return task.model_copy(update={"config": {**task.config, "reservation": key}})

    def _leave(self) -> AwaitableFuture[None] | None:
        """Let go of the instance, which is then reused or closed."""
        backend, episode, reservation = self._agentenv_backend, self._episode, self._agentenv_reservation
        if episode is None or reservation is None:
            return None
        if self._agentenv_left is None or self._agentenv_left[0] is not episode:
            super()._leave()
            done: AwaitableFuture[None] = AwaitableFuture()
            self._agentenv_left = episode, done
            runtime.post(backend.pool.in_background, _give_back(backend, episode, reservation, done))
        # TRL's own trainers wait for each observation in turn, and would then wait for the sum of all `close` calls.
        one_by_one = backend.observes(episode.task) and not is_resetting_batch()
        closes = not backend.pool.reuse or episode.ending in _FAILED
        return None if one_by_one and closes else self._agentenv_left[1]


class ScoredEnvironment(WrappedEnvironment, Environment):
    """With a `get_reward`, and so with a reward column."""


def base_class(suite: Suite, is_sync: bool) -> type[BaseEnvironment]:
    """The class that the suite's environment classes derive from."""
    if not isinstance(suite.backend, WrapBackend):
        return Environment
    # TRL takes a reward only from a class that has `get_reward`, and `fault_reward` must reach TRL too.
    is_scored = suite.backend.has_reward or suite.settings.judge or suite.settings.fault_reward is not None
    # `DistillationTrainer` only logs a reward, but its call ends the episode, so faults are seen before it learns.
    return ScoredEnvironment if is_scored or is_sync else WrappedEnvironment


async def _give_back(
    backend: WrapBackend, episode: Episode, reservation: Reservation, done: AwaitableFuture[None]
) -> None:
    try:
        await episode.closed
        if reservation.instance is not None:
            await backend.pool.give_back(reservation.instance)
    except Exception as error:
        episode.supervisor.log.failure("failed_teardowns", backend.rule.classify(error, "close"), episode.task)
    finally:
        done.set_result(None)


def _users_row(row: dict[str, Any], original: Mapping[str, Any], task: Task, in_mix: bool) -> dict[str, Any]:
    """The row as plain TRL would pass it: with what the user did to `env.dataset` since, and without what we did."""
    ours: tuple[str, ...] = ("task_id", ROUTE, "environment") if in_mix else ("task_id", ROUTE)
    if not isinstance(original.get("prompt"), list) or row.get("prompt") == task.messages:
        ours += ("prompt",)
    # A mix fills in the columns of its other worlds with None.
    added = {key: value for key, value in row.items() if key not in ours and not (in_mix and value is None)}
    return {**original, **added}
