"""Chooses the tasks of a folder that we can run, and builds their images before any episode starts."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from agentenv_trl.backends.command import CommandBackend, CommandOptions, ProgramSource
from agentenv_trl.backends.harbor.folders import TaskFolder, find_tasks, is_root
from agentenv_trl.backends.harbor.world import HarborOptions, HarborWorld, TaskFacts
from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.kit.sandbox.images import Image, build_images

_MAX_LISTED = 8


class HarborBackend(ClassBackend):
    def __init__(self, world: type[HarborWorld], world_kwargs: Mapping[str, Any]) -> None:
        super().__init__(world, world_kwargs)
        self.folders: Mapping[str, TaskFolder] = world_kwargs["folders"]
        self.options: HarborOptions = world_kwargs["options"]
        self.name = self.options.name
        self.has_expert = all(folder.has_solution for folder in self.folders.values())
        self._tools = tuple(tool for tool in self._tools if tool.name == "bash")  # An image need not have Python.

    def definition(self) -> dict[str, Any]:
        """A task is known by its folder's content, so where that lies is no part of this."""
        return self.options.model_dump(include={"network", "private_hosts", "reward"}, exclude_defaults=True)

    def has_solution(self, task: Task) -> bool:
        return self.folders[task.id].has_solution

    def agent_timeout(self, task: Task) -> float | None:
        return self.folders[task.id].config.agent.timeout_sec


class HarborCommandBackend(CommandBackend):
    """A program plays the same worlds."""

    def __init__(
        self, agent: ProgramSource, worlds: HarborBackend, options: CommandOptions, settings: Settings
    ) -> None:
        make_world = partial(HarborWorld, **worlds.world_kwargs)
        super().__init__(agent, make_world, options, settings, (), worlds.agent_timeout)
        self._worlds, self._own_arguments = worlds, (agent, worlds, options, settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._own_arguments

    def definition(self) -> dict[str, Any]:
        return super().definition() | self._worlds.definition()


def load_folder(folder: str | os.PathLike[str], options: HarborOptions, settings: Settings) -> HarborBackend:
    paths = find_tasks(folder)
    excluded = set()
    for pattern in options.exclude:
        if not (matches := [task_id for task_id in paths if fnmatchcase(task_id, pattern)]):
            raise SetupError(f"`exclude` has {pattern!r}, which fits no task. Their ids look like {min(paths)!r}.")
        excluded.update(matches)
    tasks = [TaskFolder.read(task_id, path) for task_id, path in paths.items() if task_id not in excluded]
    tasks = _supported({task.id: task.unsupported() for task in tasks}, tasks, options)
    for task in tasks:
        task.check(options.pass_env)
    images = _built(tasks)
    users = {task.id: task.config.agent.user is None and images[task.container.image].user for task in tasks}
    tasks = _supported({key: [f"USER {user}"] for key, user in users.items() if not is_root(user)}, tasks, options)
    keywords = {"folders": {task.id: task for task in tasks}, "images": images, "options": options}
    return HarborBackend(HarborWorld, keywords | {"command_timeout": settings.tool_timeout, "facts": TaskFacts()})


def _supported(needs: Mapping[str, list[str]], tasks: list[TaskFolder], options: HarborOptions) -> list[TaskFolder]:
    lines = [f"  {task_id}: {', '.join(names)}" for task_id, names in needs.items() if names]
    more = [f"  and {len(lines) - _MAX_LISTED} more"] * (len(lines) > _MAX_LISTED)
    listing = "\n".join([f"{len(lines)} of {len(tasks)} tasks need what we do not run:", *lines[:_MAX_LISTED], *more])
    kept = [task for task in tasks if not needs.get(task.id)]
    if lines and not (options.skip_unsupported and kept):
        raise SetupError(listing + "\nTo play the others, pass skip_unsupported=True." * bool(kept))
    if lines:
        logger.warning("%s\nThey are left out.", listing)
    return kept


def _built(tasks: list[TaskFolder]) -> dict[Path | str, Image]:
    containers = {f"task {task.id}": task.container for task in tasks}
    containers |= {f"the verifier of task {task.id}": each for task in tasks if (each := task.verifier_container)}
    timeout = max((each.settings.build_timeout_sec for each in containers.values()), default=None)
    images = build_images({name: each.image for name, each in containers.items()}, timeout=timeout)
    return {containers[name].image: image for name, image in images.items()}
