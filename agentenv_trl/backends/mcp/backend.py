"""Makes worlds of MCP servers. It starts them once at the outset, to learn their tools."""

import asyncio
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from agentenv_trl.backends.dataset import functions_named
from agentenv_trl.backends.mcp.client_files import read_servers
from agentenv_trl.backends.mcp.config import McpOptions, Server, Servers, names_workspace
from agentenv_trl.backends.mcp.pool import Files, Listings, RunningServers, ServerPool
from agentenv_trl.backends.mcp.world import McpWorld, Route
from agentenv_trl.chat.schemas import aliases, argument_parser, as_parameters
from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.content import defuse
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.signatures import accepts, check_arguments
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Context
from agentenv_trl.kit.workspace import Workspace
from agentenv_trl.utils.keywords import checked_keywords, did_you_mean
from agentenv_trl.workers.signals import SignalAwareExecutor

_FUNCTIONS = {"score": ["world", "reply"], "setup": ["world"], "expert": ["world", "rng"]}
_DEFINING = (*_FUNCTIONS, "path_arguments", "baseline", "needs_reply", "timeout_is_mistake")


class McpBackend(Backend):
    def __init__(
        self, servers: dict[str, Server], options: McpOptions, files: Sequence[Files], settings: Settings
    ) -> None:
        """`files` holds those of the first task, and those of one more if the tasks differ in them."""
        self._arguments, self._servers = (servers, options, files, settings), servers
        self._rule = settings.rule
        self._suspects: set[str] = set()
        self.name, self.has_expert = options.name or "+".join(servers), options.expert is not None
        self._options = options.model_copy(update={name: _function(options, name) for name in _FUNCTIONS})
        shared = _shared(servers, options.shared)
        own = {name: each for name, each in servers.items() if name not in shared}
        _warn_of_fixed_paths(own)
        self._pool = ServerPool(own, shared, options.baseline)
        self._stages_late = len(files) > 1 and not options.reads_files_at_start
        self._starts_ahead = options.start_ahead and (len(files) == 1 or self._stages_late)
        self._listings = runtime.run(self._discover(files[0], settings.reset_timeout))
        in_workspace = {name for name, each in own.items() if each.takes_real_paths}
        allowed = {name: _allowed(name, servers[name], tools) for name, tools in self._listings.items()}
        self._routes, self._tools = _offer(allowed, in_workspace, (TimeoutError,) * options.timeout_is_mistake)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def definition(self) -> dict[str, Any]:
        servers = {name: server.definition() for name, server in self._servers.items()}
        return {"servers": servers} | {name: getattr(self._options, name) for name in _DEFINING}

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._tools

    def needs_reply(self, task: Task) -> bool:
        return bool(task.turns) or self._options.needs_reply

    async def make(self) -> McpWorld:
        return McpWorld(self._options, self._routes, self._rule, self._suspects)

    def executor(self) -> SerialExecutor:
        return SignalAwareExecutor()

    def preparation(self, world: Any, context: Context) -> Callable[[], object]:
        async def use(running: RunningServers) -> RunningServers:
            world.running, context.workspace = running, running.workspace
            await running.check(self._listings)
            return running

        async def connect() -> None:
            files = () if self._stages_late else context.task.files
            spare = self._pool.spares.popleft() if self._pool.spares else None
            try:
                running = await use(spare or self._pool.new(files))
            except WorldError:
                if spare is None:
                    raise
                await spare.discard()  # Spares can die together while they wait, which must not use up the retries.
                running = await use(self._pool.new(files))
            if self._starts_ahead:  # This keeps as many spares ready as were ever asked for together.
                self._pool.spares.append(self._pool.new(files))
            if self._stages_late:
                await asyncio.to_thread(Workspace(running.workspace.path).stage, context.task.files)
            world.connections = (await self._pool.common(self._listings)).connections | running.connections

        return connect

    async def close(self) -> None:
        await self._pool.close()

    async def _discover(self, files: Files, timeout: float | None) -> Listings:
        running = self._pool.new(() if self._stages_late else files)
        try:
            async with asyncio.timeout(timeout):
                listings = await asyncio.shield(running.ready) | (await self._pool.common()).ready.result()
        except TimeoutError:
            raise SetupError(f"The MCP servers did not start within {timeout:g} s. Raise `reset_timeout`.") from None
        except Exception as error:
            if not (isinstance(error, WorldError) or hasattr(error, "error")):
                raise
            raise SetupError(f"Cannot start: {error}\nCheck its settings. A command starts in the workspace.") from None
        finally:
            await asyncio.gather(running.discard(), self._pool.close())
        return {name: listings[name] for name in self._servers}


def connect(servers: Servers, tasks: list[Task], settings: Settings, keywords: dict[str, Any]) -> McpBackend:
    unknown, wrong = "AgentEnv.mcp has no option {name!r}.", "The option `{name}` is wrong: {why}."
    options = checked_keywords(McpOptions, keywords, unknown=unknown, wrong=wrong, also_known=Settings.model_fields)
    if not tasks:
        raise SetupError("MCP servers have no tasks of their own. Pass `tasks`, or `--tasks FILE`.")
    if options.score is None and settings.judge is None:
        raise SetupError("Give a function `score(world, reply)`, as `score=` or `-o score=file.py:name`, or a `judge`.")
    files = list(dict.fromkeys(task.files for task in tasks))[:2]
    return McpBackend(read_servers(servers), options, files, settings)


def _function(options: McpOptions, name: str) -> Callable[..., Any] | None:
    given, parameters = getattr(options, name), _FUNCTIONS[name]
    function = None if given is None else functions_named([given], name)[0]
    if function is not None and not accepts(function, parameters, {}):
        raise SetupError(f"Define `{name}` as `{name}({', '.join(parameters)})`.")
    return function


def _shared(servers: dict[str, Server], names: bool | tuple[str, ...]) -> dict[str, Server]:
    for name in (names := tuple(servers) if names is True else names or ()):
        if name not in servers:
            raise SetupError(f"`shared` names {name!r}, which is no server.{did_you_mean(name, servers)}")
        if names_workspace(servers[name].model_dump_json()):
            raise SetupError(f"The server {name!r} uses each episode's workspace, so it cannot be `shared`.")
    return {name: servers[name] for name in names}


def _warn_of_fixed_paths(servers: dict[str, Server]) -> None:
    for name, server in servers.items():
        if paths := server.fixed_paths:
            warnings.warn(
                f"Every episode's server {name!r} uses {paths[0]}. If it writes there, one rollout's work earns "
                "another's reward. Put such data in `baseline`, and name it by a relative path or under ${workspace}.",
                stacklevel=2,
            )


def _allowed(name: str, server: Server, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A tool that is turned off gets no route, so nothing can call it. A misspelt name would leave it on."""
    names = [tool["name"] for tool in tools]
    for pattern in (*server.include_tools, *server.exclude_tools):
        if pattern != "*" and not any(fnmatchcase(each, pattern) for each in names):
            message = f"The server {name!r} has no tool {pattern!r} to turn on or off.{did_you_mean(pattern, names)}"
            warnings.warn(message, stacklevel=2)
    return [tool for tool in tools if server.allows(tool["name"])]


def _offer(listings: Listings, in_workspace: set[str], mistakes: Any) -> tuple[dict[str, Route], tuple[Tool, ...]]:
    """A name that two servers use gets each server's name before it."""
    listed = {(server, tool["name"]): tool for server, tools in listings.items() for tool in tools}
    if not listed:
        raise SetupError(
            "The MCP servers list no tools that are turned on. Resources and prompts are not offered to the model."
        )
    uses = Counter(name for _, name in listed)
    names = {(server, name): name if uses[name] == 1 else f"{server}_{name}" for server, name in listed}
    usable, routes, tools = aliases(list(names.values())), {}, []
    for (server, own_name), tool in listed.items():
        wanted = names[server, own_name]
        if (name := usable[wanted]) in routes:
            raise SetupError(f"Two tools would both be called {wanted!r}. Give one of their servers another name.")
        schema, parameters = tool["inputSchema"], as_parameters(tool["inputSchema"])
        routes[name] = Route(server, own_name, tuple(parameters.get("required") or ()), server in in_workspace)
        description, parse = defuse(tool.get("description") or ""), argument_parser(schema, check_arguments)
        tools.append(Tool(name, description, parameters, partial(_call, name), parse, mistakes=mistakes))
    return routes, tuple(tools)


async def _call(name: str, world: McpWorld, /, **arguments: Any) -> str:
    return await world.run(name, arguments)
