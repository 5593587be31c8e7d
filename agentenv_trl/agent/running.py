"""Where an agent runs: in a worker process, or on a thread of the trainer's.

Each runner is the agent's stand-in for a world. Its `reset` takes a place, and its `close` gives that back.
"""

import asyncio
import contextlib
import inspect
import subprocess
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from agentenv_trl.agent.endpoint import Endpoint
from agentenv_trl.core import runtime
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.failures import Crash, FailureRule, Fault, exceptions_behind
from agentenv_trl.core.runtime import LoopThread
from agentenv_trl.core.score import Score, checked_score
from agentenv_trl.core.task import Task
from agentenv_trl.core.threads import Returned, capture, capture_async
from agentenv_trl.core.world import World
from agentenv_trl.core.world_runner import GRACE_SECONDS, with_own_config
from agentenv_trl.workers.capacity import Places
from agentenv_trl.workers.interface import Worker, WorkerPool

Agent = Callable[[Task, Endpoint], Any]


class RunResult(NamedTuple):
    end: Score | Fault | Crash
    may_have_timed_out: bool
    """False if the agent raised an exception that no timeout led to."""


_TIDYING_SECONDS = 0.05
"""A client that is collected at the end of a run closes itself in a task, which gets this long."""
_agents_loop = LoopThread("agentenv-agents")
"""This is not the episodes' loop, where an agent that blocks would stop the endpoint and every deadline."""


class AgentRunner(World):
    async def run(self, task: Task, endpoint: Endpoint) -> RunResult:
        raise NotImplementedError


class InWorker(AgentRunner):
    def __init__(self, pool: WorkerPool[Any], known_tasks: Mapping[str, Task]) -> None:
        self._pool, self._known_tasks = pool, known_tasks
        self._worker: Worker | None = None

    async def reset(self, task: Task) -> None:
        self._worker = await self._pool.take(self._context.can_wait)

    async def run(self, task: Task, endpoint: Endpoint) -> RunResult:
        worker = self._worker
        assert worker is not None
        # The worker already has every task but a stream's, so a `config` need not pickle.
        sent = task.id if self._known_tasks.get(task.id) is task else task
        worker.retired = True  # This stands if the run is cancelled.
        answer: tuple[RunResult, bool] = await worker.call("run", sent, endpoint)
        result, has_no_task = answer
        worker.retired = not (has_no_task and isinstance(result.end, Score))  # A failure may have damaged it.
        return result

    async def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            await self._pool.give_back(worker)


class AgentService:
    """It lives in a worker, and runs the agent on the main thread, as the user's own script would."""

    def __init__(self, agent: Agent, known_tasks: Mapping[str, Task], rule: FailureRule) -> None:
        self._agent, self._known_tasks, self._rule = agent, known_tasks, rule
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self, task: Task | str, endpoint: Endpoint) -> tuple[RunResult, bool]:
        """The result, and whether it left no task running, which could act in the next run."""
        task = self._known_tasks[task] if isinstance(task, str) else task
        call = partial(self._agent, with_own_config(task), endpoint)
        returned = await SerialExecutor().run(partial(self._run, call), None)
        return _result_of(returned, self._rule), not (self._loop and asyncio.all_tasks(self._loop))

    def _run(self, call: Callable[[], Any]) -> Returned:
        value, error = capture(call)
        if not inspect.isawaitable(value):
            return value, error
        # All runs share one loop, since frameworks keep clients that are tied to it.
        self._loop = self._loop or asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        running = self._loop.create_task(_run_and_tidy(value))
        while not running.done():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # The task that raised it passes it on.
                self._loop.run_until_complete(running)
        return running.result()


async def _run_and_tidy(awaitable: Awaitable[Any]) -> Returned:
    returned = await capture_async(awaitable)
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=_TIDYING_SECONDS)
    return returned


class OnThread(AgentRunner):
    """A `def` gets a thread. Every `async def` shares one loop, where a run that blocks delays the others."""

    def __init__(self, agent: Agent, rule: FailureRule, places: Places) -> None:
        self._agent, self._rule, self._places = agent, rule, places
        self._has_place = False
        self._unfinished_on: asyncio.AbstractEventLoop | None = None

    async def reset(self, task: Task) -> None:
        await self._places.take(self._context.can_wait)
        self._has_place = True

    async def run(self, task: Task, endpoint: Endpoint) -> RunResult:
        call = partial(self._agent, with_own_config(task), endpoint)
        returned = capture(call) if inspect.iscoroutinefunction(call) else await asyncio.to_thread(capture, call)
        if inspect.isawaitable(returned[0]):  # A lambda or a decorator may also hide an `async def`.
            loop = self._unfinished_on = _agents_loop.get()
            returned = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(capture_async(returned[0]), loop))
            self._unfinished_on = None
        return _result_of(returned, self._rule)

    async def close(self) -> None:
        if self._has_place:
            self._has_place = False
            self._places.give_back()
        loop = self._unfinished_on
        is_blocked = loop is not None and not await asyncio.to_thread(runtime.answers, loop, GRACE_SECONDS)
        if is_blocked and loop is _agents_loop.get():
            _agents_loop.abandon()


def _result_of(returned: Returned, rule: FailureRule) -> RunResult:
    value, error = returned
    if error is not None:
        return RunResult(rule.classify(error, "agent"), _follows_a_timeout(error))
    try:
        return RunResult(checked_score(value), True)
    except Exception as invalid:
        return RunResult(rule.classify(invalid, "score"), True)


def _follows_a_timeout(error: BaseException) -> bool:
    """Every HTTP client raises an exception of its own, while it handles Python's."""
    return any(isinstance(each, TimeoutError | subprocess.TimeoutExpired) for each in exceptions_behind(error))
