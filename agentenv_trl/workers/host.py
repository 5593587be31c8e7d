"""Plays worlds inside a worker. Each has a `WorldRunner`, as it would in the trainer's process."""

import asyncio
import random
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.episode import ABORTED
from agentenv_trl.core.errors import ToolError
from agentenv_trl.core.failures import ClassifiedError, FailureRule
from agentenv_trl.core.score import NO_SCORE, checked_score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Call, advance
from agentenv_trl.core.world_runner import WorldRunner

Phase = Literal["reset", "tool", "reply", "expert", "score", "close"]


@dataclass(frozen=True)
class WorldRequest:
    """One method of one episode's world. `calls` and `replies` are those that the host has not seen yet."""

    episode: int
    phase: Phase
    arguments: tuple[Any, ...]
    timeout: float | None
    calls: list[Call]
    replies: list[str]


@dataclass
class WorldResponse:
    """A failure travels as one of our own exceptions, since a world's need not pickle."""

    value: Any = None
    error: Exception | None = None
    has_overrun: bool = False
    """Whether a method of this world was left running, which only the end of the worker can stop."""
    finished: bool = False
    incomplete: bool = False
    rewards: tuple[float, ...] = ()


class WorldService:
    """The service of a worker that plays worlds. Its methods run on the background loop."""

    def __init__(self, backend: Backend, rule: FailureRule) -> None:
        self._backend, self._rule = backend, rule
        self._worlds: dict[int, _HostedWorld] = {}

    async def serve(self, request: WorldRequest) -> WorldResponse:
        if request.phase == "reset":
            self._worlds[request.episode] = _HostedWorld(self._backend, self._rule, request.arguments[0])
        if request.phase != "close":
            return await self._worlds[request.episode].serve(request)
        if (hosted := self._worlds.pop(request.episode, None)) is None:
            return WorldResponse()
        hosted.ended.set()
        return await hosted.serve(request)

    async def wait_for_finish(self, episode: int) -> bool:
        """Whether the world calls `finish()` between calls, from a thread or a task of its own, before it is closed."""
        if (hosted := self._worlds.get(episode)) is not None:
            await hosted.ended.wait()
        return episode in self._worlds

    async def ping(self) -> None:
        """An answer shows that this loop still runs, and so still keeps the deadlines."""


class _HostedWorld:
    """One episode's world."""

    def __init__(self, backend: Backend, rule: FailureRule, task: Task) -> None:
        self.ended = asyncio.Event()
        self._rule = rule
        self._running: asyncio.Task[Any] | None = None
        self._runner = WorldRunner(backend, task)
        self._runner.context.on_finish = partial(runtime.post, self._note_finish)
        self._tools = {tool.name: tool for tool in backend.tools(task)}
        self._script: Any = None
        self._rng = random.Random()

    async def serve(self, request: WorldRequest) -> WorldResponse:
        if self._running is not None:  # The episode was aborted in mid-call, and this is its teardown.
            self._running.cancel()
            await asyncio.wait([self._running])
        context = self._runner.context
        context.calls += request.calls
        context.replies += request.replies
        context.calling = request.arguments[0] if request.phase == "tool" else None
        self._running = asyncio.current_task()
        try:
            answer = WorldResponse(await self._run(request))
        except asyncio.CancelledError:
            answer = WorldResponse(error=ClassifiedError(ABORTED))
        except Exception as error:
            answer = WorldResponse(error=self._portable(error, request))
        self._running = context.calling = None
        answer.finished, answer.rewards = context.finished, tuple(context.rewards)
        answer.incomplete, answer.has_overrun = context.incomplete, self._runner.executor.has_overrun
        context.rewards.clear()
        return answer

    def _note_finish(self) -> None:
        if self._running is None:  # Otherwise the call's response says so.
            self.ended.set()

    def _portable(self, error: Exception, request: WorldRequest) -> Exception:
        tool = request.arguments[0] if request.phase == "tool" else None
        if tool is not None and self._rule.is_mistake(error, self._tools[tool].mistakes):
            return ToolError(str(error) or type(error).__name__)
        if request.phase == "reply" and isinstance(error, ToolError):
            self._runner.context.replies.pop()  # The world refused it, so the score must not see it.
            return ToolError(str(error) or type(error).__name__)
        return ClassifiedError(self._rule.classify(error, request.phase, tool))

    async def _run(self, request: WorldRequest) -> Any:
        runner, timeout = self._runner, request.timeout
        match request.phase, request.arguments:
            case "reset", _:
                return await runner.open(timeout)
            case "tool", [name, arguments]:
                return await runner.call(self._tools[name], self._tools[name].parse(arguments), timeout)
            case "reply", [reply]:
                return await runner.reply(reply, timeout)
            case "expert", [result, rng_state]:
                self._rng.setstate(rng_state)
                return await runner.executor.run(partial(self._next_move, result), timeout), self._rng.getstate()
            case "score", [reply]:
                value = await runner.score(reply, timeout)
                return value if value is NO_SCORE else checked_score(value)
            case "close", _:
                # A reset that outlasts its teardown is dealt with by killing the worker.
                return await runner.close(timeout, close_again=lambda: None)

    def _next_move(self, result: str | None) -> Any:
        self._script = self._script or self._runner.world.expert(self._rng)
        return advance(self._script, result)
