"""Whatever is still open at exit, at SIGTERM or at SIGHUP, is closed first. A signal can also wait for a save."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Protocol, Self, TypeVar

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import logger
from agentenv_trl.core.output import expendable_output
from agentenv_trl.core.threads import pool_threads, retire_idle_threads


class Closeable(Protocol):
    async def close(self) -> None: ...


_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_BLOCKED_SECONDS = 10
_ECHO_SECONDS = 1  # A launcher or a shell passes on the terminal's signal within this time.

T = TypeVar("T")

_open: set[Closeable] = set()
_holding: list["HeldSignals"] = []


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


class HeldSignals:
    """While this is open, a signal's handler runs, but the exception by which it would end the program has to wait.

    That exception is raised on leaving, at the latest. A second Ctrl-C does not wait. Output that is lost along with
    the signal raises nothing.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.number = 0
        self._since, self._may_break_in = 0.0, False
        self._handlers: dict[int, Any] = {}
        self._output, self._output_failed_at = contextlib.ExitStack(), 0.0

    def __enter__(self) -> Self:
        _holding.append(self)
        self._output.enter_context(expendable_output(self._comes_with_a_signal))
        for number in (signal.SIGINT, *_SIGNALS) if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                self._handlers[number] = handler
                signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: Any) -> None:
        for stream in (sys.stdout, sys.stderr) if self.error else ():
            with contextlib.suppress(AttributeError, ValueError):  # Text that is still buffered would fail at exit.
                stream.flush()
        self.release()
        held, self.error = self.error, None  # Its traceback would keep the caller's frames, and a model in them.
        if held and not error:
            raise held

    def release(self) -> None:
        self._output.close()
        _holding.remove(self)
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)
        _swap_handlers(*((signal.SIG_DFL, _exit) if _open else (_exit, signal.SIG_DFL)))

    def hold(self, error: BaseException) -> None:
        """Take this as the signal's exception. It may be that of another rank, which the signal reached first."""
        if self.error is None:
            self._since = time.monotonic()
        self.error = error

    def unless_signalled(self, work: Callable[[], T]) -> T | None:
        """Do work that a signal may break into. The result is then `None`, and the signal's exception still waits."""
        before = self._may_break_in
        try:
            self._may_break_in = True
            result = None if self.error else work()
            self._may_break_in = False
        except BaseException as error:
            self._may_break_in = False
            # The signal may have ended a worker or a pipe too, so an error that follows it says nothing.
            if not (self.error and (error is self.error or isinstance(error, Exception))):
                raise
            result = None
        self._may_break_in = before and not self.error
        return result

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            handler = self._handlers[number]
            (handler if callable(handler) else _exit)(number, frame)
        except (KeyboardInterrupt, SystemExit) as error:
            if self not in _holding:  # A handler that was installed in the meantime may call this one for good.
                raise
            if self.error is None:
                self.number = number
                self.hold(error)
                if self._may_break_in:
                    raise
            elif number == signal.SIGINT and time.monotonic() - self._since >= _ECHO_SECONDS:
                raise

    def _comes_with_a_signal(self) -> bool:
        self._output_failed_at = self._output_failed_at or time.monotonic()
        while not self.error and time.monotonic() - self._output_failed_at < _ECHO_SECONDS:
            time.sleep(0.01)  # A signal's handler cannot safely set an event.
        return self.error is not None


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
    for held in _holding[::-1]:
        held.release()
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
