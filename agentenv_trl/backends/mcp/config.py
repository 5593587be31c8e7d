"""The keywords of `AgentEnv.mcp`, and the `mcpServers` object that MCP clients keep their servers in."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.data.rows import rows

Servers = Mapping[str, Any] | str | os.PathLike[str]

WORKSPACE = "/workspace"
"""What the model and a server's settings call the episode's folder, wherever it really is."""

_KEYS = ("mcpServers", "servers")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_WORKSPACE_VARIABLES = ("workspace", "workspaceFolder")


class McpOptions(BaseModel, frozen=True):
    """The keywords of `AgentEnv.mcp`."""

    score: Any = None
    setup: Any = None
    expert: Any = None
    baseline: Path | None = None
    shared: bool | tuple[str, ...] = False
    reads_files_at_start: bool = True
    start_ahead: bool = True
    needs_reply: bool = False
    path_arguments: re.Pattern[str] = re.compile(
        r"(?i)(path|file|file_?name|dir|director(y|ie)|folder|repo|repository|root|cwd|source|src|destination|dest)s?$"
    )
    timeout_is_mistake: bool = False
    name: str | None = None


class Server(BaseModel, coerce_numbers_to_str=True):
    """Clients add keys of their own, which are ignored."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "streamable_http"] | None = None
    disabled: bool = False

    @property
    def takes_real_paths(self) -> bool:
        """A server at a `url` has its own files, and one in a container may really have a `/workspace`."""
        return self.url is None and not any(re.search(rf"[:=]{WORKSPACE}\b", each) for each in self.args)

    @property
    def fixed_paths(self) -> list[str]:
        """The paths in a command's settings that are the same for every episode."""
        values = [each.rpartition("=")[2] for each in self.args]
        paths = [each for each in values if each.startswith(("/", "~")) and not is_script(each)]
        return [each for each in (*paths, self.cwd) if each and not names_workspace(each)]

    def filled(self, workspace: Path) -> "Server":
        """With values for `${workspace}` and the user's variables. Until then it holds no secret from those."""

        def value(match: re.Match[str]) -> str:
            if match[1] in _WORKSPACE_VARIABLES:
                return str(workspace)
            if (found := os.environ.get(match[1], match[2])) is None:
                raise SetupError(f"An MCP server's settings use {match[0]}, which is not set. Export it.")
            return found

        return Server(**map_texts(lambda text: _VARIABLE.sub(value, text), self.model_dump()))


def names_workspace(setting: str) -> bool:
    return any(match[1] in _WORKSPACE_VARIABLES for match in _VARIABLE.finditer(setting))


def read_servers(given: Servers) -> dict[str, Server]:
    content = given if isinstance(given, Mapping) else next((row.data for row in rows(given)), None)
    if content is None:
        raise SetupError(f"{given}: It holds no servers. Add one, under `mcpServers`.")
    listed = next((content[key] for key in _KEYS if key in content), content) if isinstance(content, Mapping) else None
    if not (isinstance(listed, Mapping) and all(isinstance(entry, Mapping) for entry in listed.values())):
        raise SetupError(
            '`servers` gives each server a name: {"git": {"command": "mcp-server-git"}}, or a file of that.'
        )
    servers = {name: _server(name, entry) for name, entry in listed.items() if not entry.get("disabled")}
    if not servers:
        raise SetupError("`servers` holds no server that is enabled. Add one.")
    return servers


def is_script(argument: str) -> bool:
    return argument.endswith((".py", ".js", ".mjs", ".cjs", ".ts", ".jar", ".sh")) and os.path.isfile(argument)


def _server(name: str, entry: Mapping[str, Any]) -> Server:
    if entry.get("type") == "sse":
        raise SetupError(f"The server {name!r} uses the retired SSE transport. Give its streamable HTTP address.")
    try:
        server = Server(**to_jsonable_python(entry))  # This turns paths into text.
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"The server {name!r} has a wrong `{problem['loc'][0]}`: {problem['msg']}.") from None
    if (server.command is None) == (server.url is None):
        raise SetupError(f"The server {name!r} needs either a `command` or a `url`.")
    return server
