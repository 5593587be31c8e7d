"""Connects to an A2E host, learns what it supports, and makes a world for each episode that is played on it."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agentenv_trl.backends.a2e.data import DEFAULT_ROOT, DataPlane
from agentenv_trl.backends.a2e.sessions import HostSession, SessionPool
from agentenv_trl.backends.a2e.stepping import Scope, find_scope
from agentenv_trl.backends.a2e.tools import Definition, build_tools, list_tools
from agentenv_trl.backends.a2e.world import LONGEST_WAIT, A2EOptions, HostWorld, Link, reset_request
from agentenv_trl.backends.remote.address import Address
from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.kit.workspace import check_collect, destination


class HostBackend(Backend):
    def __init__(
        self,
        address: Address,
        options: A2EOptions,
        definitions: list[Definition],
        new_link: Callable[[SessionPool], Link],
    ) -> None:
        self.name = "A2E" if options.env_name == "default" else options.env_name
        self._address, self._options, self._definitions, self._new_link = address, options, definitions, new_link
        self._tools = build_tools(options, definitions)
        self._links: dict[int, Link] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HostBackend, (self._address, self._options, self._definitions, self._new_link)

    def definition(self) -> dict[str, Any]:
        return {"address": self._address, **self._options.model_dump(exclude_defaults=True)}

    def use_pool(self, pool: SessionPool) -> None:
        self._links[os.getpid()] = self._new_link(pool)

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._tools

    async def make(self) -> HostWorld:
        if os.getpid() not in self._links:  # A forked process must leave its parent's sessions alone.
            self.use_pool(SessionPool(self._address, self._options))
        return HostWorld(self._links[os.getpid()])

    def observes(self, task: Task) -> bool:
        return self._options.observe

    def needs_reply(self, task: Task) -> bool:
        return bool(task.turns) or self._options.needs_reply

    def has_own_end(self, task: Task) -> bool:
        return not self.needs_reply(task)

    async def close(self) -> None:
        if (link := self._links.pop(os.getpid(), None)) is not None:
            await link.close()


def connect(url: str, tasks: Sequence[Task], settings: Settings, **keywords: Any) -> tuple[Backend, list[Task]]:
    """Connect to the host, and check all that can be checked before a model loads."""
    options = A2EOptions.of(keywords)
    _check_tasks(options, tasks)
    return runtime.run(_discover(SessionPool(options.reach(url), options), options, tasks, settings)), list(tasks)


def _check_tasks(options: A2EOptions, tasks: Sequence[Task]) -> None:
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


async def _discover(pool: SessionPool, options: A2EOptions, tasks: Sequence[Task], settings: Settings) -> HostBackend:
    try:
        async with pool.borrow() as session:
            tools = await list_tools(session, options.host_tools)
            data_root = await _find_data_root(session, options, tasks)
        scope = await _batch_scope(pool, options, tasks[0], settings, bool(tools))
        new_link = partial(Link, options=options, settings=settings, scope=scope, data_root=data_root)
        backend = HostBackend(pool.address, options, tools, new_link)
        backend.use_pool(pool)
        return backend
    except BaseException as error:
        await pool.close()
        if isinstance(error, WorldError | TimeoutError):
            raise SetupError(f"Cannot use the A2E host at {pool.address.url}: {error}. Is it running there?") from None
        raise


async def _find_data_root(session: HostSession, options: A2EOptions, tasks: Sequence[Task]) -> str | None:
    if options.data_root is None and options.collect is None and not any(task.files for task in tasks):
        return None
    root, nothing = options.data_root or DEFAULT_ROOT, uuid.uuid4().hex
    data = DataPlane(session.request, f"{root.rstrip('/')}/{nothing}", options.request_timeout)
    # Without a data plane this raises a SetupError. A host that has one may report the missing folder.
    with contextlib.suppress(WorldError):
        await data.collect(nothing, False, 0)
    return root


async def _batch_scope(
    pool: SessionPool, options: A2EOptions, task: Task, settings: Settings, has_tools: bool
) -> Scope:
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
