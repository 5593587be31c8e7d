"""Starts an episode's servers and workspace ahead of it. All of this runs on the background loop."""

import asyncio
import json
import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv_trl.backends.mcp.config import WORKSPACE, Server
from agentenv_trl.backends.mcp.connection import McpConnection
from agentenv_trl.core.errors import WorldError
from agentenv_trl.core.folder import TemporaryFolder
from agentenv_trl.core.janitor import make_workspace
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.core.task import TaskFile
from agentenv_trl.kit.workspace import Workspace

Listings = dict[str, list[dict[str, Any]]]
"""The tools of each server."""
Files = tuple[TaskFile, ...]


class RunningServers:
    """A workspace, and a session with each of some servers. It is used once."""

    def __init__(
        self, servers: Mapping[str, Server], starts: asyncio.Semaphore, baseline: Path | None = None, files: Files = ()
    ) -> None:
        self.workspace = TemporaryFolder(make_workspace)
        self.connections: dict[str, McpConnection] = {}
        self._baseline, self._files = baseline, files
        self._filling: asyncio.Future[None] | None = None
        self.ready = asyncio.create_task(self._start(servers, starts))

    def _fill(self, folder: Path) -> None:
        Workspace(folder).restore(self._baseline)
        Workspace(folder).stage(self._files)

    async def _start(self, servers: Mapping[str, Server], starts: asyncio.Semaphore) -> Listings:
        async with starts:
            folder = self.workspace.path
            self._filling = asyncio.ensure_future(asyncio.to_thread(self._fill, folder))
            await asyncio.shield(self._filling)
            for name, server in servers.items():
                self.connections[name] = McpConnection(name, server, folder)
            listings = {name: await connection.list_tools() for name, connection in self.connections.items()}
        return dict(map_texts(self.as_shown, listings))

    def as_shown(self, text: str) -> str:
        """Each episode's folder has another path, and the rollouts of a group must read the same."""
        return text.replace(str(self.workspace.path), WORKSPACE)

    def as_meant(self, text: str) -> str:
        is_path = (text == WORKSPACE or text.startswith(f"{WORKSPACE}/")) and "\n" not in text
        return f"{self.workspace.path}{text.removeprefix(WORKSPACE)}" if is_path else text

    async def check(self, expected: Listings) -> None:
        listings = await asyncio.shield(self.ready)
        for name, connection in self.connections.items():
            if _digest(listings[name]) != _digest(expected[name]):
                raise WorldError(
                    f"the MCP server {name!r} now lists other tools than the model is shown", "tools_changed"
                )
            await connection.check_alive()

    async def stop(self) -> None:
        self.ready.cancel()
        await asyncio.gather(self.ready, *filter(None, [self._filling]), return_exceptions=True)
        await asyncio.gather(*(connection.close() for connection in self.connections.values()))

    async def discard(self) -> None:
        await self.stop()
        await asyncio.to_thread(self.workspace.remove)


def _digest(tools: list[dict[str, Any]]) -> set[str]:
    return {json.dumps([tool["name"], tool.get("inputSchema")], sort_keys=True) for tool in tools}


class ServerPool:
    """Starts each episode's servers, and holds the shared ones and the spares until it is closed."""

    def __init__(self, own: Mapping[str, Server], shared: Mapping[str, Server], baseline: Path | None) -> None:
        self._own, self._shared, self._baseline = own, shared, baseline
        self.spares: deque[RunningServers] = deque()
        """Any episode may take one, so all must have the same files."""
        self._common: RunningServers | None = None
        # Starting is mostly computing. With this limit, the servers that are waited for start before the spares.
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    def new(self, files: Files) -> RunningServers:
        return RunningServers(self._own, self._starts, self._baseline, files)

    async def common(self, expected: Listings | None = None) -> RunningServers:
        """The shared servers. They are started again if one has died."""
        self._common = common = self._common or RunningServers(self._shared, asyncio.Semaphore())
        try:
            await (asyncio.shield(common.ready) if expected is None else common.check(expected))
        except Exception:
            if self._common is common:
                self._common = None
                await common.discard()
            raise
        return common

    async def close(self) -> None:
        unused, self._common = [*self.spares, *filter(None, [self._common])], None
        self.spares.clear()
        await asyncio.gather(*(running.discard() for running in unused))
