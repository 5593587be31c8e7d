"""The episode plays against a proxy in this process, which forwards each call to the real world in another."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.deadline import within
from agentenv_trl.core.errors import CrashError, DeadlineError, SetupError, ToolError, WorldError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.failures import ClassifiedError, FailureRule, as_crash
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Move, World, overrides
from agentenv_trl.core.world_runner import GRACE_SECONDS
from agentenv_trl.utils.extras import require
from agentenv_trl.workers.host import Phase, WorldRequest, WorldResponse, WorldService
from agentenv_trl.workers.interface import Worker, WorkerPool, checked_runner_kwargs
from agentenv_trl.workers.processes import ProcessOptions, ProcessPool

_WORKER_IS_LOST = (CrashError, SetupError, WorldError)
_episode_numbers = itertools.count()


class ProxyBackend(Backend):
    """The worlds of `inner`, in the workers of `runner`, which is `"processes"` or `"ray"`."""

    def __init__(self, inner: Backend, settings: Settings, runner: str, runner_kwargs: dict[str, Any]) -> None:
        self._inner, self._settings, self._runner, self._runner_kwargs = inner, settings, runner, runner_kwargs
        self.name, self.has_expert, self.hears_replies = inner.name, inner.has_expert, inner.hears_replies
        self._proxy_of = cache(partial(_proxy_tool, settings.tool_timeout))
        self._real: type[World] = getattr(inner, "world", World)
        self._rule = FailureRule(settings.faults, has_own_process=runner == "processes")
        self._pool = self._make_pool()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._settings, self._runner, self._runner_kwargs)

    def _make_pool(self) -> WorkerPool[Any]:
        make_host = partial(WorldService, self._inner, self._rule)
        if self._runner == "processes":
            limit = checked_runner_kwargs(ProcessOptions, self._runner_kwargs).workers
            return ProcessPool(make_host, limit, self._settings.reset_timeout)
        require("ray", "ray")
        from agentenv_trl.workers.ray.actor import PackedService
        from agentenv_trl.workers.ray.pool import RayPool

        return RayPool(PackedService(make_host, self._real, self.name), self._runner_kwargs)

    def problem(self, task: Task) -> Task:
        return self._inner.problem(task)

    def definition(self) -> dict[str, Any]:
        return self._inner.definition()

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return tuple(map(self._proxy_of, self._inner.tools(task)))

    async def make(self) -> World:
        return ProxyWorld(self._pool, self._settings, self._rule, self._real)

    def executor(self) -> SerialExecutor:
        # The host enforces the deadlines, so that the wait for a turn in a shared worker does not count.
        return SerialExecutor(timed=False)

    def observes(self, task: Task) -> bool:
        return self._inner.observes(task)

    def needs_reply(self, task: Task) -> bool:
        return self._inner.needs_reply(task)

    def prepare(self, afresh: bool = False) -> None:
        self._pool.prepare(afresh)

    async def close(self) -> None:
        await self._pool.close()


class ProxyWorld(World):
    def __init__(self, pool: WorkerPool[Worker], settings: Settings, rule: FailureRule, real: type[World]) -> None:
        self._pool, self._settings, self._rule, self._real = pool, settings, rule, real
        self._number = next(_episode_numbers)
        self._worker: Worker | None = None
        self._watching: asyncio.Task[None] | None = None
        self._observation = ""
        self._calls_sent = self._replies_sent = 0
        self._interrupted = False

    async def reset(self, task: Task) -> None:
        self._worker = await self._pool.take(self._context.can_wait)
        self._observation = await self._run("reset", (task,), self._settings.reset_timeout)
        self._watching = asyncio.create_task(self._watch(self._worker))

    async def observe(self) -> str:
        return self._observation

    async def on_reply(self, reply: str) -> Any:
        if not overrides(self._real, "on_reply"):
            return super().on_reply(reply)
        try:
            return await self._run("reply", (reply,), self._settings.score_timeout)
        except ToolError:
            self._replies_sent -= 1  # Both the episode and the host drop a reply that was refused.
            raise

    async def score(self, reply: str) -> Any:
        return await self._run("score", (reply,), self._settings.score_timeout)

    async def expert(self, rng: random.Random) -> AsyncGenerator[Move, str]:
        result = None
        while True:
            move, rng_state = await self._run("expert", (result, rng.getstate()), self._settings.tool_timeout)
            rng.setstate(rng_state)
            if move is None:
                return
            result = yield move

    async def close(self) -> None:
        """This does not wait for a turn in the worker, so that no score waits for a teardown."""
        worker, self._worker = self._worker, None
        if worker is None:
            return
        if self._watching is not None:
            self._watching.cancel()
        try:
            if self._interrupted and worker.alive and await _is_stuck(worker):
                worker.kill("an aborted call would not end")
            if worker.alive or overrides(self._real, "close"):  # A `close` that cannot run counts as failed.
                answer = await _ask(worker, self._request("close", (), timeout := self._settings.close_timeout))
                if answer is None:
                    worker.retired = True
                    raise DeadlineError(f"no answer within {timeout:g} s")
                self._take(worker, answer)
        finally:
            await self._pool.give_back(worker)

    async def _watch(self, worker: Worker) -> None:
        with contextlib.suppress(*_WORKER_IS_LOST):  # The episode's next call reports that.
            if await worker.call("wait_for_finish", self._number):
                self.finish()

    async def _run(self, phase: Phase, arguments: tuple[Any, ...], timeout: float | None) -> Any:
        worker = self._worker
        assert worker is not None
        async with worker.call_slots:
            try:
                answer = await _ask(worker, self._request(phase, arguments, timeout))
            except asyncio.CancelledError:
                self._interrupted = worker.retired = True
                raise
            if answer is None:
                worker.kill(f"a call in it missed its deadline of {timeout:g} s")
                # The world is gone, so the model cannot play on even where a missed deadline is only a mistake.
                raise as_crash(DeadlineError(f"no answer within {timeout:g} s, so its process was killed"))
            return self._take(worker, answer)

    def _request(self, phase: Phase, arguments: tuple[Any, ...], timeout: float | None) -> WorldRequest:
        calls, replies = self.calls[self._calls_sent :], self.replies[self._replies_sent :]
        self._calls_sent, self._replies_sent = len(self.calls), len(self.replies)
        return WorldRequest(self._number, phase, arguments, timeout, calls, replies)

    def _take(self, worker: Worker, answer: WorldResponse) -> Any:
        # A failure may have damaged the worker. A shared one is kept all the same, since it is costly to replace.
        may_be_damaged = self._rule.has_own_process and isinstance(answer.error, ClassifiedError)
        worker.retired |= answer.has_overrun or may_be_damaged
        self._context.rewards += answer.rewards
        self._context.incomplete = answer.incomplete
        if answer.finished:
            self.finish()
        if answer.error is not None:
            raise answer.error
        return answer.value


async def _ask(worker: Worker, request: WorldRequest) -> WorldResponse | None:
    """The answer, or `None` if the worker is stuck. The host keeps the deadline, as only it knows of pauses."""
    asking: asyncio.Task[WorldResponse] = asyncio.create_task(worker.call("serve", request))
    try:
        await asyncio.wait([asking], timeout=request.timeout)
        while not asking.done():
            if await _is_stuck(worker) and not asking.done():
                return None
            await asyncio.wait([asking], timeout=GRACE_SECONDS)
        return asking.result()
    finally:
        asking.cancel()


async def _is_stuck(worker: Worker) -> bool:
    try:
        async with within(GRACE_SECONDS):
            await worker.call("ping")
    except DeadlineError:
        return True
    except _WORKER_IS_LOST:  # The call that is running reports that.
        pass
    return False


def _proxy_tool(default_timeout: float | None, tool: Tool) -> Tool:
    """The host decides which exceptions are mistakes, and sends each back as a `ToolError`."""

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        tool.parse(arguments)  # Bad arguments are refused here, and good ones are parsed again in the host.
        return {"arguments": arguments}

    async def function(world: ProxyWorld, arguments: dict[str, Any]) -> Any:
        return await world._run("tool", (tool.name, arguments), tool.timeout or default_timeout)

    return replace(tool, function=function, parse=parse, mistakes=())
