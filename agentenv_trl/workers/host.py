"""Plays worlds inside a worker or a Ray actor. Each has a `WorldRunner`, as it would in the trainer's process."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import DeadlineError, ToolError, WorldError
from agentenv_trl.core.failures import ClassifiedError, FailureRule
from agentenv_trl.core.runner import WorldRunner
from agentenv_trl.core.score import NO_SCORE, checked_score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Call, advance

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
    late: bool = False
    finished: bool = False
    incomplete: bool = False
    rewards: tuple[float, ...] = ()


class Host:
    """Its methods run on the background loop."""

    def __init__(self, backend: Backend, rule: FailureRule) -> None:
        self._backend, self._rule = backend, rule
        self._worlds: dict[int, _HostedWorld] = {}
        self._finished: asyncio.Queue[int] = asyncio.Queue()
        self._listener: asyncio.Task[Any] | None = None

    async def next_finished(self) -> int:
        """Wait for an episode whose world calls `finish()` between calls, from a thread or a task of its own.

        A new call takes the place of an earlier one that still waits.
        """
        if self._listener is not None:
            self._listener.cancel()
        self._listener = asyncio.current_task()
        while (episode := await self._finished.get()) not in self._worlds:
            pass
        return episode

    async def ping(self) -> None:
        """An answer shows that this loop still runs, and so still keeps the deadlines."""

    async def serve(self, request: WorldRequest) -> WorldResponse:
        if request.phase == "reset":
            on_finish = partial(runtime.post, self._tell_finished, request.episode)
            self._worlds[request.episode] = _HostedWorld(self._backend, self._rule, request.arguments[0], on_finish)
        if request.phase != "close":
            return await self._worlds[request.episode].serve(request)
        hosted = self._worlds.pop(request.episode, None)
        return WorldResponse() if hosted is None else await hosted.serve(request)

    def _tell_finished(self, episode: int) -> None:
        if (hosted := self._worlds.get(episode)) is not None and hosted.running is None:
            self._finished.put_nowait(episode)


class _HostedWorld:
    """One episode's world."""

    def __init__(self, backend: Backend, rule: FailureRule, task: Task, on_finish: Callable[[], None]) -> None:
        self._rule = rule
        self.running: asyncio.Task[Any] | None = None
        self._runner = WorldRunner(backend, task)
        self._runner.context.on_finish = on_finish
        self._tools = {tool.name: tool for tool in backend.tools(task)}
        self._script: Any = None
        self._rng = random.Random()

    async def serve(self, request: WorldRequest) -> WorldResponse:
        if self.running is not None:  # the episode was aborted in mid-call, and this is its teardown
            self.running.cancel()
            await asyncio.wait([self.running])
        context = self._runner.context
        context.calls += request.calls
        context.replies += request.replies
        context.calling = request.arguments[0] if request.phase == "tool" else None
        self.running = asyncio.current_task()
        try:
            answer = WorldResponse(await self._run(request))
        except asyncio.CancelledError:
            answer = WorldResponse(error=WorldError("the episode was closed before it ended", "aborted"))
        except DeadlineError:
            answer = WorldResponse(late=True)
        except Exception as error:
            answer = WorldResponse(error=self._portable(error, request))
        self.running = context.calling = None
        answer.finished, answer.rewards = context.finished, tuple(context.rewards)
        answer.incomplete = context.incomplete
        context.rewards.clear()
        return answer

    def _portable(self, error: Exception, request: WorldRequest) -> Exception:
        tool = request.arguments[0] if request.phase == "tool" else None
        if tool is not None and self._rule.is_mistake(error, self._tools[tool].mistakes):
            return ToolError(str(error) or type(error).__name__)
        if request.phase == "reply" and isinstance(error, ToolError):
            self._runner.context.replies.pop()  # the world refused it, so the score must not see it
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
                # A reset that outlasts its teardown is dealt with by killing the process.
                return await runner.close(timeout, close_again=lambda: None)

    def _next_move(self, result: str | None) -> Any:
        self._script = self._script or self._runner.world.expert(self._rng)
        return advance(self._script, result)
