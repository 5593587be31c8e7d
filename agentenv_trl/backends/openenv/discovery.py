"""Finds which tools a server offers for each task: from its Task API, or by opening a session and asking."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from agentenv_trl.backends.openenv.connection import ServerError
from agentenv_trl.backends.openenv.game import LIST_TOOLS, Plan, check_opened, listed_tools
from agentenv_trl.backends.openenv.sessions import Sessions
from agentenv_trl.backends.openenv.tasks import Entry
from agentenv_trl.backends.openenv.tools import Offer
from agentenv_trl.backends.openenv.web import Web
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.settings import Settings

_PROBES_AT_ONCE = 4


def served_plans(entries: list[Entry]) -> dict[str, Plan]:
    offers: dict[str, Offer] = {}
    plans = {}
    for entry in entries:
        assert entry.facts is not None
        tools, timeouts = entry.listed.get("tools"), entry.facts.timeouts
        if (key := json.dumps([tools, timeouts])) not in offers:
            offers[key] = Offer.listed(tools, served=True, timeouts=timeouts)
        plans[entry.task.id] = Plan(offers[key], entry.selector, entry.facts.observes, entry.facts.needs_reply)
    return plans


def probed_plans(
    entries: list[Entry], arguments: Callable[[Entry], dict[str, Any]], sessions: Sessions, web: Web, settings: Settings
) -> dict[str, Plan]:
    """A probe can cost a container, so by default one task stands for all that the server gives the same agent."""

    def kind(entry: Entry) -> str:
        return entry.task.id if sessions.options.probe_each_task else str(entry.listed.get("agent"))

    samples = {kind(entry): entry for entry in reversed(entries)}
    listings = runtime.run(_probe_all([arguments(entry) for entry in samples.values()], sessions, settings))
    keys = dict(zip(samples, map(json.dumps, listings), strict=True))
    offers = {
        key: Offer.of_action(web.action_schema()) if listing is None else Offer.listed(listing)
        for key, listing in dict(zip(keys.values(), listings, strict=True)).items()
    }
    chosen = [(entry, offers[keys[kind(entry)]]) for entry in entries]
    return {entry.task.id: Plan(offer, entry.selector, needs_reply=offer.takes_reply) for entry, offer in chosen}


async def _probe_all(resets: list[dict[str, Any]], sessions: Sessions, settings: Settings) -> list[Any]:
    slots = asyncio.Semaphore(_PROBES_AT_ONCE)

    async def probe(arguments: dict[str, Any]) -> Any:
        async with slots:
            return await _probe_with_retries(arguments, sessions, settings)

    probes = [asyncio.create_task(probe(arguments)) for arguments in resets]
    try:
        return await asyncio.gather(*probes)
    finally:
        for unfinished in probes:
            unfinished.cancel()
        await asyncio.gather(*probes, return_exceptions=True)
        await sessions.close()


async def _probe_with_retries(arguments: dict[str, Any], sessions: Sessions, settings: Settings) -> Any:
    retries = settings.reset_retries
    while True:
        try:
            async with asyncio.timeout(settings.reset_timeout):
                return await _probe(arguments, sessions)
        except TimeoutError:
            raise SetupError(f"{sessions.address.url} did not finish a reset within `reset_timeout`.") from None
        except WorldError:
            if not retries:
                raise
            retries -= 1


async def _probe(arguments: dict[str, Any], sessions: Sessions) -> Any:
    """The server's list of tools, or `None` if it takes plain actions."""
    connection, opening = await sessions.start(None, arguments, None)
    try:
        check_opened(opening)
        try:
            answer = await connection.play("step", LIST_TOOLS)
        except ServerError:
            return None
        return listed_tools(answer) if isinstance(answer.observation.get("tools"), list) else None
    finally:
        await connection.close()
