"""The episode plays against a proxy in this process, which forwards each call to the real world in another."""

import asyncio
import itertools
import random
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.deadline import within
from agentenv_trl.core.errors import CrashError, DeadlineError, SetupError, ToolError, WorldError
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.failures import as_crash
from agentenv_trl.core.runner import GRACE_SECONDS
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Move, World, overrides
from agentenv_trl.workers.host import Phase, WorldRequest, WorldResponse

_episode_numbers = itertools.count()


class HostProcess(Protocol):
    """A process that runs a `Host`: a worker, or a Ray actor."""

    call_slots: asyncio.Semaphore
    """Calls queue here. Their deadlines start only when they leave the queue."""
    retired: bool
    """Set it, and the process is killed once its episodes are over."""

    @property
    def alive(self) -> bool: ...

    async def ask(self, request: WorldRequest) -> WorldResponse: ...
    async def ping(self) -> object: ...
    def kill(self, why: str) -> None: ...
    async def vacate(self, episode: int) -> None: ...


class ProxyBackend(Backend):
    """The worlds of `inner`, in other processes."""

    def __init__(self, inner: Backend, settings: Settings, runner_kwargs: dict[str, Any]) -> None:
        self._inner, self._settings, self._runner_kwargs = inner, settings, runner_kwargs
        self.name, self.has_expert, self.hears_replies = inner.name, inner.has_expert, inner.hears_replies
        self._proxy_of = cache(partial(_proxy_tool, settings.tool_timeout))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._settings, self._runner_kwargs)

    async def place(self, episode: int, finish: Callable[[], None], can_wait: bool) -> HostProcess:
        """A process for the episode, which must `vacate` it. `finish` is for a world that ends between calls."""
        raise NotImplementedError

    def definition(self) -> dict[str, Any]:
        return self._inner.definition()

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return tuple(map(self._proxy_of, self._inner.tools(task)))

    async def make(self) -> World:
        return ProxyWorld(self, self._settings, getattr(self._inner, "world", World))

    def executor(self) -> SerialExecutor:
        # The host enforces the deadlines, so that time in its queue does not count.
        return SerialExecutor(timed=False)

    def observes(self, task: Task) -> bool:
        return self._inner.observes(task)

    def needs_reply(self, task: Task) -> bool:
        return self._inner.needs_reply(task)


class ProxyWorld(World):
    def __init__(self, backend: ProxyBackend, settings: Settings, real: type[World]) -> None:
        self._backend, self._settings, self._real = backend, settings, real
        self._number = next(_episode_numbers)
        self._host: HostProcess | None = None
        self._observation = ""
        self._calls_sent = self._replies_sent = 0
        self._interrupted = False

    async def reset(self, task: Task) -> None:
        self._host = await self._backend.place(self._number, self.finish, self._context.can_wait)
        self._observation = await self._run("reset", (task,), self._settings.reset_timeout)

    async def observe(self) -> str:
        return self._observation

    async def on_reply(self, reply: str) -> Any:
        if not overrides(self._real, "on_reply"):
            return super().on_reply(reply)
        try:
            return await self._run("reply", (reply,), self._settings.score_timeout)
        except ToolError:
            self._replies_sent -= 1  # both the episode and the host drop a reply that was refused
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
        """This skips the host's queue, so that no score waits for a teardown."""
        if (host := self._host) is None:
            return
        try:
            if self._interrupted and host.alive and await _is_stuck(host):
                host.kill("an aborted call would not end")
            if host.alive or overrides(self._real, "close"):  # a `close` that cannot run counts as failed
                answer = await _ask(host, self._request("close", (), timeout := self._settings.close_timeout))
                if answer is None or answer.late:
                    host.retired = True
                    raise DeadlineError(f"no answer within {timeout:g} s")
                self._take(answer)
        finally:
            await host.vacate(self._number)

    async def _run(self, phase: Phase, arguments: tuple[Any, ...], timeout: Any) -> Any:
        host = self._host
        assert host is not None
        async with host.call_slots:
            try:
                answer = await _ask(host, self._request(phase, arguments, timeout))
            except asyncio.CancelledError:
                self._interrupted = host.retired = True
                raise
            missed = f"no answer within {timeout or 0:g} s"
            if answer is None:
                host.kill(f"a call in it missed its deadline of {timeout:g} s")
                # The world is gone, so the model cannot play on even where a missed deadline is only a mistake.
                raise as_crash(DeadlineError(f"{missed}, so its process was killed"))
            if answer.late:
                self._context.rewards += answer.rewards
                host.retired = True  # Once its worlds are closed it is killed, which ends the late call.
                raise DeadlineError(missed)
            return self._take(answer)

    def _request(self, phase: Phase, arguments: tuple[Any, ...], timeout: float | None) -> WorldRequest:
        calls, replies = self.calls[self._calls_sent :], self.replies[self._replies_sent :]
        self._calls_sent, self._replies_sent = len(self.calls), len(self.replies)
        return WorldRequest(self._number, phase, arguments, timeout, calls, replies)

    def _take(self, answer: WorldResponse) -> Any:
        self._context.rewards += answer.rewards
        self._context.incomplete = answer.incomplete
        if answer.finished:
            self.finish()
        if answer.error is not None:
            raise answer.error
        return answer.value


async def _ask(host: HostProcess, request: WorldRequest) -> WorldResponse | None:
    """The answer, or `None` if the host is stuck. The host keeps the deadline, as only it knows of pauses."""
    asking = asyncio.create_task(host.ask(request))
    try:
        await asyncio.wait([asking], timeout=request.timeout)
        while not asking.done():
            if await _is_stuck(host) and not asking.done():
                return None
            await asyncio.wait([asking], timeout=GRACE_SECONDS)
        return asking.result()
    finally:
        asking.cancel()


async def _is_stuck(host: HostProcess) -> bool:
    try:
        async with within(GRACE_SECONDS):
            await host.ping()
    except DeadlineError:
        return True
    except (CrashError, SetupError, WorldError):  # It has died, which its call reports.
        pass
    return False


def _proxy_tool(default_timeout: float | None, tool: Tool) -> Tool:
    # The host decides which exceptions are mistakes. Only a missed deadline is left for this side.
    may_be_late = issubclass(DeadlineError, tool.mistakes)

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        tool.parse(arguments)  # bad arguments are refused here, and good ones are parsed again in the host
        return {"arguments": arguments}

    async def function(world: ProxyWorld, arguments: dict[str, Any]) -> Any:
        return await world._run("tool", (tool.name, arguments), tool.timeout or default_timeout)

    return replace(tool, function=function, parse=parse, mistakes=(DeadlineError,) if may_be_late else ())
