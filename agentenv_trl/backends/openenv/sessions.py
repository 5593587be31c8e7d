"""Gets each game a session that was just reset, from a server that may be full, waking or restarting."""

import asyncio
import math
import os
import random
import socket
import time
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

from websockets.exceptions import InvalidHandshake, InvalidStatus

from agentenv_trl.backends.openenv.address import Address
from agentenv_trl.backends.openenv.connection import Connection, ServerError, Step
from agentenv_trl.backends.openenv.options import Options
from agentenv_trl.core.errors import SetupError, WorldError

HEADROOM = 1.5
"""Sessions to ask for, per game."""
_COUNTING_SECONDS = 0.5  # for the rest of a batch to start, so that the advice covers it all
_RANKS_SECONDS = 3.0  # other ranks' games are a guess, so a server that is only full by that guess gets longer
_LOOKUP_SECONDS = 10.0


def backoff(first: float = 0.05, longest: float = 2.0) -> Iterator[float]:
    """Growing pauses, uneven so that a batch does not come back all at once."""
    while True:
        yield first * _jitter.uniform(0.5, 1)
        first = min(2 * first, longest)


_jitter = random.SystemRandom()  # drawing from `random` would shift a seeded training run


@dataclass
class _Shortage:
    """One spell of a full server, shared by the games that wait it out."""

    since: float = field(default_factory=time.monotonic)
    most_games: int = 0
    waiting: int = 0


class Sessions:
    """Everything here runs on the loop."""

    def __init__(self, address: Address, options: Options) -> None:
        self.address, self.options = address, options
        self.games: set[object] = set()
        """This process's games that have a session or want one."""
        self.has_scored = False
        self._idle: dict[Connection, asyncio.TimerHandle] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._shortage: _Shortage | None = None
        self._down: tuple[float, float] | None = None  # the first and the last failure of an outage
        self._good_peer: tuple[str, int] | None = None
        self._lookup: tuple[float, asyncio.Task[list[tuple[str, int]]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Sessions, (self.address, self.options)

    async def start(self, arguments: dict[str, Any]) -> tuple[Connection, Step]:
        """A connection, and its answer to `reset(**arguments)`."""
        try:
            return await self._try_to_start(arguments)
        except ServerError as error:
            if error.code != "CAPACITY_REACHED":
                raise
            return await self._start_when_free(arguments, error)

    async def release(self, connection: Connection, reusable: bool) -> None:
        life_left = (self.options.max_connection_age or 0) - (time.monotonic() - connection.opened_at)
        if reusable and connection.healthy and life_left > 0:
            self._idle[connection] = asyncio.get_running_loop().call_later(life_left, self._expire, connection)
        else:
            await connection.close()

    async def close(self) -> None:
        for connection in list(self._idle):
            self._expire(connection)
        await asyncio.gather(*self._closing)

    def _expire(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        self._behind(connection.close())

    def _behind(self, closing: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(closing)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _try_to_start(self, arguments: dict[str, Any]) -> tuple[Connection, Step]:
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            try:
                return connection, await self._reset(connection, arguments)
            except WorldError as error:
                if error.cause != "connection_lost":  # else it died while it was idle, which is no game's loss
                    raise
        connection = await self._connect()
        return connection, await self._reset(connection, arguments)

    async def _reset(self, connection: Connection, arguments: dict[str, Any]) -> Step:
        try:
            return await connection.play("reset", arguments)
        except BaseException:
            self._behind(connection.close())
            raise

    async def _start_when_free(self, arguments: dict[str, Any], refusal: ServerError) -> tuple[Connection, Step]:
        shortage = self._shortage = self._shortage or _Shortage()
        shortage.waiting += 1
        pauses = backoff()
        try:
            while True:
                self._check_capacity(shortage, refusal.data.get("max_sessions"))
                await asyncio.sleep(next(pauses))
                try:
                    return await self._try_to_start(arguments)
                except ServerError as error:
                    if error.code != "CAPACITY_REACHED":
                        raise
                    refusal = error
        finally:
            shortage.waiting -= 1
            if not shortage.waiting:
                self._shortage = None

    def _check_capacity(self, shortage: _Shortage, capacity: Any) -> None:
        """A batch plays in lockstep: its games free no session until they all have one, so waiting cannot help."""
        games = shortage.most_games = max(shortage.most_games, len(self.games))
        ranks, waited = _ranks(), time.monotonic() - shortage.since
        known = isinstance(capacity, int)
        if known and games * ranks > capacity and waited >= (_COUNTING_SECONDS if games > capacity else _RANKS_SECONDS):
            raise SetupError(f"{self.address.url} has room for {capacity} at once, too few. {_advice(games, ranks)}")
        if waited >= self.options.full_timeout:
            message = (
                f"{self.address.url} has been full for {waited:.0f} s (`full_timeout`). Others may be using it. "
                + _advice(max(games, 1), ranks, beside=capacity if known else 0)
            )
            raise WorldError(message, "server_full") if self.has_scored else SetupError(message)

    async def _connect(self) -> Connection:
        pauses, patience = backoff(), self.address.patience(self.options)
        while True:
            try:
                connection = await self._dial()
            except (OSError, EOFError, InvalidHandshake) as error:
                status = error.response.status_code if isinstance(error, InvalidStatus) else 0
                if hopeless := self.address.refusal(status) or self.address.distrust(error):
                    raise hopeless from None
                if (down := self._outage()) >= patience:
                    message = f"{self.address.url} has not answered for {down:.0f} s (`wake_timeout`): {error}"
                    raise WorldError(message, "server_unreachable") from None
                await asyncio.sleep(next(pauses))
            else:
                self._down = None
                return connection

    def _outage(self) -> float:
        """How long the server has been away. Games share this, or each would wait out a dead server by itself."""
        now = time.monotonic()
        first, last = self._down or (now, now)
        self._down = (first if now - last < 60 else now, now)
        return now - self._down[0]

    async def _dial(self) -> Connection:
        if self.address.uses_proxy:
            return await Connection.open(self.address, None)
        peers = sorted(await self._peers(), key=lambda peer: peer != self._good_peer)
        while True:
            peer = peers.pop(0)
            try:
                connection = await Connection.open(self.address, peer)
            except OSError as error:
                if not peers or self.address.distrust(error):
                    raise
            else:
                self._good_peer = peer
                return connection

    async def _peers(self) -> list[tuple[str, int]]:
        """A batch shares one look-up of the host's name, since each takes a thread."""
        now = time.monotonic()
        if self._lookup is None or now - self._lookup[0] > _LOOKUP_SECONDS:
            self._lookup = now, asyncio.create_task(self._look_up())
        return await asyncio.shield(self._lookup[1])

    async def _look_up(self) -> list[tuple[str, int]]:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.address.host, self.address.port, type=socket.SOCK_STREAM)
        return [(str(peer[0]), int(peer[1])) for *_, peer in found]


def _ranks() -> int:
    given = os.environ.get("WORLD_SIZE", "")
    return max(1, int(given)) if given.isdecimal() else 1


def _advice(games: int, ranks: int, beside: int = 0) -> str:
    needed = math.ceil(games * ranks * HEADROOM) + beside
    return (
        f"Start the server with MAX_CONCURRENT_ENVS={needed} or more, or play fewer games at once. It must hold "
        f"all ranks' games together ({games} started so far on this rank, times {ranks}), plus half as many again "
        "for sessions that are still closing. A rank plays its whole share of a generation batch at once."
    )
