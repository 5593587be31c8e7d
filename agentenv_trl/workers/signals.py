"""Notices a world that tries to set a signal handler on its own thread, as `math-verify` does for its time limits.

Python allows that on the main thread alone, and its refusal must never turn into a wrong reward in silence.
"""

import functools
import inspect
import itertools
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from agentenv_trl.core.errors import CrashError, logger
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.failures import exceptions_behind

T = TypeVar("T")

_FIX = (
    "Python allows that only on the main thread, and a world has a thread of its own. Pass "
    '`runner="processes"`, put `@agentenv_trl.on_main_thread` on a plain function that does it, or turn its limit '
    "off: math-verify takes `parse(..., parsing_timeout=None)` and `verify(..., timeout_seconds=None)`."
)
# Watching slows a method down, so we watch only the start of its first few calls.
_WATCHED_CALLS = 32
_WATCHED_EVENTS = 50_000
_calls_seen: weakref.WeakKeyDictionary[Callable[..., Any], int] = weakref.WeakKeyDictionary()
_warned: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class SignalAwareExecutor(SerialExecutor):
    """Python refuses a handler with a `ValueError`, which could pass for the model's mistake. This makes it a crash."""

    __slots__ = ()

    async def run(self, function: Callable[..., Any], timeout: float | None) -> Any:
        method = function.func if isinstance(function, functools.partial) else function
        method = getattr(method, "__func__", method)
        if inspect.isfunction(method) and (seen := _calls_seen.get(method, 0)) < _WATCHED_CALLS:
            _calls_seen[method] = seen + 1
            function = function if inspect.iscoroutinefunction(method) else functools.partial(_watch, function, method)
        try:
            return await super().run(function, timeout)
        except Exception as error:
            if (refusal := next(filter(_is_refusal, exceptions_behind(error)), None)) is None:
                raise
            raise CrashError(f"It sets a signal handler. {_FIX}", "signal_handler") from refusal


def _watch(function: Callable[[], T], method: Callable[..., Any]) -> T:
    """Many graders catch every exception and give 0, so a refusal may leave no trace but a wrong reward."""
    if sys.getprofile() is not None:
        return function()
    events, was_refused = itertools.count(), False

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal was_refused
        was_refused = event == "c_exception" and frame.f_code is signal.signal.__code__
        if was_refused or next(events) > _WATCHED_EVENTS:
            sys.setprofile(None)

    sys.setprofile(on_event)
    try:
        value = function()
    finally:
        sys.setprofile(None)
    if was_refused and method not in _warned:
        _warned.add(method)
        problem = "failed to set a signal handler and went on, so it may be giving wrong results"
        logger.warning("%s %s. %s", method.__qualname__, problem, _FIX)
    return value


def _is_refusal(error: BaseException) -> bool:
    """This goes by where the error was raised. A model could get any words into an error's message."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return codes[-1:] == [signal.signal.__code__] and "only works in main thread" in str(error)
