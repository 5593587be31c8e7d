"""`AgentEnv`, the user's handle: `dataset`, `factory` and `close()`."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.env.catalog import Catalog
from agentenv_trl.keywords import checked_keywords
from agentenv_trl.rollout import shutdown
from agentenv_trl.rollout.manual import Play
from agentenv_trl.rollout.source import Source
from agentenv_trl.rollout.traces import TraceWriter
from agentenv_trl.tasks.bundle import LocalSource, TaskInput, load_bundle, load_tasks

if TYPE_CHECKING:
    from datasets import Dataset


class AgentEnv:
    """Worlds and their tasks, ready for a trainer. Every constructor also takes the fields of `Settings`."""

    sources: list[Source]
    """One for each world. This is for the package's own modules, and no part of the API."""
    _weights: dict[str, float] | None

    def __init__(self, url: str, tasks: TaskInput | None = None, **options: Any) -> None:
        """Worlds on an OpenEnv server or a Hugging Face Space."""
        from agentenv_trl.backends import openenv

        settings = _take_settings(options)
        self._hold(*openenv.connect(url, None if tasks is None else load_tasks(tasks), settings, **options), settings)

    @classmethod
    def local(
        cls,
        source: LocalSource,
        tasks: TaskInput | None = None,
        *,
        world_kwargs: Mapping[str, Any] | None = None,
        runner: Literal["threads", "ray"] = "threads",
        runner_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """Worlds from a `World` class, a built-in's name, `module:Class` or a bundle's folder."""
        checked = _checked_settings(settings)
        if runner not in ("threads", "ray") or (runner_kwargs and runner == "threads"):
            raise SetupError(f'`runner` is "threads" or "ray", and only "ray" takes `runner_kwargs`; got {runner!r}.')
        bundle = load_bundle(source, tasks)
        backend: Backend = ClassBackend(bundle.world, {**bundle.world_kwargs, **(world_kwargs or {})})
        if runner == "ray":
            from agentenv_trl.backends.ray import RayBackend

            backend = RayBackend(backend, checked, **(runner_kwargs or {}))
        return cls._of(backend, bundle.tasks, checked)

    @classmethod
    def a2e(cls, url: str, tasks: TaskInput | None, **options: Any) -> Self:
        """Worlds on an A2E host, which has no tasks of its own."""
        from agentenv_trl.backends import a2e

        settings = _take_settings(options)
        return cls._of(*a2e.connect(url, [] if tasks is None else load_tasks(tasks), settings, **options), settings)

    @classmethod
    def wrap(cls, environment: type, dataset: "Dataset | Sequence[Mapping[str, Any]]", **options: Any) -> Self:
        """A plain TRL environment class and its dataset, with overlap, deadlines, clean-up and unscored faults."""
        from agentenv_trl.backends.wrap import backend as wrap

        settings = _take_settings(options)
        return cls._of(*wrap.adapt(environment, dataset, settings, **options), settings)

    @classmethod
    def open(cls, source: LocalSource, tasks: TaskInput | None = None, **options: Any) -> Self:
        """Whatever a command line names: an OpenEnv server, an A2E host, a Space, or anything that `local` takes."""
        from agentenv_trl.backends.address import is_address

        if not (isinstance(source, str) and is_address(source)):
            return cls.local(source, tasks, **options)
        from agentenv_trl.backends.a2e import is_host

        if "env_name" in options or is_host(source, options):
            return cls.a2e(source, tasks, **options)
        return cls(source, tasks, **options)

    @classmethod
    def mix(
        cls,
        envs: Mapping[str, "AgentEnv"],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        *,
        trace_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Several worlds in one run. `weights` are their shares of `dataset`. Closing the mix closes them all."""
        if not envs:
            raise SetupError("A mix needs at least one environment: AgentEnv.mix({'name': env}).")
        writer = None if trace_dir is None else TraceWriter(Path(trace_dir))
        sources = []
        for name, env in envs.items():
            if not (isinstance(name, str) and name and "/" not in name):
                raise SetupError(f"{name!r} cannot name a world in a mix. Use a short text without '/'.")
            if not isinstance(env, AgentEnv) or env.sources[0].prefix:
                raise SetupError(f"{name!r} must be a single AgentEnv. To mix mixes, list all their worlds in one.")
            sources.append(env.sources[0].renamed(name, writer))
        self = cls.__new__(cls)
        self.sources = sources
        self._weights = None if weights is None else _checked_weights(list(envs), weights)
        return self

    @classmethod
    def _of(cls, backend: Backend, tasks: Iterable[Task], settings: Settings) -> Self:
        self = cls.__new__(cls)
        self._hold(backend, tasks, settings)
        return self

    def _hold(self, backend: Backend, tasks: Iterable[Task], settings: Settings) -> None:
        self.sources = [Source(backend, tasks, settings)]
        self._weights = None

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self.sources)

    @cached_property
    def dataset(self) -> "Dataset":
        """Rows for `train_dataset`: `prompt`, `task_id`, and `environment` if `factory` is a dict."""
        return _as_dataset(self._catalog.rows(None, self._weights))

    def dataset_for(self, split: str) -> "Dataset":
        """A row for each task of `split`, once, whatever a mix's weights."""
        return _as_dataset(self._catalog.rows(split))

    @cached_property
    def factory(self) -> Any:
        """For `environment_factory`: one class, or a dict of classes if tasks differ in their tools."""
        classes = self._catalog.classes
        return dict(classes) if len(classes) > 1 else next(iter(classes.values()))

    @cached_property
    def tasks(self) -> Mapping[str, Task]:
        """The tasks of every split, by the `task_id` of their rows."""
        return {source.task_id(task): task for source in self.sources for task in source.tasks.values()}

    @property
    def counts(self) -> Counter[str]:
        """This process's `episodes`, `unscored`, `unscored/<cause>`, `failed_teardowns`, `turns_left_open`..."""
        return sum((source.supervisor.log.counts.copy() for source in self.sources), Counter())

    def episode(self, task_id: str) -> Play:
        """Start an episode to play by hand."""
        source, task = self.find(task_id)
        return Play(source.start(task), source.record)

    def find(self, task_id: str) -> tuple[Source, Task]:
        for source in self.sources:
            if source.owns(str(task_id)):
                return source, source.task(str(task_id))
        raise SetupError(f"This mix has no task {task_id!r}. Its ids look like {next(iter(self.tasks))!r}.")

    def close(self) -> None:
        """End what is still open, and wait for every teardown. This can be repeated, and also runs at exit."""
        shutdown.close(source.supervisor for source in self.sources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<AgentEnv {', '.join(source.name for source in self.sources)}: {len(self.tasks)} tasks>"


def _checked_settings(keywords: dict[str, Any]) -> Settings:
    return checked_keywords(
        Settings, keywords, unknown="AgentEnv has no option {name!r}.", wrong="{name}={value!r}: {why}."
    )


def _take_settings(options: dict[str, Any]) -> Settings:
    return _checked_settings({name: options.pop(name) for name in Settings.model_fields if name in options})


def _checked_weights(names: list[str], weights: Mapping[str, float] | Sequence[float]) -> dict[str, float]:
    by_name = dict(weights) if isinstance(weights, Mapping) else dict(zip(names, weights, strict=False))
    if len(weights) != len(names) or set(by_name) != set(names):
        raise SetupError(f"Give one weight for each of {names}, not {weights!r}.")
    if not all(0 <= weight < math.inf for weight in by_name.values()) or not any(by_name.values()):
        raise SetupError(f"Weights must be finite, not negative and not all zero; got {weights!r}.")
    return by_name


def _as_dataset(rows: list[dict[str, Any]]) -> "Dataset":
    from datasets import Dataset

    columns = dict.fromkeys(column for row in rows for column in row)
    return Dataset.from_dict({column: [row.get(column) for row in rows] for column in columns})
