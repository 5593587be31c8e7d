"""Episodes that find a server or a fleet full wait here for a place, in the order that they came."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator

from agentenv_trl.core import deadline
from agentenv_trl.core.errors import logger


class WaitingLine:
    """Its methods run on the background loop. Call `wake` whenever `free_places()` may have grown."""

    def __init__(self, free_places: Callable[[], int]) -> None:
        self._free_places = free_places
        self._tickets: dict[asyncio.Event, None] = {}  # This is an ordered set.
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._tickets)

    @contextlib.contextmanager
    def join(self) -> Iterator[asyncio.Event]:
        """Stand in line until the block ends. The ticket is set when it is worth trying for a place again."""
        ticket = asyncio.Event()
        self._tickets[ticket] = None
        try:
            yield ticket
        finally:
            del self._tickets[ticket]
            self.wake()

    def wake(self) -> None:
        for ticket in itertools.islice(self._tickets, self._free_places()):
            ticket.set()

    async def wait_for_turn(self, ticket: asyncio.Event, notice: Callable[[], str]) -> None:
        """Return once there is a free place for this ticket, and for all that stand before it."""
        while ticket not in itertools.islice(self._tickets, self._free_places()):
            self.warn_once(notice)
            ticket.clear()
            with deadline.paused():
                await ticket.wait()

    def warn_once(self, notice: Callable[[], str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(notice())
