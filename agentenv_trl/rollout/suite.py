"""A suite joins a backend, its tasks and the settings. An `AgentEnv` has one, and a mix has one for each world."""

import contextlib
import copy
import typing
from collections.abc import Iterable, Iterator
from typing import Any, Self

from agentenv_trl.chat.schemas import for_templates
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.runtime import AwaitableFuture
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.signatures import describe
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN, Toolset
from agentenv_trl.data.access import allowed_tools
from agentenv_trl.rollout.health import Health
from agentenv_trl.rollout.loop import SelfDrivenEpisode
from agentenv_trl.rollout.results import EpisodeRecord, Recorder, Result, unscored_cause
from agentenv_trl.rollout.supervisor import EpisodeSupervisor
from agentenv_trl.utils.attributes import replaced

LIMITS = ("max_turns", "offer_end_turn", "max_result_chars", "old_result_chars", "max_observation_chars")
"""The settings that decide how long a model may play and what it is shown, rather than what a world is."""


def _end_turn(world: object, response: str) -> None:
    """Give your reply to the user and end your turn. Returns the user's next message, if there is one.

    Args:
        response: Your full reply.
    """


_END_TURN = describe(_end_turn, END_TURN)


class Suite:
    episode_type: type[Episode] = Episode

    def __init__(
        self,
        backend: Backend,
        tasks: Iterable[Task],
        settings: Settings,
        stream: Iterable[Task] | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.prefix = ""
        """The world's name in a mix, which stands before its task ids."""
        self.recorder = recorder
        self.supervisor = EpisodeSupervisor(backend, settings)
        self._toolsets: dict[tuple[Any, ...], Toolset] = {}
        self.tasks = self._index(tasks)
        self.stream = stream
        """Training tasks without end. `tasks` then holds only the first of them."""

    def __getstate__(self) -> dict[str, Any]:
        # Tools do not pickle, and the backend makes them again. A stream's tasks travel in the dataset's rows.
        return {**vars(self), "_toolsets": {}, "stream": None if self.stream is None else ()}

    def renamed(self, prefix: str, recorder: Recorder | None = None) -> Self:
        """The same worlds under another name, or with another recorder. Closing either suite closes both."""
        other = copy.copy(self)
        other.prefix, other.recorder, other.stream = prefix, recorder or self.recorder, self.stream
        return other

    @contextlib.contextmanager
    def with_limits(self, **limits: Any) -> Iterator[None]:
        """Play with other `LIMITS` for a while."""
        with replaced(self.supervisor, settings=self.settings.model_copy(update=limits)), replaced(self, _toolsets={}):
            yield

    @property
    def backend(self) -> Backend:
        return self.supervisor.backend

    @property
    def settings(self) -> Settings:
        return self.supervisor.settings

    @property
    def name(self) -> str:
        return self.prefix or self.backend.name

    @property
    def is_agent(self) -> bool:
        return issubclass(self.episode_type, SelfDrivenEpisode)

    def require_world(self, use: str) -> None:
        if self.is_agent:
            raise SetupError(
                f"{self.name} is an agent, which asks a model for its turns, so it cannot be {use}. "
                "Use it with AgentGRPOTrainer, `train`, `eval` or `check`."
            )

    def _index(self, tasks: Iterable[Task]) -> dict[str, Task]:
        index: dict[str, Task] = {}
        for task in tasks:
            if task.id in index:
                raise SetupError(f"Two tasks have the id {task.id!r}. Give each its own, across all splits.")
            index[task.id] = task
            self.toolset(task)  # A bad access rule should show now, not after the model has loaded.
        if not index:
            raise SetupError(f"{self.backend.name} was given no tasks. Pass at least one.")
        return index

    def task_id(self, task: Task) -> str:
        """The task's id in a dataset's row."""
        return f"{self.prefix}/{task.id}" if self.prefix else task.id

    def owns(self, task_id: str) -> bool:
        return not self.prefix or task_id.startswith(f"{self.prefix}/")

    def task(self, task_id: str) -> Task:
        if not self.owns(task_id):
            raise SetupError(f"Task {task_id!r} is not one of {self.name}'s. Take rows from this mix's `dataset`.")
        own_id = task_id.removeprefix(f"{self.prefix}/") if self.prefix else task_id
        if own_id not in self.tasks:
            example = next(iter(self.tasks))
            raise SetupError(f"{self.backend.name} has no task {own_id!r}. Its ids look like {example!r}.")
        return self.tasks[own_id]

    def toolset(self, task: Task) -> Toolset:
        """The tools that `task` is shown and may call. Access rules never take `end_turn` away."""
        tools, needs_reply = key = self.backend.tools(task), self.backend.needs_reply(task)
        if (toolset := self._toolsets.get((key, task.role, task.access))) is None:
            names = [tool.name for tool in tools] + [END_TURN] * needs_reply
            try:
                allowed = allowed_tools(names, task.role, task.access)
            except SetupError as error:
                raise SetupError(f"Task {task.id!r}: {error}") from None
            end_turn = [_END_TURN] if needs_reply and self.settings.offer_end_turn else []
            toolset = Toolset([for_templates(tool) for tool in tools if tool.name in allowed] + end_turn)
            self._toolsets[key, task.role, task.access] = toolset
        return toolset

    def prepare(self, afresh: bool = False) -> None:
        """Call this before a model loads, and with `afresh` when training or an evaluation begins."""
        if not self.supervisor.is_closed:
            self.backend.prepare(afresh)

    def start(self, task: Task, after: AwaitableFuture[None] | None = None, can_wait: bool = False) -> Episode:
        """Begin an episode without waiting for it. Its reset starts once the teardown `after` has finished.

        With `can_wait`, the episode waits for a place on a full server or fleet, where it would otherwise fail.
        """
        if self.supervisor.is_closed:
            raise SetupError("This AgentEnv is closed. Train inside its `with` block, or make a new one.")
        self.prepare()
        return self.episode_type(self.supervisor, task, self.toolset(task), after, can_wait)

    def health(self, outcome: Outcome) -> Health:
        # Agents often raise on an untrained model's replies, which is the very thing that training mends.
        crash = outcome.crash if outcome.crash and outcome.crash.phase != "agent" else None
        return Health(self.name, self.settings.max_fault_rate, outcome.fault, crash)

    def result(self, outcome: Outcome, group: str) -> Result:
        fault = unscored_cause(outcome.fault.cause if outcome.fault else None, outcome.reward)
        task_id, metrics = self.task_id(outcome.task), tuple(outcome.metrics.items())
        ending, crash = outcome.ending.value, outcome.crash.cause if outcome.crash else None
        return Result(self.name, task_id, group, ending, outcome.reward, outcome.solved, fault, metrics, crash)

    def tools_shown(self, outcome: Outcome) -> list[dict[str, Any]]:
        return self.toolset(outcome.task).schemas

    def record(self, outcome: Outcome, **context: Any) -> None:
        """Write the episode's trace, if traces are on. `context` holds further fields of `EpisodeRecord`."""
        if self.recorder is not None:
            context |= {"tools": self.tools_shown(outcome), "problem": self.backend.problem(outcome.task)}
            self.recorder(EpisodeRecord(outcome, self.name, self.task_id(outcome.task), **context))


def declared_images(suite: Suite) -> bool:
    """Whether a task's prompt holds an image, or a method that a task can reach is declared to return one."""
    tasks = suite.tasks.values()
    toolsets = {(toolset := suite.toolset(task)).key: toolset for task in tasks}.values()
    methods: list[object] = [tool.function for toolset in toolsets for tool in toolset.values()]
    methods.append(getattr(getattr(suite.backend, "world", None), "observe", None))
    return any(task.pictures for task in tasks) or any(map(_returns_image, methods))


def _returns_image(method: object) -> bool:
    """An annotation that also allows text, such as `Image | str`, promises no image."""
    with contextlib.suppress(NameError, TypeError, AttributeError, SyntaxError):  # It may name what is not imported.
        return repr(typing.get_type_hints(method).get("return")) == "<class 'PIL.Image.Image'>"
    return False
