"""Connects to an OpenEnv server, and makes a world for each episode that is played on it."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.backends.openenv.discovery import OpenEnvHttp, with_probed_tools
from agentenv_trl.backends.openenv.served import ServedGame
from agentenv_trl.backends.openenv.sessions import OpenEnvOptions, Sessions
from agentenv_trl.backends.openenv.tasks import RemoteTask, given_tasks, listed_tasks, with_a_split_to_train_on
from agentenv_trl.backends.openenv.world import Game, RemoteWorld, attach_game
from agentenv_trl.backends.remote.address import Address
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.signatures import marked_tools
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Context, World


class RemoteBackend(Backend):
    def __init__(self, name: str, sessions: Sessions, remote_tasks: list[RemoteTask], worlds: ClassBackend) -> None:
        self.name = name if worlds.world is RemoteWorld else worlds.name
        self.has_expert = worlds.has_expert
        self.sessions, self._worlds = sessions, worlds
        self._remote_tasks = {remote.task.id: remote for remote in remote_tasks}
        self.hears_replies = self._overrides("on_reply")

    def definition(self) -> dict[str, Any]:
        options = self.sessions.options.model_dump(exclude_defaults=True)
        return {**self._worlds.definition(), "address": self.sessions.address, **options}

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._worlds.tools(task) or self._remote_task(task).server_tools.tools

    async def make(self) -> World:
        return self._worlds.make()

    def preparation(self, world: World, context: Context) -> None:
        remote = self._remote_task(context.task)
        attach_game(world, (ServedGame if remote.server_tools.served else Game)(self.sessions, remote, context))

    def observes(self, task: Task) -> bool:
        if (chosen := self.sessions.options.observe) is not None:
            return chosen
        return self._remote_task(task).observes or self._overrides("observe") or not task.messages[-1]["content"]

    def needs_reply(self, task: Task) -> bool:
        for_every_task = self._worlds.world.needs_reply or self.hears_replies
        return for_every_task or bool(task.turns) or self._remote_task(task).needs_reply

    def has_own_end(self, task: Task) -> bool:
        remote = self._remote_task(task)
        if remote.server_tools.served:
            return remote.has_own_end
        return not (remote.server_tools.takes_reply or self.needs_reply(task))

    def defines_solved(self, task: Task) -> bool:
        return self._remote_task(task).defines_solved

    async def close(self) -> None:
        await self.sessions.close()

    def _overrides(self, method: str) -> bool:
        return getattr(self._worlds.world, method) is not getattr(RemoteWorld, method)

    def _remote_task(self, task: Task) -> RemoteTask:
        if task.id not in self._remote_tasks:
            raise SetupError(f"Task {task.id!r} is not one of those that this AgentEnv was made with.")
        return self._remote_tasks[task.id]


def _checked_worlds(world: Any, world_kwargs: Mapping[str, Any] | None) -> ClassBackend:
    if not (isinstance(world, type) and issubclass(world, RemoteWorld)):
        raise SetupError(f"`world` must be a subclass of RemoteWorld, not {world!r:.80}.")
    worlds = ClassBackend(world, world_kwargs)
    tools = marked_tools(world)
    for name in tools:
        if hasattr(RemoteWorld, name):
            raise SetupError(f"{worlds.name}.{name} hides RemoteWorld.{name}. Rename it, and use @tool(name={name!r}).")
    for name in (*tools, "reset", "on_reply", "score", "close"):
        if not inspect.iscoroutinefunction(getattr(world, name)):
            raise SetupError(f"{worlds.name}.{name} must be `async def`, so that it can await the server.")
    return worlds


def connect(
    url: str,
    tasks: list[Task] | None,
    settings: Settings,
    world: type[RemoteWorld] = RemoteWorld,
    world_kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> tuple[Backend, list[Task]]:
    """Wait for the server, and learn its tasks and tools. `keywords` are the fields of `OpenEnvOptions`."""
    options, worlds = OpenEnvOptions.of(keywords, ("world", "world_kwargs")), _checked_worlds(world, world_kwargs)
    address = Address(url, options)
    if tasks is None and world.default_tasks.__func__ is not World.default_tasks.__func__:  # type: ignore[attr-defined]
        tasks = list(world.default_tasks())
    with contextlib.closing(OpenEnvHttp(address)) as http:
        http.wake()
        sessions = Sessions(address, options, settings)
        name = http.name()
        try:
            listed = listed_tasks(
                http.tasks(name, needs_all=tasks is None) if name else {}, needs_prompts=tasks is None
            )
            if tasks is None and not listed:
                raise SetupError(
                    f"{address.url} lists no tasks, so pass your own. With an empty prompt, the server's opening is "
                    'the prompt: AgentEnv(url, [Task(id=str(n), prompt="") for n in range(1000)]).'
                )
            remote_tasks = with_a_split_to_train_on(listed, settings) if tasks is None else given_tasks(tasks, listed)
            if not all(remote.server_tools.served for remote in remote_tasks):
                remote_tasks = with_probed_tools(remote_tasks, worlds, sessions, http)
        except WorldError as error:
            raise SetupError(f"Cannot learn the tools of {address.url}: {error}") from None
    return RemoteBackend(name or "remote", sessions, remote_tasks, worlds), [remote.task for remote in remote_tasks]
