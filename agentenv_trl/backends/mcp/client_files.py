"""Reads the servers from the file of an MCP client: Claude, VS Code, Cursor, Gemini CLI, Windsurf or Cline.

A key that we do not know may limit what a server is allowed to do. So each key of a server is honoured, is known to
limit nothing, or is refused by name.
"""

import functools
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dotenv
import json5
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from agentenv_trl.backends.mcp.config import Server, Servers, is_script, with_variables
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.data.files import read_text
from agentenv_trl.data.rows import rows
from agentenv_trl.utils.keywords import did_you_mean

_SERVER_LISTS = ("mcpServers", "servers", "mcp.servers")
_FIELDS = {
    **{key: key for key in ("command", "args", "env", "envFile", "cwd", "headers")},
    **dict.fromkeys(("url", "httpUrl", "serverUrl"), "url"),
    **dict.fromkeys(("type", "transportType", "transport"), "type"),
    **dict.fromkeys(("includeTools", "enabledTools", "allowedTools", "tools"), "include_tools"),
    **dict.fromkeys(("excludeTools", "disabledTools"), "exclude_tools"),
}
# These describe a server, spare a person a question, or steer the client. Our own deadlines replace its `timeout`.
_WITHOUT_EFFECT = (
    *("name", "description", "comment", "version", "gallery", "icon", "source"),
    *("autoApprove", "alwaysAllow", "trust", "timeout", "dev", "watchPaths", "alwaysLoad"),
)
# A client's settings hold much that is not about MCP, so outside a server only these keys are refused.
_OUTER_LIMITS = (
    *("includeTools", "excludeTools", "disabledTools", "tools.exclude", "permissions.deny"),
    *("allowMCPServers", "allowedMcpServers", "excludeMCPServers", "deniedMcpServers"),
    *("disabledMcpServers", "disabledMcpjsonServers"),
)
_PROJECT = "${workspaceFolder}"
_BARE_VARIABLE = re.compile(r"(?<![^\s=:])\$([A-Z_][A-Z0-9_]*)\b")
_CLIENTS_VARIABLE = re.compile(r"\$\{(?!env:)[a-z]\w*:(?!-)[^}]*\}")


def read_servers(given: Servers) -> dict[str, Server]:
    content, project = _read(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else (given, Path.cwd())
    if not content:
        raise SetupError(f"{given}: It holds no servers. Add one, under `mcpServers`.")
    listed = next((found for key in _SERVER_LISTS if (found := _at(content, key)) is not None), content)
    if not (isinstance(listed, Mapping) and all(isinstance(entry, Mapping) for entry in listed.values())):
        raise SetupError(
            '`servers` gives each server a name: {"git": {"command": "mcp-server-git"}}, or a file of that.'
        )
    own_project = projects.get(str(project)) if isinstance(projects := _at(content, "projects"), Mapping) else None
    if key := next((key for key in _OUTER_LIMITS if _at(content, key) or _at(own_project, key)), None):
        raise SetupError(
            f"`{key}` limits what may run, and is not supported outside a server. In a copy of the file, replace it "
            'with `excludeTools`, `includeTools` or `"disabled": true` in the servers that it is about.'
        )
    allowed, excluded = _at(content, "mcp.allowed"), _at(content, "mcp.excluded") or ()
    names = [name for name in listed if (allowed is None or name in allowed) and name not in excluded]
    entries = {name: to_jsonable_python(listed[name]) for name in names}  # This turns paths into text.
    servers = {name: _server(name, entry, project) for name, entry in entries.items() if _is_enabled(name, entry)}
    if not servers:
        raise SetupError("`servers` holds no server that is enabled. Add one.")
    return servers


def _read(path: Path) -> tuple[Any, Path]:
    """The file's content, and its project. A file in `.vscode` or `.cursor` belongs to the folder above."""
    folder = Path(os.path.abspath(path)).parent
    project = folder.parent if folder.name.startswith(".") else folder
    project = Path.cwd() if project == Path.home() else project  # The user's own file serves every project.
    if path.suffix.lower() in (".yaml", ".yml"):
        return next((row.data for row in rows(path)), None), project
    text = read_text(path)
    try:
        return json5.loads(text, allow_duplicate_keys=False) if text.strip() else None, project
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: This is not valid JSON: {str(error).replace('<string>:', 'line ')}") from None


def _at(content: Any, path: str) -> Any:
    return functools.reduce(lambda at, key: at.get(key) if isinstance(at, Mapping) else None, path.split("."), content)


def _is_enabled(name: str, entry: dict[str, Any]) -> bool:
    for key in ("enabled", "disabled"):
        if not isinstance(entry.get(key), bool | None):
            raise SetupError(f"The server {name!r} has a wrong `{key}`: write true or false, without quotes.")
    return entry.get("enabled") is not False and not entry.get("disabled")


def _server(name: str, entry: dict[str, Any], project: Path) -> Server:
    keys = _keys_by_field(name, entry)
    fields = {field: entry[key] for field, key in keys.items()}
    if fields.get("type") == "sse":
        raise SetupError(f"The server {name!r} uses the retired SSE transport. Give its streamable HTTP address.")
    try:
        server = Server(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"The server {name!r} has a wrong `{keys[problem['loc'][0]]}`: {problem['msg']}.") from None
    if (server.command is None) == (server.url is None):
        raise SetupError(f"The server {name!r} needs either a `command` or a `url`.")
    server = _with_our_variables(name, server, project)
    if env_file := fields.get("envFile"):
        path = project / os.path.expanduser(with_variables(_in_our_spelling(str(env_file), project), project))
        values = dotenv.dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False)
        server.file_env = {key: value for key, value in values.items() if value is not None}
    return server


def _keys_by_field(name: str, entry: dict[str, Any]) -> dict[Any, str]:
    """Clients have several names for one field."""
    keys: dict[Any, str] = {}
    for key, value in entry.items():
        is_unused = value is None or (key, value) == ("sandboxEnabled", False)
        if is_unused or key in (*_WITHOUT_EFFECT, "enabled", "disabled") or key.startswith(("_", "$", "//")):
            continue
        if key not in _FIELDS:
            raise SetupError(
                f"The server {name!r} has the key `{key}`, which is not supported. If the server may run without it, "
                f"remove it.{did_you_mean(key, _FIELDS)}"
            )
        if (other := keys.setdefault(_FIELDS[key], key)) != key and entry[other] != value:
            raise SetupError(f"The server {name!r} has both `{other}` and `{key}`. Keep one of them.")
    return keys


def _with_our_variables(name: str, server: Server, project: Path) -> Server:
    """A server may be started from the project's folder. It may not work there, where rollouts could destroy files."""

    def argument(before: str, text: str) -> str:
        if re.fullmatch("-[a-z]*c", before) and " " in text:  # This is a shell's script, which has its own `$NAME`.
            return text
        return path if is_script(path := _in_our_spelling(text, project)) else _in_our_spelling(text)

    fields = map_texts(_in_our_spelling, server.model_dump())
    fields["args"] = list(map(argument, ["", *server.args], server.args))
    fields["command"] = fields["command"] and _in_our_spelling(fields["command"], project)
    server = Server(**fields)
    if _PROJECT in (settings := server.model_dump_json()):
        raise SetupError(
            f"The server {name!r} is given {_PROJECT}, your project's folder, which every rollout could change. Write "
            "${workspace} for each episode's own folder, or else the project's path."
        )
    if found := _CLIENTS_VARIABLE.search(settings):
        raise SetupError(
            f"The server {name!r} uses {found[0]}, which only its client can fill in. Export the value under a name, "
            "and write ${NAME} in its place."
        )
    return server


def _in_our_spelling(text: str, project: Path | None = None) -> str:
    """`$NAME` counts only in capitals and at the start of a word, since passwords and URLs hold that sign too."""
    text = _BARE_VARIABLE.sub(r"${\1}", text).replace("${userHome}", "${HOME}")
    text = text.replace("${pathSeparator}", os.sep).replace("${/}", os.sep)
    return text if project is None else text.replace(_PROJECT, str(project))
