"""Code that sets a signal handler, as `math-verify` does for its time limits.

Python allows that on the main thread alone, and a world has a thread of its own.
We never repeat a failed call on the main thread, since it may already have changed its world.
"""

import functools
import inspect
import itertools
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from agentenv_trl.core.errors import CrashError, SetupError, logger
from agentenv_trl.core.executor import SerialExecutor

P = ParamSpec("P")
T = TypeVar("T")

_REFUSAL = "only works in main thread"
_FIX = (
    "Python allows that only on the main thread, and a world has a thread of its own. Pass "
    '`runner="processes"`, put `@agentenv_trl.on_main_thread` on the function that does it, or turn its limit off: '
    "math-verify takes `parse(..., parsing_timeout=None)` and `verify(..., timeout_seconds=None)`."
)
_RESEND_SECONDS = 0.1
# Watching slows a method down, so we watch only the start of its first few calls.
_WATCHED_CALLS = 32
_WATCHED_EVENTS = 50_000
_calls_seen: weakref.WeakKeyDictionary[Callable[..., Any], int] = weakref.WeakKeyDictionary()
_warned: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_one_at_a_time = threading.Lock()
_waiting: list[tuple[Callable[[], Any], Future[Any]]] = []


def on_main_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function or a method on the main thread, one call at a time, so that it can set signal handlers.

    The main thread may be waiting inside TRL or a server, where only a signal reaches it. We use `SIGURG`.
    """
    if inspect.iscoroutinefunction(function):
        raise SetupError(f"on_main_thread takes a plain `def`, and {function.__name__} is an `async def`.")
    if not hasattr(signal, "SIGURG"):  # Windows has no alarm signal either.
        return function
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGURG, _run_waiting_call)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call_on_main_thread(functools.partial(function, *args, **kwargs))

    return call


def _call_on_main_thread(function: Callable[[], T]) -> T:
    main = threading.main_thread()
    if threading.current_thread() is main:
        return function()
    if signal.getsignal(signal.SIGURG) is not _run_waiting_call:
        raise SetupError(
            "on_main_thread must be applied on this process's main thread, and needs the signal SIGURG for itself. "
            "Use it at the top level of a module that the main thread imports."
        )
    result: Future[T] = Future()
    with _one_at_a_time:
        _waiting.append((function, result))
        while not result.done():
            # Python overlooks a signal that comes just as the main thread begins to wait, so it may take a second one.
            if _waiting:
                signal.pthread_kill(main.ident or 0, signal.SIGURG)
            wait([result], _RESEND_SECONDS if _waiting else None)
    return result.result()


def _run_waiting_call(number: int, frame: FrameType | None) -> None:
    try:
        function, result = _waiting.pop()
    except IndexError:
        return
    try:
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)
        if isinstance(error, KeyboardInterrupt | SystemExit):  # Ctrl-C and SIGTERM are meant for the program.
            raise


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
            if (refusal := _refusal_behind(error)) is None:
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


def _refusal_behind(error: BaseException) -> BaseException | None:
    """This goes by where the error was raised. A model could get any words into an error's message."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        if frames and frames[-1].f_code is signal.signal.__code__ and _REFUSAL in str(cause):
            return cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None
