"""Calls a function on a worker's main thread, for graders that may hang or that set signal handlers."""

import asyncio
import functools
import inspect
import io
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import cloudpickle

from agentenv_trl.core import deadline
from agentenv_trl.core.errors import CrashError, SetupError, WorldError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.failures import as_crash
from agentenv_trl.core.runtime import LoopThread
from agentenv_trl.core.threads import capture
from agentenv_trl.core.world_runner import GRACE_SECONDS
from agentenv_trl.workers.processes import ProcessPool

P = ParamSpec("P")
T = TypeVar("T")

# The episodes' own loop will not do, since an `async def score` calls a grader from it.
_loop = LoopThread("agentenv-graders")


class FunctionWorkers:
    """A function and its arguments are pickled for each call. The workers end with the program."""

    def __init__(self) -> None:
        self._pool = ProcessPool(_FunctionService, os.cpu_count()) if hasattr(os, "fork") else None

    def prepare(self) -> None:
        """Call this once the functions' libraries are imported, and before a model loads."""
        if self._pool is not None:
            self._pool.prepare()

    def call(self, function: Callable[[], T], seconds: float | None) -> T:
        """Return or raise what the function does. If it takes longer than `seconds`, its worker is killed."""
        if self._pool is None:
            return function()
        try:
            pickled = cloudpickle.dumps(function)
        except Exception as error:
            raise SetupError(
                f"A function cannot be sent to a worker: {error}. Its arguments and the globals that it reads must "
                "pickle, so pass it plain values."
            ) from error
        answer = asyncio.run_coroutine_threadsafe(_call(self._pool, pickled, seconds), _loop.get()).result()
        try:
            value, raised = pickle.loads(answer)
        except Exception as error:  # This must not pass for the function's own exception, which may be a mistake.
            raise as_crash(error) from error
        if raised is not None:
            raise raised
        return cast(T, value)


async def _call(pool: ProcessPool, pickled: bytes, seconds: float | None) -> bytes:
    try:
        worker = await pool.take(can_wait=True)
    except CrashError as error:
        raise WorldError(f"a grader has no worker: {error}", "no_worker") from None
    try:
        async with deadline.within(seconds):
            return cast(bytes, await worker.call("run", pickled))
    except BaseException:
        worker.retired = True
        raise
    finally:
        await pool.give_back(worker)


class _FunctionService:
    async def run(self, pickled: bytes) -> Any:
        return await SerialExecutor().run(functools.partial(self._run, pickled), None)

    def _run(self, pickled: bytes) -> Any:
        value, error = capture(pickle.loads(pickled))
        if error is not None:  # Pickle drops a traceback, but keeps a note.
            error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        _AnswerPickler(answer := io.BytesIO()).dump((value, error))
        return answer.getvalue()


class _AnswerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`faults` goes by an exception's type and its cause. Pickle drops the cause, and fails on many an `__init__`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return _rebuilt_exception, (type(value), value.args, vars(value), value.__cause__)
        return super().reducer_override(value)


def _rebuilt_exception(kind: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], cause: Any) -> Any:
    error = kind.__new__(kind, *arguments) if inspect.isfunction(kind.__init__) else kind(*arguments)
    error.args, error.__cause__ = arguments, cause
    vars(error).update(attributes)
    return error


_main_threads = FunctionWorkers()


def on_main_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function set signal handlers. Called from another thread, it runs on the main thread of a worker.

    There it works on copies of its arguments, and only what it returns or raises comes back.
    """
    if inspect.iscoroutinefunction(function):
        raise SetupError(f"on_main_thread takes a plain `def`, and {function.__name__} is an `async def`.")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call_on_a_main_thread(functools.partial(function, *args, **kwargs))

    return call


def _call_on_a_main_thread(call: "functools.partial[T]") -> T:
    if threading.current_thread() is threading.main_thread():
        return call()
    function = inspect.unwrap(call.func)
    if inspect.ismethod(function) or (inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",)):
        raise SetupError(
            f"@on_main_thread would run the method {function.__qualname__} on a copy of its object, and lose its "
            'changes. Pass `runner="processes"`, or move the signal handler into a plain function and decorate that.'
        )
    # The worker is killed only after the caller's own deadline, so that the caller is the one to report it.
    seconds = deadline.seconds_allowed()
    return _main_threads.call(call, None if seconds is None else seconds + GRACE_SECONDS)
