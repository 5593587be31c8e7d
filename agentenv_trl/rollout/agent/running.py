"""Calls the user's function: a `def` on a thread, and an `async def` on the agents' loop."""

import asyncio
import contextlib
import inspect
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

from agentenv_trl.core.runner import GRACE_SECONDS
from agentenv_trl.core.runtime import LoopThread
from agentenv_trl.core.threads import Returned, capture, capture_async

if sys.platform == "win32":
    from asyncio import ProactorEventLoop as EventLoop
else:
    from asyncio import SelectorEventLoop as EventLoop

_current_run: ContextVar["AgentRun | None"] = ContextVar("agent_run", default=None)
_FAIR_USE_SECONDS = 5.0


class _Period:
    """How long each run had the loop during one period. A new period begins whenever a run starts.

    A period links only to the next, so it is freed once every run that saw it has ended.
    """

    def __init__(self) -> None:
        self.held: dict[object, float] = defaultdict(float)
        self.next: _Period | None = None

    def most_held_since(self) -> float:
        """The longest that one run has had the loop, in this period and all later ones."""
        totals: dict[object, float] = defaultdict(float)
        period: _Period | None = self
        while period is not None:
            for key, seconds in period.held.copy().items():  # The agents' thread may add to it meanwhile.
                totals[key] += seconds
            period = period.next
        return max(totals.values(), default=0.0)


class _AgentsLoop(EventLoop):
    """All async agents share it, since frameworks keep clients that are tied to one loop.

    It is not the episodes' loop, where an agent that blocks would stop the endpoint and every deadline.
    """

    hold: "tuple[AgentRun | None, float] | None" = None
    """The run whose code is running now, and since when."""
    held_seconds = 0.0

    def __init__(self) -> None:
        self._period = _Period()
        super().__init__()

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        """Every step of every task comes through here, in the context of the run that started the task."""
        return super().call_soon(self._timed, callback, args, context=context)

    def _timed(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        if (run := _current_run.get()) is not None:
            run.note_delay()
        self.hold = run, (started := time.perf_counter())
        try:
            callback(*args)
        finally:
            seconds, self.hold = time.perf_counter() - started, None
            if run is not None and run.returned.done() and seconds < self.slow_callback_duration:
                seconds = 0.0  # A finished run's task may be a worker that serves a runaway, so only its blocks count.
            self.held_seconds += seconds
            if run is not None:
                run.held_seconds += seconds
                self._period.held[run.key] += seconds

    def start_period(self) -> _Period:
        period = self._period.next = _Period()
        self._period = period
        return period

    def ongoing(self) -> "tuple[AgentRun | None, float]":
        """The run whose code is running now, and for how many seconds so far."""
        run, since = self.hold or (None, math.inf)
        return run, max(0.0, time.perf_counter() - since)


@cache
def _agents_loop(process: int) -> _AgentsLoop:
    LoopThread("agentenv-agents", loop := _AgentsLoop())
    return loop


class AgentRun:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._home: _AgentsLoop | None = None
        self.key = object()
        """Stands for this run in a period, which must not keep the run's exception and the agent's objects alive."""
        self._first_period = _Period()
        self.held_seconds = 0.0
        self._not_counted = 0.0
        """The loop's busy time that was no delay to this run."""
        self._held_up = 0.0
        self.returned = asyncio.create_task(self._run(function))

    async def _run(self, function: Callable[[], Any]) -> Returned:
        _current_run.set(self)
        is_async = inspect.iscoroutinefunction(function)
        value, error = capture(function) if is_async else await asyncio.to_thread(capture, function)
        if not inspect.isawaitable(value):  # A lambda or a decorator may also hide an `async def`.
            return value, error
        self._home = _agents_loop(os.getpid())
        self._first_period, self._not_counted = self._home.start_period(), self._others_seconds()
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(capture_async(value), self._home))
        finally:
            self._first_period = _Period()  # A task that outlives this run would otherwise keep every later period.

    def _others_seconds(self) -> float:
        """How long other runs have had the loop since this one began, apart from its waits for the policy."""
        if self._home is None:
            return 0.0
        holder, ongoing = self._home.ongoing()
        return self._home.held_seconds + (0.0 if holder is self else ongoing) - self.held_seconds - self._not_counted

    def note_delay(self) -> None:
        self._held_up = self._others_seconds()

    @property
    def seconds_held_up(self) -> float:
        """The others' time up to this run's last step. A run that hangs takes no step, so it earns no more time."""
        return min(self._held_up, self._others_seconds())

    @contextlib.contextmanager
    def waiting_for_policy(self) -> Iterator[None]:
        before = self._others_seconds()
        yield
        self._not_counted += self._others_seconds() - before

    async def is_excused(self, limit: float) -> bool:
        """Whether other runs made this one miss its deadline. Runaway runs must not excuse one another."""
        home, first_period = self._home, self._first_period
        if home is None or not (await _is_blocked(home) or self.seconds_held_up >= limit):
            return False
        holder, ongoing = home.ongoing()
        is_blocking = holder is self and ongoing >= GRACE_SECONDS
        worst = max(ongoing, first_period.most_held_since())
        return not is_blocking and self.held_seconds <= min(_FAIR_USE_SECONDS, worst / 2)


async def _is_blocked(loop: _AgentsLoop) -> bool:
    """Later runs get a new loop in place of a blocked one."""
    ping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))
    await asyncio.wait([ping], timeout=GRACE_SECONDS)
    if not ping.done() and loop is _agents_loop(os.getpid()):
        _agents_loop.cache_clear()
    return not ping.done()
