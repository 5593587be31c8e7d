"""Asks a server for its tasks and their tools. Tools that the Task API omits are found by opening a session."""

import asyncio
import functools
import json
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.backends.openenv.connection import ServerError
from agentenv_trl.backends.openenv.sessions import Sessions
from agentenv_trl.backends.openenv.tasks import RemoteTask
from agentenv_trl.backends.openenv.tools import ServerTools
from agentenv_trl.backends.openenv.world import LIST_TOOLS, Game, RemoteWorld, attach_game, check_opened, listed_tools
from agentenv_trl.backends.remote.http import MAX_BODY_BYTES, Http
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.world import Context, attach
from agentenv_trl.data.files import MAX_TASKS

_PROBES_AT_ONCE = 4


class _UnlistableError(SetupError):
    """A split cannot be read whole."""


class OpenEnvHttp(Http):
    def name(self) -> str | None:
        names = self.json("/list_environments")
        return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None

    def action_schema(self) -> dict[str, Any]:
        match self.json("/schema"):
            case {"action": dict(schema)} if isinstance(schema.get("properties", {}), dict):
                return schema
        raise SetupError(f"{self.address.url} lists no tools, and gives no schema of its action at /schema.")

    def tasks(self, name: str, needs_all: bool) -> dict[str, list[Any]]:
        """Each split's tasks. The result is empty if the server has no Task API.

        A server's list may be only a preview, so `num_tasks` says how many there are. Without `needs_all`, the
        preview will do for a split that cannot be read whole.
        """
        root = f"/{quote(name, safe='')}"
        splits = self.json(f"{root}/splits")
        if not isinstance(splits, list):
            return {}
        names = [str(split.get("name") if isinstance(split, dict) else split) for split in splits]
        return {split: tasks for split in names if (tasks := self._split(root, split, needs_all))}

    def _split(self, root: str, split: str, needs_all: bool) -> list[Any]:
        listed = self._listed(f"{root}/tasks", split=split)
        match self.json(f"{root}/num_tasks", {"split": split}):
            case {"num_tasks": int(count)} if count > len(listed):
                try:
                    return self._all(root, split, count, has_preview=bool(listed))
                except _UnlistableError:
                    if needs_all:
                        raise
                    return listed
        return listed or self._listed(f"{root}/task_range", split=split)

    def _all(self, root: str, split: str, count: int, has_preview: bool) -> list[Any]:
        """This starts at 0, since a preview may be a sample. A server may also cut each range short."""

        def refusal(problem: str) -> SetupError:
            return _UnlistableError(
                f"{self.address.url} has {count:,} tasks in the split {split!r}, {problem}. Pass your own `tasks`, "
                f'such as Task(id="0", prompt="", config={{"split": {split!r}, "index": 0}}).'
            )

        if count > MAX_TASKS:
            raise refusal(f"and the limit is {MAX_TASKS:,}")
        tasks: list[Any] = []
        size, has_ranges = 0, True
        while (start := len(tasks)) < count:
            page = self._listed(f"{root}/task_range", split=split, start=start, stop=count) if has_ranges else []
            if not (has_ranges := bool(page)):
                match self.json(f"{root}/task", {"split": split, "index": start}):
                    case {"task": task}:
                        page = [task]
                    case _ if has_preview or tasks:
                        raise refusal("but gives only some of them")
                    case _:  # The server only counts its tasks, and shows each at its reset.
                        return [None] * count
            if (size := size + len(json.dumps(page))) > MAX_BODY_BYTES:
                raise refusal(f"which take more than the limit of {MAX_BODY_BYTES >> 20} MB")
            tasks += page
        return tasks[:count]

    def _listed(self, path: str, **body: Any) -> list[Any]:
        match self.json(path, body):
            case {"tasks": list(tasks)}:
                return tasks
        return []


def with_probed_tools(
    remote_tasks: list[RemoteTask], worlds: ClassBackend, sessions: Sessions, http: OpenEnvHttp
) -> list[RemoteTask]:
    """A probe may start a container on the server, so by default we probe only one task for each `agent`."""

    def kind(remote: RemoteTask) -> str:
        return remote.task.id if sessions.options.probe_each_task else remote.agent

    @functools.cache  # Tasks with the same tools share them.
    def tools_of(listing: str) -> ServerTools:
        tools = json.loads(listing)
        return ServerTools.of_action(http.action_schema()) if tools is None else ServerTools.listed(tools)

    samples = {kind(remote): remote for remote in reversed(remote_tasks)}
    resets = [_reset_arguments(remote, worlds, sessions) for remote in samples.values()]
    listings = runtime.run(_probe_all(resets, sessions))
    by_kind = {name: tools_of(json.dumps(listing)) for name, listing in zip(samples, listings, strict=True)}
    probed = ((remote, by_kind[kind(remote)]) for remote in remote_tasks)
    return [replace(remote, server_tools=tools, needs_reply=tools.takes_reply) for remote, tools in probed]


def _reset_arguments(remote: RemoteTask, worlds: ClassBackend, sessions: Sessions) -> dict[str, Any]:
    """We build a world to get them, since a subclass may change them."""
    world, context = worlds.make(), Context(remote.task)
    assert isinstance(world, RemoteWorld)
    attach(world, context)
    attach_game(world, Game(sessions, remote, context))
    return world.reset_arguments(remote.task)


async def _probe_all(resets: list[dict[str, Any]], sessions: Sessions) -> list[Any]:
    settings, slots = sessions.settings, asyncio.Semaphore(_PROBES_AT_ONCE)

    @retry(retry=retry_if_exception_type(WorldError), stop=stop_after_attempt(settings.reset_retries + 1), reraise=True)
    async def probe(arguments: dict[str, Any]) -> Any:
        try:
            async with slots, asyncio.timeout(settings.reset_timeout):
                return await _probe(arguments, sessions)
        except TimeoutError:
            raise SetupError(f"{sessions.address.url} did not finish a reset within `reset_timeout`.") from None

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
