"""Worlds on a server, as the core sees them."""

import inspect
from collections.abc import Mapping
from typing import Any

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.backends.openenv.game import Game, Link, Plan
from agentenv_trl.backends.openenv.served import ServedGame
from agentenv_trl.backends.openenv.world import RemoteWorld, set_game_factory
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool, marked_tools
from agentenv_trl.core.world import Context, World


class RemoteBackend(Backend):
    def __init__(self, name: str, link: Link, plans: Mapping[str, Plan], worlds: ClassBackend) -> None:
        self.name = name if worlds.world is RemoteWorld else worlds.name
        self.has_expert = worlds.has_expert
        self.link, self._plans, self._worlds = link, plans, worlds
        self.hears_replies = self._overrides("on_reply")

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._worlds.tools(task) or self._plan(task).offer.tools

    async def make(self) -> World:
        world = self._worlds.make()
        set_game_factory(world, self._new_game)
        return world

    def observes(self, task: Task) -> bool:
        if (chosen := self.link.sessions.options.observe) is not None:
            return chosen
        return self._plan(task).observes or self._overrides("observe") or not task.messages[-1]["content"]

    def needs_reply(self, task: Task) -> bool:
        if task.turns or self._worlds.world.needs_reply or self._overrides("on_reply"):
            return True
        return self._plan(task).needs_reply

    async def close(self) -> None:
        await self.link.sessions.close()

    def _overrides(self, method: str) -> bool:
        return getattr(self._worlds.world, method) is not getattr(RemoteWorld, method)

    def _plan(self, task: Task) -> Plan:
        if task.id not in self._plans:
            raise SetupError(f"Task {task.id!r} is not one of those that this AgentEnv was made with.")
        return self._plans[task.id]

    def _new_game(self, context: Context) -> Game:
        plan = self._plan(context.task)
        return (ServedGame if plan.offer.served else Game)(self.link, plan, context)


def checked_worlds(world: Any, world_kwargs: Mapping[str, Any] | None) -> ClassBackend:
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
