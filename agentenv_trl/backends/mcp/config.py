"""The keywords of `AgentEnv.mcp`, and the settings of one server."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import map_texts

Servers = Mapping[str, Any] | str | os.PathLike[str]

WORKSPACE = "/workspace"
"""What the model and a server's settings call the episode's folder, wherever it really is."""

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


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
    """Its texts may hold `${workspace}`, `${NAME}` and `${NAME:-default}`."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: Literal["stdio", "local", "http", "streamable-http", "streamableHttp", "streamable_http"] | None = None
    file_env: dict[str, str] = {}
    """The variables from its `envFile`. They are taken as they are, and `env` overrides them."""
    include_tools: list[str] = ["*"]
    exclude_tools: list[str] = []

    def allows(self, tool: str) -> bool:
        is_included = any(fnmatchcase(tool, each) for each in self.include_tools)
        return is_included and not any(fnmatchcase(tool, each) for each in self.exclude_tools)

    def definition(self) -> dict[str, Any]:
        """It holds no secret. A run knows the tools by their schemas."""
        return self.model_dump(include={"command", "args", "cwd", "url", "type"})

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
        fields = map_texts(lambda text: with_variables(text, workspace), self.model_dump(exclude={"file_env"}))
        return Server(**fields | {"env": self.file_env | fields["env"]})


def with_variables(setting: str, workspace: Path) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] == "workspace":
            return str(workspace)
        if (found := os.environ.get(match[1], match[2])) is None:
            raise SetupError(f"An MCP server's settings use {match[0]}, which is not set. Export it.")
        return found

    return _VARIABLE.sub(value, setting)


def names_workspace(setting: str) -> bool:
    return any(match[1] == "workspace" for match in _VARIABLE.finditer(setting))


def is_script(argument: str) -> bool:
    return argument.endswith((".py", ".js", ".mjs", ".cjs", ".ts", ".jar", ".sh")) and os.path.isfile(argument)
