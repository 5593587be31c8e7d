"""A pool of sessions. We reuse them, since the reference host never frees one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from agentenv_trl.backends.a2e.messages import Message
from agentenv_trl.backends.a2e.options import SessionOptions
from agentenv_trl.backends.a2e.session import HostSession
from agentenv_trl.backends.address import Address
from agentenv_trl.core.errors import WorldError

_MAX_WAITING = 64
"""How many sessions are kept open in the hope of a late reply."""


class SessionPool:
    """Gives each episode its own session. If `shared` is set, all episodes get the same session."""

    def __init__(self, address: Address, options: SessionOptions) -> None:
        self.shared = False
        self.address, self._options = address, options
        self._open: set[HostSession] = set()
        self._idle: list[HostSession] = []
        self._common: HostSession | None = None
        self._opening_common = asyncio.Lock()

    async def acquire(self) -> HostSession:
        if not self.shared:
            return await self._take()
        async with self._opening_common:
            if (common := self._common) is None or common.failure is not None:
                self._common = None
                if common is not None:
                    await self._drop(common)
                common = self._common = await self._take()
            return common

    async def release(self, session: HostSession) -> None:
        if session is self._common or session not in self._open:
            return
        self._idle.append(session)
        # A busy session is not reused. A host ignores episode ids, so its late step could land in the next episode.
        waiting = [idle for idle in self._idle if idle.busy]
        unusable = [idle for index, idle in enumerate(reversed(waiting)) if idle.failure or index >= _MAX_WAITING]
        await asyncio.gather(*map(self._drop, unusable))

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[HostSession]:
        session = await self.acquire()
        try:
            yield session
        finally:
            await self.release(session)

    async def request(self, kind: str, timeout: float, /, **fields: Any) -> Message:
        """Send a request that belongs to no episode, on any session."""
        async with self.borrow() as session:
            return await session.request(kind, timeout, **fields)

    async def close(self) -> None:
        await asyncio.gather(*map(self._drop, list(self._open)))

    async def _take(self) -> HostSession:
        while session := next((idle for idle in reversed(self._idle) if not idle.busy), None):
            self._idle.remove(session)
            if session.failure is None or await self.revive(session):
                return session
        session = HostSession(self.address, self._options)
        self._open.add(session)
        try:
            await session.open()
        except BaseException:
            await self._drop(session)
            raise
        return session

    async def revive(self, session: HostSession) -> bool:
        """Open a failed session's stream again. If that fails, the session is dropped."""
        try:
            await session.revive()
        except BaseException as error:
            await self._drop(session)
            if not isinstance(error, WorldError):
                raise
            return False
        return True

    async def _drop(self, session: HostSession) -> None:
        if session in self._idle:
            self._idle.remove(session)
        await session.close()
        self._open.discard(session)
