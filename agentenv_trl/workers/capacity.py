"""Limits how many episodes run at once, so that the process does not run out of files."""

import asyncio
import sys

import psutil

from agentenv_trl.core import deadline
from agentenv_trl.core.errors import WorldError, logger

_FILES_OF_AN_EPISODE = 4
_FILES_FOR_THE_TRAINER = 128


class Places:
    """It is used on one event loop. Episodes get their places in the order that they came."""

    def __init__(self, limit: int | None, files_of_each: int | None = None) -> None:
        self._size = min(limit or sys.maxsize, _room_for_episodes(files_of_each or _FILES_OF_AN_EPISODE))
        self._fix = "Raise `workers` in `runner_kwargs`." if self._size == limit else "Raise `ulimit -n`."
        self._has_warned = self._size == limit
        self._free = asyncio.Semaphore(self._size)

    async def take(self, can_wait: bool) -> None:
        if self._free.locked() and not can_wait:
            raise WorldError(
                f"only {self._size} episodes can run at once, and this one cannot wait. {self._fix}", "full"
            )
        if self._free.locked() and not self._has_warned:
            self._has_warned = True
            logger.warning("Only %d episodes can run at once, so the others wait. %s", self._size, self._fix)
        with deadline.paused():
            await self._free.acquire()

    def give_back(self) -> None:
        self._free.release()


def _room_for_episodes(files_of_each: int) -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) == resource.RLIM_INFINITY:
        return sys.maxsize
    return max(1, (limit - int(psutil.Process().num_fds()) - _FILES_FOR_THE_TRAINER) // files_of_each)
