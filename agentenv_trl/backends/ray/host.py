"""The code that runs inside an actor. Each world has a `WorldRunner`, as it would in the trainer's process."""

import asyncio
import os
import random
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import ray

from agentenv_trl.backends.janitor import remove_after_exit
from agentenv_trl.backends.ray.packing import PackedBackend
from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import DeadlineError, SetupError, ToolError, WorldError, classify, is_mistake
from agentenv_trl.core.runner import WorldRunner
from agentenv_trl.core.score import checked_score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Call
from agentenv_trl.rollout.expert import advance

Phase = Literal["reset", "tool", "reply", "expert", "score", "close"]


@dataclass(frozen=True)
class Request:
    """One method of one episode's world. `calls` and `replies` are those that the actor has not seen yet."""

    episode: int
    phase: Phase
    arguments: tuple[Any, ...]
    timeout: float | None
    calls: list[Call]
    replies: list[str]


@dataclass
class Answer:
    """A failure travels as one of our own exceptions, since a world's need not pickle."""

    value: Any = None
    error: Exception | None = None
    late: bool = False
    finished: bool = False
    rewards: tuple[float, ...] = ()


class Host:
    """Ray calls the public methods on a loop of its own, and they pass the work to ours."""

    def __init__(self, packed: PackedBackend) -> None:
        self._backend = packed.unpack()
        self._folder = os.path.join(tempfile.gettempdir(), f"agentenv-actor-{secrets.token_hex(6)}")
        self._worlds: dict[int, _HostedWorld] = {}
        self._finished: asyncio.Queue[int] = asyncio.Queue()

    async def location(self) -> tuple[str, str]:
        """The id of the actor's node, and the actor's temporary folder there."""
        return ray.get_runtime_context().get_node_id(), self._folder

    async def next_finished(self) -> int:
        """Wait for an episode whose world calls `finish()` between calls, from a thread or a task of its own."""
        return await asyncio.wrap_future(runtime.submit(self._finished.get()))

    async def serve(self, request: Request) -> Answer:
        return await asyncio.wrap_future(runtime.submit(self._serve(request)))

    async def _serve(self, request: Request) -> Answer:
        if request.phase == "reset":
            # With all temporary files in one folder, those of a killed actor can be swept up.
            remove_after_exit(self._folder)  # a driver that was killed sweeps nothing
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            tempfile.tempdir = self._folder
            on_finish = partial(runtime.post, self._tell_finished, request.episode)
            self._worlds[request.episode] = _HostedWorld(self._backend, request.arguments[0], on_finish)
        if request.phase != "close":
            return await self._worlds[request.episode].serve(request)
        hosted = self._worlds.pop(request.episode, None)
        return Answer() if hosted is None else await hosted.serve(request)

    def _tell_finished(self, episode: int) -> None:
        if (hosted := self._worlds.get(episode)) is not None and hosted.running is None:
            self._finished.put_nowait(episode)


class _HostedWorld:
    """One episode's world."""

    def __init__(self, backend: Backend, task: Task, on_finish: Callable[[], None]) -> None:
        self.running: asyncio.Task[Any] | None = None
        self._runner = WorldRunner(backend, task)
        self._runner.context.on_finish = on_finish
        self._tools = {tool.name: tool for tool in backend.tools(task)}
        self._script: Any = None
        self._rng = random.Random()

    async def serve(self, request: Request) -> Answer:
        if self.running is not None:  # the episode was aborted in mid-call, and this is its teardown
            self.running.cancel()
            await asyncio.wait([self.running])
        context = self._runner.context
        context.calls += request.calls
        context.replies += request.replies
        context.calling = request.arguments[0] if request.phase == "tool" else None
        self.running = asyncio.current_task()
        try:
            answer = Answer(await self._run(request))
        except DeadlineError:
            answer = Answer(late=True)
        except asyncio.CancelledError:
            answer = Answer(error=WorldError("the episode was closed before it ended", "aborted"))
        except Exception as error:
            answer = Answer(error=self._portable(error, request))
        self.running = context.calling = None
        answer.finished, answer.rewards = context.finished, tuple(context.rewards)
        context.rewards.clear()
        return answer

    def _portable(self, error: Exception, request: Request) -> Exception:
        if request.phase == "tool" and is_mistake(error, self._tools[request.arguments[0]].mistakes):
            return ToolError(str(error) or type(error).__name__)
        if request.phase == "reply" and isinstance(error, ToolError):
            self._runner.context.replies.pop()  # the world refused it, so the score must not see it
            return ToolError(str(error) or type(error).__name__)
        fault = classify(error, request.phase)
        portable = SetupError(fault.message) if fault.fatal else WorldError(fault.message, fault.cause)
        portable.add_note(f"In the Ray actor:\n{fault.traceback}")
        return portable

    async def _run(self, request: Request) -> Any:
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
                return checked_score(await runner.executor.run(partial(runner.world.score, reply), timeout))
            case "close", _:
                # A reset that outlasts its teardown is dealt with by killing the actor.
                return await runner.close(timeout, close_again=lambda: None)

    def _next_move(self, result: str | None) -> Any:
        self._script = self._script or self._runner.world.expert(self._rng)
        return advance(self._script, result)
