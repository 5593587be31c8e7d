"""Worlds on an OpenEnv server or a Hugging Face Space.

This speaks the protocol itself: the `openenv` package cannot be installed beside a current vLLM, its client costs a
thread for each game, and after a lost connection that client plays on in a session that was never reset.
"""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from agentenv_trl.backends.address import Address
from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.backends.openenv.backend import RemoteBackend, checked_worlds
from agentenv_trl.backends.openenv.connection import Step
from agentenv_trl.backends.openenv.discovery import probed_plans, served_plans
from agentenv_trl.backends.openenv.game import Game, Link, Plan
from agentenv_trl.backends.openenv.options import Options
from agentenv_trl.backends.openenv.seeds import SeedWatch
from agentenv_trl.backends.openenv.sessions import Sessions
from agentenv_trl.backends.openenv.tasks import Entry, given_entries, listed_entries, with_a_split_to_train_on
from agentenv_trl.backends.openenv.tools import Offer
from agentenv_trl.backends.openenv.web import Web
from agentenv_trl.backends.openenv.world import RemoteWorld, set_game_factory
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Context, World, attach

__all__ = ["RemoteWorld", "Step", "connect"]


def connect(
    url: str,
    tasks: list[Task] | None,
    settings: Settings,
    world: type[RemoteWorld] = RemoteWorld,
    world_kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> tuple[Backend, list[Task]]:
    """Wait for the server, and learn its tasks and tools. `keywords` are the fields of `Options`."""
    options, worlds = Options.of(keywords), checked_worlds(world, world_kwargs)
    address = Address(url, options)
    if tasks is None and world.default_tasks.__func__ is not World.default_tasks.__func__:  # type: ignore[attr-defined]
        tasks = list(world.default_tasks())
    with contextlib.closing(Web(address)) as web:
        web.wake()
        link = Link(Sessions(address, options), SeedWatch(address.url), settings.tool_timeout)
        name = web.name()
        listed = listed_entries(web.tasks(name) if name else {}, needs_prompts=tasks is None)
        entries = _entries(tasks, listed, settings, address)
        try:
            if all(entry.facts for entry in entries):
                plans = served_plans(entries)
            else:
                plans = probed_plans(entries, partial(_reset_arguments, worlds, link), link.sessions, web, settings)
        except WorldError as error:
            raise SetupError(f"Cannot learn the tools of {address.url}: {error}") from None
    return RemoteBackend(name or "remote", link, plans, worlds), [entry.task for entry in entries]


def _entries(tasks: list[Task] | None, listed: list[Entry], settings: Settings, address: Address) -> list[Entry]:
    if tasks is not None:
        return given_entries(tasks, listed)
    if not listed:
        raise SetupError(
            f"{address.url} lists no tasks, so pass your own. With an empty prompt, the server's opening is the "
            'prompt: AgentEnv(url, [Task(id=str(n), prompt="") for n in range(1000)]).'
        )
    return with_a_split_to_train_on(listed, settings)


def _reset_arguments(worlds: ClassBackend, link: Link, entry: Entry) -> dict[str, Any]:
    """What a game of this task would send, which a subclass may have changed."""
    world = worlds.make()
    assert isinstance(world, RemoteWorld)
    attach(world, Context(entry.task))
    set_game_factory(world, partial(Game, link, Plan(Offer(()), entry.selector)))
    return world.reset_arguments(entry.task)
