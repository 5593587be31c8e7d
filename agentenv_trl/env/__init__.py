"""`AgentEnv`, the user's handle: `dataset`, `factory` and `close()`."""

import copy
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from agentenv_trl.agent.backend import AgentBackend, AgentOptions, NoWorld
from agentenv_trl.agent.endpoint import Endpoint
from agentenv_trl.agent.episode import AgentSuite
from agentenv_trl.backends.command import CommandBackend, CommandOptions, ProgramSource
from agentenv_trl.backends.dataset import DatasetBackend, Function, Rewards, checked_rewards, functions_named
from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.backends.mcp.config import Servers
from agentenv_trl.core import shutdown
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.data.bundles import LocalSource, load_bundle
from agentenv_trl.data.rows import TaskInput
from agentenv_trl.data.tables import AnswerColumn, Prompt, TableLoader
from agentenv_trl.data.tasks import load_tasks
from agentenv_trl.env.catalog import Catalog, as_dataset, is_streaming
from agentenv_trl.env.options import (
    Runner,
    checked_agent_options,
    checked_options,
    checked_settings,
    checked_weights,
    made,
    on_runner,
    take_settings,
)
from agentenv_trl.env.sources import open_source
from agentenv_trl.kit import graders
from agentenv_trl.kit.sandbox import Sandbox
from agentenv_trl.kit.user import SimulatedUser
from agentenv_trl.rollout.by_hand import Play
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.trace_writer import TraceWriter
from agentenv_trl.utils.extras import require

if TYPE_CHECKING:
    from datasets import Dataset


class AgentEnv:
    """Worlds and their tasks, ready for a trainer. Every constructor also takes the fields of `Settings`."""

    suites: list[Suite]
    """One for each world. This is for the package's own modules, and no part of the API."""
    _weights: dict[str, float] | None = None

    def __init__(self, url: str, tasks: TaskInput | None = None, **options: Any) -> None:
        """Worlds on an OpenEnv server or a Hugging Face Space."""
        from agentenv_trl.backends import openenv

        settings = take_settings(options)
        backend, known = openenv.connect(url, None if tasks is None else load_tasks(tasks), settings, **options)
        self.suites = [_suite(backend, known, settings)]

    @classmethod
    def local(
        cls,
        source: LocalSource,
        tasks: TaskInput | None = None,
        *,
        world_kwargs: Mapping[str, Any] | None = None,
        runner: Runner = "threads",
        runner_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """Worlds from a `World` class, a built-in's name, `module:Class` or a bundle's folder."""
        checked = checked_settings(settings)
        bundle = load_bundle(source, tasks)
        backend = ClassBackend(bundle.world, {**bundle.world_kwargs, **(world_kwargs or {})})
        return cls._of(on_runner(backend, checked, runner, runner_kwargs), bundle.tasks, checked, bundle.stream)

    @classmethod
    def from_dataset(
        cls,
        rows: TaskInput,
        tools: Iterable[Function | str] = (),
        reward: Rewards = None,
        *,
        prompt: Prompt = None,
        answer: AnswerColumn = None,
        system_prompt: str | None = None,
        max_calls: int | None = None,
        user: SimulatedUser | None = None,
        name: str = "Dataset",
        runner: Runner = "threads",
        runner_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """A table of questions, with plain functions as tools.

        Args:
            rows: A file, a `datasets` object, a list of dicts or a function of an index, or a dict of these by split.
            reward: `"exact"`, `"numeric"`, `"math"`, `"choice"`, `"f1"`, a function `(reply, row)`, or one in TRL's
                signature. Several go in a list, or in a dict with their weights.
            prompt: A column, a template such as `"{context} {question}"`, or a function of the row.
            answer: What rewards see as `row["answer"]`: a column, a dotted name inside one, or a function of the row.
            max_calls: The model may still reply after its last call.
        """
        checked = checked_settings({"offer_end_turn": False} | settings)
        if not reward and checked.judge is None:
            raise SetupError('Give a `reward`, such as "numeric" or a function `(reply, row)`, or a `judge`.')
        if not (max_calls is None or (type(max_calls) is int and max_calls >= 0)):
            raise SetupError(f"`max_calls` must be a whole number, not {max_calls!r}.")
        rewards = checked_rewards(reward)
        user, has_judge = made(SimulatedUser, user, "user"), checked.judge is not None
        backend = DatasetBackend(name, functions_named(tools, "tools"), rewards, user, has_judge)
        # An episode ends at a task's `max_calls`, so one more is allowed. It is refused, and never run.
        limit = None if max_calls is None else max_calls + 1
        functions = [each.function for each in rewards]
        is_number = graders.is_number if graders.numeric in functions else None
        needs_answers = any(map(graders.is_built_in, functions))
        table = TableLoader(
            prompt, answer, system_prompt, limit, needs_answers, is_number, graders.choice in functions
        ).load(rows)
        return cls._of(on_runner(backend, checked, runner, runner_kwargs), table.tasks, checked, table.stream)

    @classmethod
    def reasoning_gym(cls, dataset: str, config: Mapping[str, Any] | None = None, **options: Any) -> Self:
        """One of reasoning-gym's datasets, without end. The options are those of `from_dataset`."""
        from agentenv_trl.backends.reasoning_gym import SYSTEM_PROMPT, Puzzles

        puzzles = Puzzles(dataset, config or {})
        rows: dict[str, Any] = {"train": puzzles.row, "eval": puzzles.held_out()}
        defaults: dict[str, Any] = {"prompt": "question", "system_prompt": SYSTEM_PROMPT, "reward": puzzles.score}
        return cls.from_dataset(rows, name=options.pop("name", dataset), **defaults | options)

    @classmethod
    def gymnasium(
        cls,
        env: str | Callable[..., Any],
        tasks: TaskInput | None = None,
        *,
        prompt: str | None = None,
        actions: Sequence[str] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        unfinished_reward: float = 0.0,
        slots: int | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> Self:
        """An environment with Gymnasium's interface: its id, or a function that makes one. The model gets `step`.

        Args:
            prompt: The rules, for tasks that differ only in their seeds. With `tasks`, each has its own.
            actions: A name for each action of a discrete space.
            unfinished_reward: What is added when the model stops before the game ends.
            slots: Share one vector environment of this size, as a fleet. A function then takes the size.
        """
        from agentenv_trl.backends.gym.backend import GymBackend, Registered, seeded_tasks

        checked = checked_settings(settings)
        if not (isinstance(env, str) or (callable(env) and not env_kwargs)):
            raise SetupError(f"Give an id, or a function that makes an environment and no `env_kwargs`: {env!r:.60}")
        if not (isinstance(unfinished_reward, int | float) and math.isfinite(unfinished_reward)):
            raise SetupError(f"`unfinished_reward` must be a number, not {unfinished_reward!r:.60}.")
        name = name or (env.replace("/", "-") if isinstance(env, str) else "Gymnasium")
        make = Registered(env, dict(env_kwargs or {})) if isinstance(env, str) else env
        backend = GymBackend(name, make, actions, unfinished_reward, slots)
        rules = prompt or f"Play {name}. Act with the tool `step`, and earn as much reward as you can."
        bundle = load_bundle(backend.world, seeded_tasks(rules) if tasks is None else tasks)
        return cls._of(backend, bundle.tasks, checked, bundle.stream)

    @classmethod
    def textarena(cls, game: str, env_kwargs: Mapping[str, Any] | None = None, **options: Any) -> Self:
        """One of TextArena's games for one player, in this process. The options are those of `gymnasium`."""
        from agentenv_trl.backends.gym.textarena import PROMPT, Games

        # An invalid move can lose a game with -1, and giving up must not be a way round that.
        defaults: dict[str, Any] = {"prompt": PROMPT, "unfinished_reward": -1.0, "name": game}
        return cls.gymnasium(Games(game, dict(env_kwargs or {})), **defaults | options)

    @classmethod
    def mcp(cls, servers: Servers, tasks: TaskInput | None, **options: Any) -> Self:
        """The tools of MCP servers, from an `mcpServers` object or its file. `score(world, reply)` gives the reward."""
        require("mcp", "mcp")
        from agentenv_trl.backends.mcp.backend import connect

        settings, known = take_settings(options), [] if tasks is None else load_tasks(tasks)
        return cls._of(connect(servers, known, settings, options), known, settings)

    @classmethod
    def agent(cls, run: Callable[[Task, Endpoint], Any], tasks: TaskInput, **options: Any) -> Self:
        """Your own agent. `run(task, endpoint)` points its OpenAI client at `endpoint`, and returns the reward.

        Args:
            runner: `"processes"` gives each run a process of its own. With `"threads"`, runs share your objects.
            run_timeout: The seconds that one run may take, less its waits for the policy.
            max_turns: The most requests that one run gets an answer to.
        """
        checked, settings = checked_agent_options(AgentOptions, options)
        bundle = load_bundle(NoWorld, [] if tasks is None else tasks)
        backend = AgentBackend(run, checked, settings, bundle.tasks)
        return cls._of(backend, bundle.tasks, settings, bundle.stream)

    @classmethod
    def command(
        cls,
        argv: ProgramSource,
        tasks: TaskInput,
        *,
        score: Callable[[Task, Sandbox, str], Any],
        sandbox: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Any program as the agent, in a sandbox. `score(task, sandbox, reply)` judges what it has left there.

        Args:
            argv: A list, in which `{prompt}` is filled in; or `"mini-swe-agent"`, `"codex"` or `"opencode"`.
            sandbox: The keywords of `Sandbox`, such as `image`.
            env: Further variables for the program.
            run_timeout: The seconds that one run may take, less its waits for the policy.
        """
        checked, settings = checked_agent_options(CommandOptions, options)
        bundle = load_bundle(NoWorld, [] if tasks is None else tasks)
        backend = CommandBackend.scored_by(score, argv, sandbox, checked, settings, bundle.tasks)
        return cls._of(backend, bundle.tasks, settings, bundle.stream)

    @classmethod
    def harbor(cls, folder: str | os.PathLike[str], agent: ProgramSource | None = None, **options: Any) -> Self:
        """Tasks in Harbor's format: one task's folder, or a folder of them. This builds their images.

        Args:
            agent: A program that plays them, with the options of `command`. Without one, the model gets `bash`.
            exclude: Patterns for the ids of tasks to leave out. An id is a task's path from `folder`.
            skip_unsupported: Leave out the tasks that need what we do not run, such as Docker Compose.
            network: Give the model's commands the network that their task allows.
            private_hosts: The hosts on this machine or its private network that a task's network may reach.
            pass_env: The names of your environment variables that a task may ask for.
            reward: One of the names in `reward.json`, or a dict of their weights.
        """
        from agentenv_trl.env.harbor import open_harbor

        return cls._of(*open_harbor(folder, agent, options))

    @classmethod
    def verifiers(
        cls,
        taskset: str,
        config: Mapping[str, Any] | None = None,
        *,
        eval_config: Mapping[str, Any] | None = None,
        harness: str | Mapping[str, Any] | None = None,
        runtime: str | Mapping[str, Any] | None = None,
        env_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """An installed taskset of the package `verifiers`, which plays and scores it. The options are `agent`'s.

        Args:
            config: The taskset's settings.
            eval_config: Those that differ for the held-out tasks, such as `{"split": "test"}`.
            harness: The program that plays, as verifiers names it, or its whole table.
            runtime: Where that runs. Without one, it runs on this machine, and may not run the model's code.
            env_config: The rest of verifiers' `[env]` table.
        """
        from agentenv_trl.backends.verifiers import Taskset, TasksetOptions, VerifiersBackend

        tables = {"config": config, "eval_config": eval_config, "env_config": env_config}
        chosen = checked_options(TasksetOptions, {"taskset": taskset, "harness": harness, "runtime": runtime, **tables})
        checked, settings = checked_agent_options(AgentOptions, {"name": taskset.replace("/", "-")} | options)
        run = Taskset(chosen)
        bundle = load_bundle(NoWorld, run.tasks(chosen.eval_config))
        return cls._of(VerifiersBackend(run, checked, settings, bundle.tasks), bundle.tasks, settings, bundle.stream)

    @classmethod
    def a2e(cls, url: str, tasks: TaskInput | None, **options: Any) -> Self:
        """Worlds on an A2E host, which has no tasks of its own."""
        from agentenv_trl.backends import a2e

        settings = take_settings(options)
        return cls._of(*a2e.connect(url, [] if tasks is None else load_tasks(tasks), settings, **options), settings)

    @classmethod
    def wrap(cls, environment: type, dataset: "Dataset | Sequence[Mapping[str, Any]]", **options: Any) -> Self:
        """A plain TRL environment class and its dataset, with overlap, deadlines, clean-up and unscored faults.

        Args:
            observe: Whether `reset` returns text for the prompt. By default, yes unless it is annotated `-> None`.
            reuse: Whether an instance plays one episode after another. By default, yes unless the class has `close`.
        """
        from agentenv_trl.backends.wrap.backend import WrapBackend, row_tasks

        settings = take_settings(options)
        tasks = row_tasks(dataset, settings.split)
        return cls._of(WrapBackend(environment, dataset, settings, **options), tasks, settings)

    @classmethod
    def open(cls, source: LocalSource, tasks: TaskInput | None = None, **options: Any) -> Self:
        """Whatever a command takes as its SOURCE, or a `World` class. `agentenv-trl --help` lists the spellings."""
        if not isinstance(source, str | os.PathLike):
            return cls.local(source, tasks, **options)
        return cast(Self, open_source(cls, source, tasks, options))

    def reopened(self, trace_dir: str | None = None, **options: Any) -> Self:
        """This environment with another folder for its traces. This is for the commands, and no part of the API."""
        if options:
            raise SetupError(
                f"This AgentEnv is already made, so it cannot take `{next(iter(options))}`. Set that in its file, or "
                "name a function that passes its keywords on: `def env(**options): return AgentEnv...(**options)`."
            )
        other, writer = copy.copy(self), None if trace_dir is None else TraceWriter(trace_dir)
        other.suites = [suite.renamed(suite.prefix, writer) for suite in self.suites]
        for cached in ("_catalog", "factory", "sync_factory"):
            vars(other).pop(cached, None)
        return other

    @classmethod
    def mix(
        cls,
        envs: Mapping[str, "AgentEnv"] | Sequence["AgentEnv"],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        *,
        trace_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Several worlds in one run. `weights` are their shares of `dataset`. Closing the mix closes them all.

        A dict gives each world its name. In a list, each keeps its own.
        """
        if not isinstance(envs, Mapping):
            envs = _by_name(envs)
        if not envs:
            raise SetupError("A mix needs at least one environment: AgentEnv.mix({'name': env}).")
        writer = None if trace_dir is None else TraceWriter(Path(trace_dir))
        suites = []
        for name, env in envs.items():
            if not (isinstance(name, str) and name and "/" not in name):
                raise SetupError(f"{name!r} cannot name a world in a mix. Use a short text without '/'.")
            if not isinstance(env, AgentEnv) or env.suites[0].prefix:
                raise SetupError(f"{name!r} must be a single AgentEnv. To mix mixes, list all their worlds in one.")
            suites.append(env.suites[0].renamed(name, writer))
        self = cls.__new__(cls)
        self.suites = suites
        self._weights = None if weights is None else checked_weights(list(envs), weights)
        return self

    @classmethod
    def _of(cls, backend: Backend, tasks: Iterable[Task], settings: Settings, stream: Any = None) -> Self:
        self = cls.__new__(cls)
        self.suites = [_suite(backend, tasks, settings, stream)]
        return self

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self.suites)

    @property
    def is_endless(self) -> bool:
        """Whether some world's tasks have no end, so that `dataset` is an `IterableDataset`."""
        return any(map(is_streaming, self.suites))

    @cached_property
    def dataset(self) -> "Dataset":
        """Rows for `train_dataset`: `prompt`, `task_id`, and `environment` if `factory` is a dict."""
        rows = self._catalog.rows(None, self._weights)  # This also refuses a world that has no task to train on.
        if not self.is_endless:
            return as_dataset(rows)
        # `from_generator` would hash the generator, and with it the user's functions, which need not pickle.
        from datasets.iterable_dataset import ExamplesIterable, IterableDataset

        return IterableDataset(ExamplesIterable(partial(self._catalog.endless_rows, self._weights), {}))

    def dataset_for(self, split: str) -> "Dataset":
        """A row for each task of `split`, once, whatever a mix's weights."""
        return as_dataset(self._catalog.rows(split))

    @cached_property
    def factory(self) -> Any:
        """For `environment_factory`: one class, or a dict of classes if tasks differ in their tools."""
        return self._factory(is_sync=False)

    @cached_property
    def sync_factory(self) -> Any:
        """`factory` for TRL's `DistillationTrainer`, which refuses async tools.

        `GRPOTrainer` overlaps only the tools that this trainer refuses, so one class cannot serve both.
        """
        return self._factory(is_sync=True)

    def _factory(self, is_sync: bool) -> Any:
        for suite in self.suites:  # A trainer is about to load its model.
            if not isinstance(suite, AgentSuite):  # Only AgentGRPOTrainer plays an agent, and it prepares afresh.
                suite.prepare()
        classes = self._catalog.classes(is_sync)
        return classes if len(classes) > 1 else next(iter(classes.values()))

    @cached_property
    def tasks(self) -> Mapping[str, Task]:
        """The tasks of every split, by the `task_id` of their rows."""
        return {suite.task_id(task): task for suite in self.suites for task in suite.tasks.values()}

    @property
    def counts(self) -> Counter[str]:
        """This process's `episodes`, `unscored`, `unscored/<cause>`, `failed_teardowns`, `turns_left_open`..."""
        return sum((suite.supervisor.log.counts.copy() for suite in self.suites), Counter())

    def episode(self, task_id: str) -> Play:
        """Start an episode to play by hand."""
        suite, task = self.find(task_id)
        suite.require_world("played by hand")
        return Play(suite.start(task), suite.record)

    def find(self, task_id: str) -> tuple[Suite, Task]:
        for suite in self.suites:
            if suite.owns(str(task_id)):
                return suite, suite.task(str(task_id))
        raise SetupError(f"This mix has no task {task_id!r}. Its ids look like {next(iter(self.tasks))!r}.")

    def close(self) -> None:
        """End what is still open, and wait for every teardown. This can be repeated, and also runs at exit."""
        shutdown.close(suite.supervisor for suite in self.suites)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<AgentEnv {', '.join(suite.name for suite in self.suites)}: {len(self.tasks)} tasks>"


def _by_name(envs: object) -> dict[str, AgentEnv]:
    if not (isinstance(envs, Sequence) and all(isinstance(env, AgentEnv) for env in envs)):
        raise SetupError(f"AgentEnv.mix takes a list of AgentEnvs, or a dict of them by name, not {envs!r:.80}.")
    names = [env.suites[0].name for env in envs]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(f"Two worlds are named {twice[0]!r}. Name them yourself: AgentEnv.mix({{'a': a, 'b': b}}).")
    return dict(zip(names, envs, strict=True))


def _suite(backend: Backend, tasks: Iterable[Task], settings: Settings, stream: Any = None) -> Suite:
    writer = None if settings.trace_dir is None else TraceWriter(settings.trace_dir)
    kind: type[Suite] = backend.suite_type or Suite
    return kind(backend, tasks, settings, stream, writer)
