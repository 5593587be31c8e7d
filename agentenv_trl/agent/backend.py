"""The user's agent and its options."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agentenv_trl.agent.endpoint_backend import EndpointBackend
from agentenv_trl.agent.episode import AgentSuite
from agentenv_trl.agent.running import Agent, AgentService, InWorker, OnThread
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.failures import FailureRule
from agentenv_trl.core.settings import Seconds, Settings
from agentenv_trl.core.signatures import accepts
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.workers.processes import FORKS_SAFELY, ProcessPool

AGENT_MAX_TURNS = 32
"""Each request may start a segment that reads the whole history again, so this bounds the memory of a step."""
AGENT_BUDGET = 32_768
"""By default an agent may fill the model's context, up to this many tokens. A model that loops spends all of them."""


class AgentOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run_timeout: Seconds = 600
    name: Annotated[str, Field(min_length=1)] = "Agent"
    runner: Literal["processes", "threads"] = "processes" if FORKS_SAFELY else "threads"
    runner_kwargs: dict[str, Any] | None = None


class NoWorld(World):
    """An agent keeps its own state."""


class AgentBackend(EndpointBackend):
    suite_type = AgentSuite

    def __init__(self, run: Agent, options: AgentOptions, settings: Settings, tasks: Iterable[Task]) -> None:
        if not accepts(run, ["task", "endpoint"], {}):
            raise SetupError(f"`run` must be a function `run(task, endpoint)`, not {run!r:.80}.")
        super().__init__(options.name, options.run_timeout, options.runner_kwargs)
        self.run, self.options = run, options
        self._settings, self._tasks = settings, {task.id: task for task in tasks}
        service = partial(AgentService, run, self._tasks, FailureRule(settings.faults, has_own_process=True))
        self._pool = ProcessPool(service, self._limit) if options.runner == "processes" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run, self.options, self._settings, list(self._tasks.values()))

    def definition(self) -> dict[str, Any]:
        return {"world": self.run}

    def prepare(self, afresh: bool = False) -> None:
        if self._pool is not None:
            self._pool.prepare(afresh)

    async def make(self) -> World:
        if self._pool is not None:
            return InWorker(self._pool, self._tasks)
        return OnThread(self.run, self._settings.rule, self.places)

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()
        await super().close()
