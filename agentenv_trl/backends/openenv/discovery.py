"""Asks a server for its tasks and their tools. Tools that the Task API omits are found by opening a session."""

import asyncio
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from agentenv_trl.backends.connections import Http
from agentenv_trl.backends.openenv.connection import ServerError
from agentenv_trl.backends.openenv.game import LIST_TOOLS, Plan, check_opened, listed_tools
from agentenv_trl.backends.openenv.sessions import Sessions
from agentenv_trl.backends.openenv.tasks import RemoteTask
from agentenv_trl.backends.openenv.tools import ServerTools
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, WorldError

_PROBES_AT_ONCE = 4


class OpenEnvHttp(Http):
    def name(self) -> str | None:
        names = self.json("/list_environments")
        return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None

    def action_schema(self) -> dict[str, Any]:
        match self.json("/schema"):
            case {"action": dict(schema)} if isinstance(schema.get("properties", {}), dict):
                return schema
        raise SetupError(f"{self.address.url} lists no tools, and gives no schema of its action at /schema.")

    def tasks(self, name: str) -> dict[str, list[Any]]:
        """Each split's tasks. The result is empty if the server has no Task API."""
        root = f"/{quote(name, safe='')}"
        splits = self.json(f"{root}/splits")
        if not isinstance(splits, list):
            return {}
        names = [str(split.get("name") if isinstance(split, dict) else split) for split in splits]
        return {split: tasks for split in names if (tasks := self._split(root, split))}

    def _split(self, root: str, split: str) -> list[Any]:
        for route in ("tasks", "task_range"):
            match self.json(f"{root}/{route}", {"split": split}):
                case {"tasks": list(tasks)}:
                    return tasks
        match self.json(f"{root}/num_tasks", {"split": split}):
            case {"num_tasks": int(count)}:
                answers = (self.json(f"{root}/task", {"split": split, "index": index}) for index in range(count))
                return [answer.get("task") if isinstance(answer, dict) else None for answer in answers]
        return []


def served_plans(entries: list[RemoteTask]) -> dict[str, Plan]:
    offers: dict[str, ServerTools] = {}
    plans = {}
    for entry in entries:
        assert entry.facts is not None
        tools, timeouts = entry.listed.get("tools"), entry.facts.timeouts
        if (key := json.dumps([tools, timeouts])) not in offers:
            offers[key] = ServerTools.listed(tools, served=True, timeouts=timeouts)
        plans[entry.task.id] = Plan(offers[key], entry.selector, entry.facts.observes, entry.facts.needs_reply)
    return plans


def probed_plans(
    entries: list[RemoteTask],
    arguments: Callable[[RemoteTask], dict[str, Any]],
    sessions: Sessions,
    web: OpenEnvHttp,
) -> dict[str, Plan]:
    """A probe may start a container on the server, so by default we probe only one task for each `agent`."""

    def kind(entry: RemoteTask) -> str:
        return entry.task.id if sessions.options.probe_each_task else str(entry.listed.get("agent"))

    samples = {kind(entry): entry for entry in reversed(entries)}
    listings = runtime.run(_probe_all([arguments(entry) for entry in samples.values()], sessions))
    keys = dict(zip(samples, map(json.dumps, listings), strict=True))
    offers = {
        key: ServerTools.of_action(web.action_schema()) if listing is None else ServerTools.listed(listing)
        for key, listing in dict(zip(keys.values(), listings, strict=True)).items()
    }
    chosen = [(entry, offers[keys[kind(entry)]]) for entry in entries]
    return {entry.task.id: Plan(offer, entry.selector, needs_reply=offer.takes_reply) for entry, offer in chosen}


async def _probe_all(resets: list[dict[str, Any]], sessions: Sessions) -> list[Any]:
    settings, slots = sessions.settings, asyncio.Semaphore(_PROBES_AT_ONCE)

    async def probe(arguments: dict[str, Any]) -> Any:
        for retries_left in range(settings.reset_retries, -1, -1):
            try:
                async with slots, asyncio.timeout(settings.reset_timeout):
                    return await _probe(arguments, sessions)
            except TimeoutError:
                raise SetupError(f"{sessions.address.url} did not finish a reset within `reset_timeout`.") from None
            except WorldError:
                if not retries_left:
                    raise
        return None

    probes = [asyncio.create_task(probe(arguments)) for arguments in resets]
    try:
        return await asyncio.gather(*probes)
    finally:
        for unfinished in probes:
            unfinished.cancel()
        await asyncio.gather(*probes, return_exceptions=True)
        await sessions.close()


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
