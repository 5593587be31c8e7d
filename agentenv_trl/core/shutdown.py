"""Whatever is still open at exit, at SIGTERM or at SIGHUP, is closed first."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, Protocol

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import logger
from agentenv_trl.core.threads import pool_threads, retire_idle_threads


class Closeable(Protocol):
    async def close(self) -> None: ...


_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_BLOCKED_SECONDS = 10

_open: set[Closeable] = set()


def register(resource: Closeable) -> None:
    _open.add(resource)
    # These signals would end the process without any clean-up. A handler of the program's own is left alone.
    _swap_handlers(signal.SIG_DFL, _exit)


def close(resources: Iterable[Closeable]) -> None:
    """Close all at once, and wait."""
    still_open = [resource for resource in resources if resource in _open]
    if not still_open:
        return
    closing = runtime.submit(_close_together(still_open))
    if _finishes(closing):
        runtime.wait(closing)
    else:
        logger.warning("Cannot close: an `async def` method of a world blocks the event loop. Make it a plain `def`.")
    _open.difference_update(still_open)
    retire_idle_threads()
    if not _open:
        _swap_handlers(_exit, signal.SIG_DFL)


def close_all() -> None:
    close(list(_open))


async def _close_together(resources: list[Closeable]) -> None:
    await asyncio.gather(*(resource.close() for resource in resources))


def _exit(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def _finishes(closing: "concurrent.futures.Future[None]") -> bool:
    """Wait for it, for as long as the loop still runs."""
    if runtime.is_on_loop():
        return True
    while not concurrent.futures.wait([closing], _BLOCKED_SECONDS).done:
        if not runtime.answers(runtime.loop(), _BLOCKED_SECONDS):
            return False
    return True


def _swap_handlers(old: Any, new: Any) -> None:
    for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if signal.getsignal(number) is old:
            signal.signal(number, new)


def _forget_after_fork() -> None:
    _open.clear()
    _swap_handlers(_exit, signal.SIG_DFL)


def _abandon_hung_calls() -> None:
    """At exit Python joins the threads of every `ThreadPoolExecutor`, and a hung tool may be in one.

    The threads that user code starts from ours are daemons, which are meant not to be waited for.
    """
    for thread in [thread for thread in pool_threads() if thread.daemon]:
        del pool_threads()[thread]


atexit.register(close_all)
with contextlib.suppress(AttributeError, RuntimeError):  # Only this hook runs before that of `concurrent.futures`.
    threading._register_atexit(_abandon_hung_calls)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
