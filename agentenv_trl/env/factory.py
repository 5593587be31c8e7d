"""The classes that TRL is handed, one for each toolset. An instance plays one episode after another.

TRL offers the model every public function of the class as a tool. All other methods therefore start with an
underscore, and other modules reach them through the functions at the end of this one.
"""

import copyreg
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, cast

from agentenv_trl.backends.wrap.backend import Reservation
from agentenv_trl.backends.wrap.view import quiet_subclass
from agentenv_trl.chat.messages import as_blocks, without_optional
from agentenv_trl.chat.schemas import difference
from agentenv_trl.core import runtime
from agentenv_trl.core.content import joined
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Outcome, prompt_suffix
from agentenv_trl.core.runtime import AwaitableFuture
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN, Tool, Toolset
from agentenv_trl.env.batches import BatchCounter
from agentenv_trl.rollout.health import raise_if_fatal
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.utils.trl_helpers import batch_being_scored, check_get_reward

STREAMED_TASK = "streamed_task"
"""The column in which a stream's row carries its whole task, so that nothing else has to remember it."""

_batch_can_wait: ContextVar[bool | None] = ContextVar("batch_can_wait", default=None)


@contextmanager
def resetting_batch(can_wait: bool | None) -> Iterator[None]:
    """Tell the environments that `AgentGRPOTrainer` is resetting them, or, with `None`, that it no longer is.

    That trainer waits for observations and watches for faults itself, so `reset` only has to start the episode.
    """
    token = _batch_can_wait.set(can_wait)
    try:
        yield
    finally:
        _batch_can_wait.reset(token)


def is_resetting_batch() -> bool:
    return _batch_can_wait.get() is not None


@dataclass(frozen=True)
class ClassSpec:
    """All that it takes to build an environment class, here or in another process."""

    name: str
    suite: Suite
    sample: Task
    """Any task that has this class's toolset."""
    counter: BatchCounter
    base: "type[BaseEnvironment]"
    is_sync: bool
    """Whether a tool returns its result, as `DistillationTrainer` requires, or has to be awaited."""
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)


class BoundTool(dict[str, Any]):
    """A tool's exact schema, which chat templates render as it is, that can also be called like a method."""

    def __init__(self, environment: "BaseEnvironment", tool: Tool) -> None:
        super().__init__(tool.schema)
        self._environment = environment
        self.__name__ = tool.name

    def _start(self, arguments: dict[str, Any]) -> AwaitableFuture[str]:
        return self._environment._playing().call(self.__name__, arguments)


class SyncTool(BoundTool):
    def __call__(self, /, **arguments: Any) -> Any:
        return _for_trl(runtime.wait(self._start(arguments)))


class AsyncTool(BoundTool):
    async def __call__(self, /, **arguments: Any) -> Any:
        return _for_trl(await self._start(arguments))

    # With these, `inspect.iscoroutinefunction` says yes, and TRL runs the calls of a whole batch together.
    __code__ = __call__.__code__
    __defaults__ = __kwdefaults__ = None
    __annotations__ = {}


def _for_trl(text: str) -> Any:
    """TRL's own trainers take images as blocks. They do not say whether their model can see the optional ones."""
    return as_blocks(without_optional(text))


class BaseEnvironment:
    """TRL keeps these in a pool and resets them again and again. Each reset starts a new episode."""

    _spec: ClassVar[ClassSpec]
    _toolset: ClassVar[Toolset]
    _episode: Episode | None = None
    _unreported = False
    _is_ranked_by_trainer = False
    _agentenv_reservation: Reservation | None = None
    """Only a wrapped class has one."""

    def __init__(self) -> None:
        check_get_reward()  # TRL's trainers make an instance as they start, which is the time to stop them.
        for name, tool in self._toolset.items():
            if getattr(getattr(type(self), name), "_stands_for_tool", False):  # A subclass may have replaced it.
                setattr(self, name, (SyncTool if self._spec.is_sync else AsyncTool)(self, tool))

    def reset(self, /, **row: Any) -> Any:
        """Start the row's task. This waits only for a world that has `observe()`."""
        suite = self._spec.suite
        task = self._task_for(row)
        if not is_resetting_batch():
            suite.require_world("played by TRL's own trainers")
        if not is_resetting_batch() and suite.backend.needs_reply(task) and END_TURN not in self._toolset:
            raise SetupError(
                f"{suite.name} needs the model's reply, and TRL's own trainers pass none on. Use AgentGRPOTrainer, "
                "or give the model a tool to reply with: `offer_end_turn=True`."
            )
        self._episode = episode = suite.start(task, self._leave(), can_wait=bool(_batch_can_wait.get()))
        self._is_ranked_by_trainer = is_resetting_batch()
        if is_resetting_batch():
            return None
        if suite.settings.judge is not None and END_TURN not in self._toolset:
            suite.supervisor.log.hidden_reply()
        if not self._unreported:
            self._unreported = True
            self._spec.counter.started()
        # TRL has the row's prompt, which holds only the labels of the task's images, so they follow it.
        if not suite.backend.observes(task):
            return _for_trl(joined(task.pictures.values())) or None
        observation = runtime.wait(episode.opened)
        if episode.over:
            raise_if_fatal([runtime.wait(episode.outcome).fault])
        return _for_trl(joined([*task.pictures.values(), prompt_suffix(task, observation)], "")) or None

    @classmethod
    def _bases(cls, suite: Suite) -> tuple[type, ...]:
        """The bases of the suite's classes. A wrapped class adds the user's."""
        return (cls,)

    @classmethod
    def _guard_rewards(cls, functions: list[Any]) -> list[Any]:
        """A wrapped class overrides this, to keep its failed instances away from the reward functions."""
        return functions

    def _task_for(self, row: dict[str, Any]) -> Task:
        if "task_id" not in row:
            raise SetupError(
                "A row has no `task_id`. Pass `train_dataset=env.dataset`, and keep `remove_unused_columns=False`."
            )
        suite = self._spec.suite
        task = task_in_row(suite, row)
        toolset = suite.toolset(task)
        if toolset.key != self._toolset.key:
            raise SetupError(
                f"Task {row['task_id']!r} offers other tools than the model is shown by {self._spec.name} "
                f"({difference(toolset, self._toolset)}). Keep the `environment` column of `env.dataset` as it is."
            )
        return task

    def _leave(self) -> AwaitableFuture[None] | None:
        """Abort the last episode if it is still open, and return its teardown."""
        if self._episode is None:
            return None
        return self._episode.closed if self._episode.over else self._episode.abort()

    def _playing(self) -> Episode:
        if self._episode is None:
            raise SetupError("No episode has begun. Call `reset(**row)` with a row of `env.dataset` first.")
        return self._episode

    def _report(self) -> Outcome:
        """End the episode and wait for its score. Under TRL's own trainers, this is where faults are watched."""
        outcome = runtime.wait(self._playing().end())
        if self._unreported:
            self._unreported = False
            suite, counter = self._spec.suite, self._spec.counter
            suite.record(outcome, phase="train", step=counter.batches)
            counter.ended(suite.health(outcome))
            raise_if_fatal([outcome.fault])
            if outcome.fault is not None and self._spec.is_sync:
                counter.warn_of_distilled_fault(suite.name)
        return outcome


class Environment(BaseEnvironment):
    def get_reward(self) -> float | None:
        """The score as training uses it, or `fault_reward` after a fault. This never waits for the teardown."""
        outcome = self._report()
        if self._is_ranked_by_trainer:
            return outcome.reward
        suite = self._spec.suite

        def batch() -> list[Episode]:
            playing = filter(None, map(playing_in, batch_being_scored() or ()))
            return [episode for its_suite, episode in playing if its_suite is suite]

        return self._spec.counter.rankers[suite.name].reward(self._playing(), outcome, batch)


@cache
def _metaclass(base: type) -> type:
    """A metaclass is the only hook that pickle offers for a class made at run time."""
    metaclass = type("EnvironmentType", (base,), {})
    copyreg.pickle(metaclass, _reduce)
    return metaclass


_classes: "weakref.WeakValueDictionary[str, type[BaseEnvironment]]" = weakref.WeakValueDictionary()


def environment_class(spec: ClassSpec) -> type[BaseEnvironment]:
    if (cls := _classes.get(spec.uid)) is None:
        toolset = spec.suite.toolset(spec.sample)
        namespace = {name: _method(tool, spec.is_sync) for name, tool in toolset.items()}
        bases = spec.base._bases(spec.suite)
        members = {**namespace, "_spec": spec, "_toolset": toolset}
        cls = _classes[spec.uid] = quiet_subclass(_metaclass(type(bases[-1])), spec.name, bases, members)
    return cls


def _method(tool: Tool, is_sync: bool) -> Callable[..., Any]:
    """TRL takes the names of tools from the class, and the tools themselves from the instance."""

    def sync_method(self: BaseEnvironment, /, **arguments: Any) -> Any:
        return SyncTool(self, tool)(**arguments)

    async def async_method(self: BaseEnvironment, /, **arguments: Any) -> Any:
        return await AsyncTool(self, tool)(**arguments)

    method: Callable[..., Any] = sync_method if is_sync else async_method
    method.__name__ = method.__qualname__ = tool.name
    method.__doc__ = tool.description
    method._stands_for_tool = True  # type: ignore[attr-defined]
    return method


def _reduce(cls: Any) -> Any:
    # A user's subclass is found by its name, like any other class.
    return (environment_class, (cls._spec,)) if "_spec" in vars(cls) else cls.__qualname__


def task_in_row(suite: Suite, row: dict[str, Any]) -> Task:
    is_streamed = suite.stream is not None and row.get(STREAMED_TASK)
    return cast(Task, pickle.loads(row[STREAMED_TASK])) if is_streamed else suite.task(row["task_id"])


def playing_in(environment: object) -> tuple[Suite, Episode] | None:
    """The suite and the episode of an environment that has been reset, or `None` for a plain TRL class."""
    return (environment._spec.suite, environment._playing()) if isinstance(environment, BaseEnvironment) else None


def reservation_of(environment: object) -> Reservation | None:
    return environment._agentenv_reservation if isinstance(environment, BaseEnvironment) else None


def suite_of(factory: object) -> Suite | None:
    return factory._spec.suite if isinstance(factory, type) and issubclass(factory, BaseEnvironment) else None


def leave(environment: object) -> None:
    if isinstance(environment, BaseEnvironment):
        environment._leave()


def guard_rewards(factory: object, functions: list[Any]) -> list[Any]:
    return cast("type[BaseEnvironment]", factory)._guard_rewards(functions) if suite_of(factory) else functions
