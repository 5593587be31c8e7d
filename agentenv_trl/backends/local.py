"""Worlds that are built in this process, from a `World` class."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from agentenv_trl.backends.fleet import FleetWorld
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.folder import TemporaryFolder
from agentenv_trl.core.janitor import make_workspace
from agentenv_trl.core.signatures import accepts, is_reserved, marked_tools
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN, Tool
from agentenv_trl.core.world import Context, World, overrides
from agentenv_trl.kit.sandbox import SandboxWorld
from agentenv_trl.kit.sandbox.images import build_images
from agentenv_trl.kit.workspace import Workspace
from agentenv_trl.workers.signals import SignalAwareExecutor


class ClassBackend(Backend):
    def __init__(self, world: type[World], world_kwargs: Mapping[str, Any] | None = None) -> None:
        if not (isinstance(world, type) and issubclass(world, World)):
            raise SetupError(f"Expected a subclass of World, not {world!r}. Pass the class itself, not an instance.")
        self.world, self.world_kwargs = world, dict(world_kwargs or {})
        self.name = world.__name__
        self.has_expert = overrides(world, "expert")
        self.hears_replies = overrides(world, "on_reply")
        self._tools = _checked_tools(world)
        self._check_world()
        if issubclass(world, SandboxWorld) and (image := self.world_kwargs.get("image")) is not None:
            build_images({self.name: image})  # No episode should wait for a build.
        methods = [getattr(world, name) for name in ("reset", "observe", "score", "close") if overrides(world, name)]
        methods += [tool.function for tool in self._tools]
        self._blocks = not all(map(inspect.iscoroutinefunction, methods))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.world, self.world_kwargs)

    def definition(self) -> dict[str, Any]:
        return {"world": self.world, "world_kwargs": self.world_kwargs}

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._tools

    def make(self) -> World:
        return self.world(**self.world_kwargs)

    def executor(self) -> SerialExecutor:
        return SignalAwareExecutor(pinned=self._blocks)

    def preparation(self, world: World, context: Context) -> Callable[[], object] | None:
        stage = staging(world, context)
        wait = world.wait_for_slot if isinstance(world, FleetWorld) and context.can_wait else None
        if stage is None or wait is None:
            return stage or wait

        def prepare() -> object:
            stage()
            return wait()  # The executor awaits this on the loop.

        return prepare

    def observes(self, task: Task) -> bool:
        return overrides(self.world, "observe")

    def needs_reply(self, task: Task) -> bool:
        return bool(task.turns) or self.world.needs_reply or self.hears_replies

    def _check_world(self) -> None:
        if not overrides(self.world, "score"):
            raise SetupError(f"{self.name} has no score. Define `score(self, reply: str) -> float`.")
        try:
            inspect.signature(self.world).bind(**self.world_kwargs)
        except TypeError as error:
            raise SetupError(f"Cannot build {self.name}: {error}. Check `world_kwargs`.") from None
        for method, arguments in (("reset", ["task"]), ("score", ["reply"]), ("observe", []), ("close", [])):
            function = inspect.getattr_static(self.world, method)
            if inspect.isfunction(function) and not accepts(function, ["self", *arguments], {}):
                raise SetupError(f"Define {self.name}.{method} as `{method}({', '.join(['self', *arguments])})`.")


def staging(world: World, context: Context) -> Callable[[], None] | None:
    """Give the episode its workspace. This returns the work of filling it, if there is any."""
    context.workspace = TemporaryFolder(make_workspace)

    def stage() -> None:
        workspace = Workspace(context.workspace.path)
        workspace.restore(world.baseline)
        workspace.stage(context.task.files)

    return stage if world.baseline is not None or context.task.files else None


def _checked_tools(world: type[World]) -> tuple[Tool, ...]:
    tools = marked_tools(world)
    names = [tool.name for tool in tools.values()]
    for attribute, tool in tools.items():
        where = f"{world.__name__}.{attribute}"
        if is_reserved(tool.name) or tool.name == END_TURN:
            raise SetupError(f"{where}: the tool name {tool.name!r} is reserved. Choose another with @tool(name=...).")
        if hasattr(World, attribute):
            raise SetupError(f"{where} hides World.{attribute}. Rename the method, and use @tool(name={attribute!r}).")
        if names.count(tool.name) > 1:
            raise SetupError(f"{world.__name__} has two tools named {tool.name!r}. Rename one.")
    return tuple(tools.values())
