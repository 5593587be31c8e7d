"""Connects to an A2E host, learns what it supports, and makes a world for each episode that is played on it."""

import contextlib
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv_trl.backends.a2e.data import DEFAULT_ROOT, DataPlane
from agentenv_trl.backends.a2e.messages import checked
from agentenv_trl.backends.a2e.options import LONGEST_WAIT, Options
from agentenv_trl.backends.a2e.pool import Pool
from agentenv_trl.backends.a2e.session import Session
from agentenv_trl.backends.a2e.stepping import Scope, find_scope
from agentenv_trl.backends.a2e.tools import Definition, Listing, build_tools, chosen
from agentenv_trl.backends.a2e.world import HostWorld, Link, reset_request
from agentenv_trl.backends.address import Address, ConnectionOptions
from agentenv_trl.backends.connections import Http
from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.tasks.workspace import check_collect, destination

_ADVICE = {
    "host_error": 'pass the error\'s code to AgentEnv.a2e, as in `mistakes=["runtime_error"]`',
    "tool_timeout": 'pass `mistakes=["timeout"]` to AgentEnv.a2e',
    "tool_error": "raise ToolError in the action's function",
    "batch_error": 'pass `batch_step="off"` to AgentEnv.a2e, and the error\'s code in `mistakes`',
}


@dataclass(frozen=True)
class HostFeatures:
    """The features of the host that we use."""

    address: Address
    tools: list[Definition]
    batch_scope: Scope
    data_root: str | None


class HostBackend(Backend):
    def __init__(self, options: Options, settings: Settings, features: HostFeatures, pool: Pool | None = None) -> None:
        self.name = "A2E" if options.env_name == "default" else options.env_name
        self.advice = _ADVICE
        self._options, self._settings, self._features = options, settings, features
        self._tools = build_tools(options, features.tools)
        self._links = {} if pool is None else {os.getpid(): self._new_link(pool)}

    def __reduce__(self) -> tuple[Any, ...]:
        return HostBackend, (self._options, self._settings, self._features)

    def definition(self) -> dict[str, Any]:
        return {"address": self._features.address, **self._options.model_dump(exclude_defaults=True)}

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._tools

    async def make(self) -> HostWorld:
        if (process := os.getpid()) not in self._links:  # a forked process must leave its parent's sessions alone
            self._links[process] = self._new_link(Pool(self._features.address, self._options))
        return HostWorld(self._links[process])

    def observes(self, task: Task) -> bool:
        return self._options.observe

    def needs_reply(self, task: Task) -> bool:
        return bool(task.turns) or self._options.needs_reply

    async def close(self) -> None:
        if (link := self._links.pop(os.getpid(), None)) is not None:
            await link.close()

    def _new_link(self, pool: Pool) -> Link:
        return Link(pool, self._options, self._settings, self._features.batch_scope, self._features.data_root)


def is_host(url: str, keywords: Mapping[str, Any]) -> bool:
    """Only an A2E host has the route `/stream`, where it refuses a request that names no session."""
    shared = {name: value for name, value in keywords.items() if name in ConnectionOptions.model_fields}
    with contextlib.closing(Http(Address(url, Options.of(shared)))) as http:
        http.wake()
        return re.search(r"(?i)x-session-id|session not found", http.refusal("/stream")) is not None


def connect(url: str, tasks: Sequence[Task], settings: Settings, **keywords: Any) -> tuple[Backend, list[Task]]:
    """Connect to the host, and check all that can be checked before a model loads."""
    options = Options.of(keywords)
    _check_plan(options, tasks)
    return runtime.run(_discover(Pool(options.reach(url), options), options, tasks, settings)), list(tasks)


def _check_plan(options: Options, tasks: Sequence[Task]) -> None:
    if not tasks:
        raise SetupError("An A2E host has no tasks of its own. Pass `tasks`, or --tasks FILE on the command line.")
    for task in tasks:
        reset_request(options, task)
        for file in task.files:
            destination(file)
    if options.collect is not None:
        check_collect(options.collect, options.collect_bytes)
        if options.score is None:
            raise SetupError("`collect` gathers files for a `score` callback. Pass one too.")
    if not options.actions and options.score is None:
        logger.warning("A2E: the host's tools earn no reward. Without `actions` or `score`, only pushes can.")


async def _discover(pool: Pool, options: Options, tasks: Sequence[Task], settings: Settings) -> HostBackend:
    try:
        session = await pool.acquire()
        tools = await _list_tools(session, options)
        data_root = await _find_data_root(session, options, tasks)
        await pool.release(session)
        scope = await _batch_scope(pool, options, tasks[0], settings, bool(tools))
        return HostBackend(options, settings, HostFeatures(pool.address, tools, scope, data_root), pool)
    except BaseException as error:
        await pool.close()
        if isinstance(error, WorldError | TimeoutError):
            raise SetupError(f"Cannot use the A2E host at {pool.address.url}: {error}. Is it running there?") from None
        raise


async def _list_tools(session: Session, options: Options) -> list[Definition]:
    wanted = options.host_tools
    if not wanted or (wanted is True and "tools" not in session.capabilities):
        return []
    if "tools" not in session.capabilities:
        raise SetupError("The A2E host lacks the capability `tools`. Give it a tool plugin, or drop `host_tools`.")
    listed = checked(Listing, await session.request("tool/list/req", include_deferred=wanted is not True)).tools
    return listed if wanted is True else chosen(listed, wanted)


async def _find_data_root(session: Session, options: Options, tasks: Sequence[Task]) -> str | None:
    if options.data_root is None and options.collect is None and not any(task.files for task in tasks):
        return None
    root, nothing = options.data_root or DEFAULT_ROOT, uuid.uuid4().hex
    data = DataPlane(session.request, f"{root.rstrip('/')}/{nothing}", options.request_timeout)
    # Without a data plane this raises a SetupError. A host that has one may report the missing folder.
    with contextlib.suppress(WorldError):
        await data.collect(nothing, False, 0)
    return root


async def _batch_scope(pool: Pool, options: Options, task: Task, settings: Settings, has_tools: bool) -> Scope:
    scope = options.batch_step
    if scope == "session" and has_tools:
        raise SetupError('A tool call names no episode, so batch_step="session" needs `host_tools=False`.')
    if scope != "auto":
        return scope
    # One error, or one slow step, would fail a whole batch, and nobody could tell whose mistake it was.
    if not options.actions or options.mistakes:
        return "off"
    found = await find_scope(pool, reset_request(options, task), settings.reset_timeout or LONGEST_WAIT)
    return "off" if found == "session" and has_tools else found
