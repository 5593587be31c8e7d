"""Gets each game a session that was just reset, from a server that may be full, waking or restarting."""

import asyncio
import contextlib
import json
import math
import os
import re
import sys
import time
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from tenacity import AsyncRetrying, retry_if_exception_type
from websockets.exceptions import InvalidHandshake, InvalidStatus

from agentenv_trl.backends.openenv.connection import OpenEnvConnection, ServerError, StepResult, encode
from agentenv_trl.backends.remote.address import Address, ConnectionOptions
from agentenv_trl.backends.remote.http import BRIEF_SECONDS
from agentenv_trl.core import deadline
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.waiting import WaitingLine
from agentenv_trl.core.world import Context
from agentenv_trl.utils.retries import backoff

HEADROOM = 1.5
"""How many sessions we advise for each game, since some are still closing when the next batch starts."""
_COUNTING_SECONDS = 0.5  # We let the rest of a batch start, so that the advice counts all its games.
_RANKS_SECONDS = 3.0  # We only guess at other ranks' games, so we wait longer before we blame them.
_REFUSAL_SECONDS = 5.0
_CONNECTION_ERRORS = (OSError, EOFError, InvalidHandshake)
_REMEMBERED_PLAYS = 4096


class OpenEnvOptions(ConnectionOptions):
    """The keywords of `AgentEnv(url)`, beside the shared settings."""

    server_kind = "an OpenEnv server"

    reward: Literal["last", "sum"] | None = None
    """It must be given for a server that pays before its last step."""
    observe: bool | None = None
    """Whether the reset's observation joins the prompt. By default, where a task has no prompt of its own."""
    full_timeout: Annotated[float, Field(ge=0)] = 120
    max_connection_age: Annotated[float, Field(gt=0)] | None = None
    """Keep a connection for later games until it is this old. By default, every game has a new one."""
    probe_each_task: bool = False
    mistakes: re.Pattern[str] | None = None
    """Exceptions on the server whose message matches are the model's doing."""


class SeedWatch:
    """Warns that a server ignores seeds, if two plays of one task get different answers."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._seen: dict[int, int] = {}
        self._warned = False

    def see(self, task_id: str, asked: Any, answer: Any) -> None:
        """`asked` is all that a game has sent so far. A server that uses seeds always answers it alike."""
        if self._warned:
            return
        key, digest = hash(encode(asked)), hash(json.dumps(answer, sort_keys=True))
        if self._seen.setdefault(key, digest) != digest:
            self.warn(f"gave different answers to the same play of task {task_id!r}, so it seems to ignore seeds")
        if len(self._seen) > _REMEMBERED_PLAYS:
            del self._seen[next(iter(self._seen))]

    def warn(self, evidence: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s %s. The rollouts of a GRPO group then play different puzzles, and their advantages hold luck as "
                "well as skill. Make the server's `reset` use its `seed`, if you can.",
                *(self._url, evidence),
            )


class _FullError(Exception):
    """The server had no session for this try, and a later one may get it."""


class Sessions:
    """All games on one server share this. Everything here runs on the background loop."""

    def __init__(self, address: Address, options: OpenEnvOptions, settings: Settings) -> None:
        self.address, self.options, self.settings = address, options, settings
        self.seeds = SeedWatch(address.url)
        self.has_scored = False
        self._games: set[object] = set()  # These games of this process have a session, or want one.
        self._playing: set[object] = set()  # These have one.
        self._trying: dict[asyncio.Event, float] = {}  # This holds when each reset in flight began.
        self._line = WaitingLine(self._free_places)
        self._capacity: int | None = None  # A server tells its capacity only when it is full.
        self._full_since: float | None = None
        self._most_games = 0  # This counts from when the server became full.
        self._idle: dict[OpenEnvConnection, asyncio.TimerHandle] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._down: tuple[float, float] | None = None  # These are an outage's first and last failure.

    def __reduce__(self) -> tuple[Any, ...]:
        return Sessions, (self.address, self.options, self.settings)

    async def start(
        self, game: object, arguments: dict[str, Any], context: Context | None
    ) -> tuple[OpenEnvConnection, StepResult]:
        """A connection, and its answer to `reset(**arguments)`. Without a `context`, this is a brief probe."""
        if not self._line:
            self._full_since, self._most_games = None, 0
        with self._line.join() as ticket:
            if context is None:
                return await self._start_when_free(arguments, ticket, can_wait=False)
            self._games.add(game)
            started = await self._start_when_free(arguments, ticket, context.can_wait)
            self._playing.add(game)
            self._capacity = self._capacity and max(self._capacity, len(self._playing))  # A server may have replicas.
        if context.can_wait:  # The line must move on even if a subclass's `close` never releases the session.
            context.on_end.append(partial(asyncio.get_running_loop().call_later, 2 * BRIEF_SECONDS, self._leave, game))
        return started

    async def release(self, game: object, connection: OpenEnvConnection | None, reusable: bool) -> None:
        self._games.discard(game)
        try:
            if connection is not None and not (reusable and self._keep(connection)):
                await connection.close()
        finally:
            self._leave(game)

    def _leave(self, game: object) -> None:
        if game in self._playing:
            self._playing.remove(game)
            self._full_since = None
            if not (self._playing or self._line):
                self._capacity = None  # The server may be restarted with more room before the next batch.
            self._line.wake()

    def _keep(self, connection: OpenEnvConnection) -> bool:
        life_left = (self.options.max_connection_age or 0) - (time.monotonic() - connection.opened_at)
        other_ranks_wait = self._capacity is not None and _ranks() > 1
        if connection.healthy and life_left > 0 and not other_ranks_wait:
            self._idle[connection] = asyncio.get_running_loop().call_later(life_left, self._expire, connection)
        return connection in self._idle

    async def close(self) -> None:
        for connection in list(self._idle):
            self._expire(connection)
        await asyncio.gather(*self._closing)

    def _expire(self, connection: OpenEnvConnection) -> None:
        self._idle.pop(connection).cancel()
        self._close_later(connection)

    def _close_later(self, connection: OpenEnvConnection) -> None:
        task = asyncio.create_task(connection.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _try_to_start(self, arguments: dict[str, Any]) -> tuple[OpenEnvConnection, StepResult]:
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            try:
                return connection, await self._reset(connection, arguments)
            except WorldError as error:
                if error.cause != "connection_lost":  # If it died while it was idle, we just try the next one.
                    raise
        connection = await self._connect()
        return connection, await self._reset(connection, arguments)

    async def _reset(self, connection: OpenEnvConnection, arguments: dict[str, Any]) -> StepResult:
        try:
            return await connection.play("reset", arguments)
        except BaseException:
            self._close_later(connection)
            raise

    def _free_places(self) -> int:
        return sys.maxsize if self._capacity is None else max(0, self._capacity - len(self._playing))

    async def _start_when_free(
        self, arguments: dict[str, Any], ticket: asyncio.Event, can_wait: bool
    ) -> tuple[OpenEnvConnection, StepResult]:
        """A game that can wait sleeps while our own fill the server. It polls if others do, as they leave unseen."""

        async def pause(seconds: float) -> None:
            with deadline.paused() if can_wait else contextlib.nullcontext(), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await ticket.wait()

        retrying = AsyncRetrying(retry=retry_if_exception_type(_FullError), wait=backoff(), sleep=pause)
        return await retrying(self._start_in_turn, arguments, ticket, can_wait)

    async def _start_in_turn(
        self, arguments: dict[str, Any], ticket: asyncio.Event, can_wait: bool
    ) -> tuple[OpenEnvConnection, StepResult]:
        if can_wait:
            await self._line.wait_for_turn(ticket, self._notice)
        ticket.clear()
        tried_at = self._trying[ticket] = asyncio.get_running_loop().time()
        try:
            return await self._try_to_start(arguments)
        except ServerError as error:
            if error.code != "CAPACITY_REACHED":
                raise
            capacity = error.data.get("max_sessions")
        finally:
            del self._trying[ticket]
        self._handle_full(capacity, can_wait)
        if can_wait and (limit := deadline.current.get()) is not None:  # The refused try was part of the wait.
            limit.add(asyncio.get_running_loop().time() - tried_at)
        raise _FullError

    def _handle_full(self, capacity: Any, can_wait: bool) -> None:
        """Note that the server is full, and raise if waiting for it is pointless or has taken too long."""
        capacity = capacity if isinstance(capacity, int) and capacity > 0 else 0
        self._capacity = max(capacity, len(self._playing)) if capacity else None
        self._full_since = self._full_since or time.monotonic()
        games = self._most_games = max(self._most_games, len(self._games))
        ranks, waited, limit = _ranks(), time.monotonic() - self._full_since, self.options.full_timeout
        if can_wait:
            self._line.warn_once(self._notice)
            if self._has_a_session():
                return
            # We cannot see other ranks' games end, so we allow the limit for each round of them.
            limit *= 1 + math.ceil(games * (ranks - 1) / (capacity or 1))
        elif 0 < capacity < games * ranks and waited >= (_COUNTING_SECONDS if games > capacity else _RANKS_SECONDS):
            # In lockstep, no game frees its session until all games have one.
            raise SetupError(f"{self.address.url} has room for {capacity} at once, too few. {_advice(games, ranks)}")
        if waited >= limit:
            message = (
                f"{self.address.url} has been full for {waited:.0f} s (`full_timeout`). Others may be using it. "
                + _advice(max(games, 1), ranks, beside=capacity)
            )
            raise WorldError(message, "server_full") if self.has_scored else SetupError(message)

    def _has_a_session(self) -> bool:
        """A full server refuses at once, so a reset that takes a while has a session too."""
        long_ago = asyncio.get_running_loop().time() - min(self.options.full_timeout, _REFUSAL_SECONDS)
        return bool(self._playing) or any(began <= long_ago for began in self._trying.values())

    def _notice(self) -> str:
        room = "is full" if self._capacity is None else f"has room for {self._capacity} at once"
        return f"{self.address.url} {room}, so games wait for a session. {_advice(len(self._games), _ranks())}"

    async def _connect(self) -> OpenEnvConnection:
        retrying = AsyncRetrying(retry=retry_if_exception_type(_CONNECTION_ERRORS), wait=backoff())
        return await retrying(self._connect_once, time.monotonic())

    async def _connect_once(self, started: float) -> OpenEnvConnection:
        """Make one try. Its failure becomes our own error if waiting cannot help, or has gone on for too long."""
        tried_at = time.monotonic()
        try:
            connection = await OpenEnvConnection.open(self.address, self.address.patience(tried_at - started))
        except _CONNECTION_ERRORS as error:
            status = error.response.status_code if isinstance(error, InvalidStatus) else 0
            if fatal := self.address.status_error(status) or self.address.certificate_error(error):
                raise fatal from None
            if (down := self._outage(tried_at)) >= self.address.wake_timeout:
                message = f"{self.address.url} has not answered for {down:.0f} s (`wake_timeout`): {error}"
                raise WorldError(message, "server_unreachable") from None
            raise
        self._down = None
        return connection

    def _outage(self, tried_at: float) -> float:
        """How long the server has been away. Games share this clock, so they do not each wait it out."""
        now = time.monotonic()
        first, last = self._down or (tried_at, now)
        self._down = (first if now - last < 60 else tried_at, now)
        return now - self._down[0]


def _ranks() -> int:
    given = os.environ.get("WORLD_SIZE", "")
    return max(1, int(given)) if given.isdecimal() else 1


def _advice(games: int, ranks: int, beside: int = 0) -> str:
    needed = math.ceil(games * ranks * HEADROOM) + beside
    return (
        f"Give the server {needed} sessions or more, or play fewer games at once. In an OpenEnv server, pass "
        f"`max_concurrent_envs={needed}` to `create_app`, and set `SUPPORTS_CONCURRENT_SESSIONS = True` on the "
        f"environment's class. `agentenv-trl serve` and a few others read MAX_CONCURRENT_ENVS={needed} instead. That "
        f"is all ranks' games ({games} started so far on this rank, times {ranks}), plus half as many again for "
        "sessions that are still closing."
    )
