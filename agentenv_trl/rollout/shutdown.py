"""Whatever is still open at exit, or at SIGTERM, is closed first."""

import asyncio
import atexit
import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Protocol

from agentenv_trl.core import runtime
from agentenv_trl.core.threads import retire_idle_workers


class Closeable(Protocol):
    async def close(self) -> None: ...


_open: set[Closeable] = set()


def register(resource: Closeable) -> None:
    _open.add(resource)
    # SIGTERM would end the process without any clean-up. A handler of the program's own is left alone.
    if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _exit)


def close(resources: Iterable[Closeable]) -> None:
    """Close all at once, and wait."""
    still_open = [resource for resource in resources if resource in _open]
    if not still_open:
        return
    runtime.run(_close_together(still_open))
    _open.difference_update(still_open)
    retire_idle_workers()
    _restore_sigterm()


def close_all() -> None:
    close(list(_open))


async def _close_together(resources: list[Closeable]) -> None:
    await asyncio.gather(*(resource.close() for resource in resources))


def _exit(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def _restore_sigterm() -> None:
    if not _open and _on_main_thread() and signal.getsignal(signal.SIGTERM) is _exit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_after_fork() -> None:
    _open.clear()
    _restore_sigterm()


atexit.register(close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
