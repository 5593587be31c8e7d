"""Finds the world and the tasks that a source names."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentenv_trl import worlds
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World

LocalSource = type[World] | str | os.PathLike[str]
TaskInput = Iterable[Task | Mapping[str, Any]] | str | os.PathLike[str]


@dataclass(frozen=True)
class Bundle:
    world: type[World]
    tasks: list[Task]
    world_kwargs: dict[str, Any] = field(default_factory=dict)


def load_bundle(source: LocalSource, tasks: TaskInput | None = None) -> Bundle:
    world = worlds.load(str(source)) if isinstance(source, str | os.PathLike) else source
    return Bundle(world, load_tasks(world.default_tasks() if tasks is None else tasks))


def load_tasks(tasks: TaskInput) -> list[Task]:
    return [task if isinstance(task, Task) else Task(**task) for task in tasks]  # type: ignore
