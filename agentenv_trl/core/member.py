"""A source as one `AgentEnv` sees it: alone, or under a name in a mix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.health import Health
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.source import Source
from agentenv_trl.core.task import Task


@dataclass(frozen=True)
class Played:
    """An ended episode, and what only its player knows. Without messages, the outcome's own stand for them."""

    outcome: Outcome
    world: str
    task_id: str
    phase: str = "play"
    """`train`, `eval` or `play`."""
    step: int | None = None
    group: str | None = None
    """Equal for the rollouts of one GRPO group, across ranks."""
    prompt: list[dict[str, Any]] | None = None
    completion: list[dict[str, Any]] | None = None
    waited: float | None = None
    """Seconds that the player spent waiting for worlds, as this episode's share of its batch."""
    tools: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True, eq=False)
class Member:
    source: Source
    prefix: str = ""
    recorder: Callable[[Played], None] | None = None

    @property
    def name(self) -> str:
        return self.prefix or self.source.backend.name

    def task_id(self, task: Task) -> str:
        return f"{self.prefix}/{task.id}" if self.prefix else task.id

    def owns(self, task_id: str) -> bool:
        return not self.prefix or task_id.startswith(f"{self.prefix}/")

    def task(self, task_id: str) -> Task:
        if not self.owns(task_id):
            raise SetupError(f"Task {task_id!r} is not one of {self.name}'s. Take rows from this mix's `dataset`.")
        return self.source.task(task_id.removeprefix(f"{self.prefix}/") if self.prefix else task_id)

    def health(self, outcome: Outcome) -> Health:
        return Health(self.name, self.source.settings.max_fault_rate, outcome.fault)

    def record(self, outcome: Outcome, **context: Any) -> None:
        if self.recorder is not None:
            tools = self.source.toolset(outcome.task).schemas
            self.recorder(Played(outcome, self.name, self.task_id(outcome.task), tools=tools, **context))
