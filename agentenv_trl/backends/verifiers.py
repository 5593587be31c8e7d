"""A taskset of the package `verifiers`, played as an agent: its own code runs each episode, against our endpoint.

The taskset is loaded once, in the trainer. Workers are forked from there, so no episode pays for the import.
"""

import asyncio
import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from agentenv_trl.agent.backend import AgentBackend
from agentenv_trl.agent.endpoint import Endpoint
from agentenv_trl.core.errors import CrashError, SetupError
from agentenv_trl.core.runtime import LoopThread
from agentenv_trl.core.score import Score
from agentenv_trl.core.task import Task
from agentenv_trl.utils.extras import require

HELD_OUT = 200
"""How many of an endless taskset's first tasks are kept for evaluation."""
_NO_DEADLINE = 24 * 3600
"""verifiers' deadline for a rollout also counts its waits for the policy, so `run_timeout` takes its place."""
_servers_loop = LoopThread("agentenv-verifiers")

Table = Mapping[str, Any]


def _or_its(key: str) -> BeforeValidator:
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given)


class TasksetOptions(BaseModel):
    taskset: Annotated[str, Field(min_length=1)]
    config: Table | None
    eval_config: Table | None
    env_config: Table | None
    harness: Annotated[Table | None, _or_its("id")]
    runtime: Annotated[Table | None, _or_its("type")]


class Taskset:
    """It is the agent's `run`. `env_config` is verifiers' `[env]` table, with the taskset's `id` and settings."""

    def __init__(self, options: TasksetOptions) -> None:
        require("verifiers", "verifiers")
        self.name = options.taskset
        table = {**(options.env_config or {}), "taskset": {**(options.config or {}), "id": self.name}}
        self.env_config = _with_seats(table, options.harness, options.runtime)
        seats = _seats(self.env.config)
        if len(policies := [name for name, seat in seats.items() if seat.client is None]) != 1:
            raise SetupError(
                f"The policy plays exactly one agent of {self.name}, which has these without a `client`: {policies}. "
                "Give each of the others its own, as in env_config={'user': {'model': ..., 'client': {...}}}."
            )
        self._seat = policies[0]
        fields = type(self.env.taskset).task_type().data_type().model_fields
        if lost := [name for name, field in fields.items() if field.exclude]:
            raise SetupError(f"A task travels as JSON, which would lose {self.name}'s {lost}. Drop their `exclude`.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "env"}

    @cached_property
    def env(self) -> Any:
        import verifiers.v1 as vf

        return vf.load_environment(_resolved(self.env_config))

    def tasks(self, eval_config: Table | None) -> dict[str, Any]:
        """The tasks by split. `eval_config` holds the taskset's settings that differ for the held-out ones."""
        import verifiers.v1 as vf

        own, splits = self.env.taskset, {}
        if eval_config is not None:
            config = _resolved({**self.env_config, "taskset": {**self.env_config["taskset"], **eval_config}}).taskset
            if config.task != own.config.task:
                raise SetupError("`eval_config` chooses tasks, and cannot change `task`. Set that in `config`.")
            splits["eval"] = _first_tasks(vf.load_taskset(config), "eval")
        if own.bounded:
            return {"train": _first_tasks(own, "train"), **splits}
        skipped = 0 if splits else HELD_OUT

        def endless() -> Iterator[Task]:
            yield from (_as_task(each, "train") for each in own.skip(skipped))

        return {"train": endless, **(splits or {"eval": _first_tasks(own, "eval")})}

    async def __call__(self, task: Task, endpoint: Endpoint) -> Score:
        import verifiers.v1 as vf

        # This is how verifiers' own workers rebuild a task.
        kind = type(self.env.taskset).task_type()
        theirs = kind(kind.data_type().model_validate(task.config["data"]), self.env.config.taskset.task)
        # Its client reads a key only from a variable, and its harnesses inherit none with API_KEY in the name.
        os.environ[variable := f"AGENTENV_API_KEY_{uuid.uuid4().hex}"] = endpoint.api_key
        try:
            client = vf.EvalClientConfig(base_url=endpoint.base_url, api_key_var=variable)
            async with self.env.serving():
                episode = await self.env.run_episode(theirs, vf.ModelContext(endpoint.model, client))
        finally:
            del os.environ[variable]
        return self._score(episode)

    def _score(self, episode: Any) -> Score:
        if not episode.ok:
            error = [*(error for trace in episode.traces for error in trace.errors), *episode.errors][-1]
            raise CrashError(error.message, error.type)
        if len(traces := [trace for trace in episode.traces if trace.agent.name == self._seat]) != 1:
            raise SetupError(
                f"An episode of {self.name} ran the policy {len(traces)} times, so it has no one reward. "
                "Train on the taskset with env_config={'id': 'single-agent'}."
            )
        trace = traces[0]
        if trace.is_timeout:  # verifiers would sum the rewards that came in time.
            raise CrashError(f"verifiers stopped the episode with {trace.stop_condition}", trace.stop_condition)
        parts = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        metrics = {name: value for name, value in trace.metrics.items() if value is not None}
        return Score(trace.reward, metrics=parts | metrics)


class VerifiersBackend(AgentBackend):
    run: Taskset
    _shared_servers: contextlib.AsyncExitStack | None = None

    def prepare(self, afresh: bool = False) -> None:
        """A taskset's shared tool servers may load an index, so they start once, before any worker is forked."""
        env = self.run.env
        if self._shared_servers is None and env.taskset.toolsets(env.taskset.config):
            starting = (stack := contextlib.AsyncExitStack()).enter_async_context(env.shared_tools())
            try:
                servers = asyncio.run_coroutine_threadsafe(starting, _servers_loop.get()).result()
            except Exception as error:
                raise SetupError(f"The tool servers of {self.name} cannot start: {error}") from error
            self._shared_servers, env.shared_tools = stack, lambda: contextlib.nullcontext(servers)
        super().prepare(afresh)

    async def close(self) -> None:
        await super().close()
        if self._shared_servers is not None:
            stopping = asyncio.run_coroutine_threadsafe(self._shared_servers.aclose(), _servers_loop.get())
            await asyncio.wrap_future(stopping)

    def definition(self) -> dict[str, Any]:
        return {"world": type(self.run.env.taskset), "env": type(self.run.env), "env_config": self.run.env_config}


def _first_tasks(taskset: Any, split: str) -> list[Task]:
    return [_as_task(each, split) for each in itertools.islice(taskset, None if taskset.bounded else HELD_OUT)]


def _as_task(theirs: Any, split: str) -> Task:
    data = theirs.data
    return Task(
        id=f"{split}-{data.idx}", split=split, prompt=data.prompt_text, config={"data": data.model_dump(mode="json")}
    )


def _resolved(env_config: Table) -> Any:
    import verifiers.v1 as vf

    try:
        return vf.resolve_env_config(dict(env_config))
    except (ValidationError, ImportError, AttributeError, TypeError) as error:
        raise SetupError(f"verifiers cannot load {env_config['taskset']['id']!r}: {error}") from None


def _seats(config: Any) -> dict[str, Any]:
    """An environment's agents, by name. A plain taskset has one."""
    import verifiers.v1 as vf

    return {name: value for name, value in config if isinstance(value, vf.AgentConfig)}


def _with_seats(env_config: Table, harness: Table | None, runtime: Table | None) -> dict[str, Any]:
    """verifiers rents a sandbox in a cloud by default. Unless the user names a runtime, we stay on this machine."""
    import verifiers.v1 as vf

    config, filled = _resolved(env_config), dict(env_config)
    chosen = {name: value for name, value in (("harness", harness), ("runtime", runtime)) if value is not None}
    on_this_machine = []
    for name, seat in _seats(config).items():
        table = filled[name] = {**chosen, **env_config.get(name, {})}
        table["timeout"] = {**table.get("timeout", {}), "rollout": _NO_DEADLINE}
        table["retries"] = {"max_retries": 0, "rules": []}  # Only the last try would be scored, and all trained on.
        if "runtime" not in table and seat.runtime == vf.AgentConfig().runtime:
            on_this_machine.append(name)
            table["runtime"] = {"type": "subprocess"}
            if seat.harness is None and config.agent_harnesses()[name].id == "bash":
                table.setdefault("harness", {"id": "null"})
    harnesses, taskset = _resolved(filled).agent_harnesses(), config.taskset.id
    for name in on_this_machine:
        if vf.load_harness(harnesses[name]).EXECUTES_CODE or vf.task_type(taskset).NEEDS_CONTAINER:
            raise SetupError(
                f"{taskset} runs the model's code, with the harness {harnesses[name].id!r}. Say where: "
                "runtime='docker', or another of verifiers' runtimes. 'subprocess' gives it your own rights."
            )
    return filled
