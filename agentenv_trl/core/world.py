"""What an author writes: a world, with its state, its tools and its score."""

import inspect
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from agentenv_trl.core.deadline import Deadline
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.folder import TemporaryFolder
from agentenv_trl.core.score import Score, checked_reward
from agentenv_trl.core.task import Task

Move = tuple[str, dict[str, Any]] | str
"""What an expert yields: a tool's name and arguments, or a reply that ends the turn."""


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call, with the result as the model saw it."""

    name: str
    arguments: Any
    result: str
    mistake: bool = False
    seconds: float = field(default=0.0, compare=False)
    reward: float = 0.0


@dataclass(slots=True)
class Context:
    """What an episode shares with its world."""

    task: Task
    can_wait: bool = False
    """Whether the episode may wait for a place on a full server. In lockstep, that wait would never end."""
    reset_deadline: Deadline | None = None
    """The deadline of the reset that is running. It is paused while the episode waits for a place."""
    calls: list[Call] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    workspace: TemporaryFolder = field(default_factory=TemporaryFolder)
    calling: str | None = None
    """The tool that is running, if any."""
    check_overrun: Callable[[], Awaitable[None]] | None = None
    """Runs after a missed deadline, and raises a `WorldError` if the world's server was out of reach."""
    finished: bool = False
    incomplete: bool = False
    """Whether the model's own move cut its game short, or a part of its reward is missing."""
    on_finish: Callable[[], None] | None = None
    on_end: list[Callable[[], object]] = field(default_factory=list)
    """Quick callbacks for when the episode has no more use for the world, before anyone learns its outcome."""

    def end(self) -> None:
        while self.on_end:
            self.on_end.pop()()


class World:
    """One instance plays one episode. A method may be `def`, which runs on the episode's own thread, or `async def`."""

    needs_reply: bool = False
    """Offer the tool `end_turn(response)`, so that `score` gets a reply under every trainer."""

    baseline: str | Path | None = None
    """A folder whose content each episode's workspace starts with."""

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        """The tasks to play when the caller gives none."""
        raise SetupError(f"{cls.__name__} has no tasks of its own. Pass `tasks`, or define `default_tasks()`.")

    def reset(self, task: Task) -> Awaitable[None] | None:
        """Set up the state for `task`."""
        return None

    def observe(self) -> Awaitable[str] | str:
        """The opening view, which joins the prompt. Generation waits for `reset` only if you define this."""
        return ""

    def on_reply(self, reply: str) -> Awaitable[str | None] | str | None:
        """The user's next prompt, or `None` to end the episode. By default, the next of the task's `turns`."""
        turns, answered = self._context.task.turns, len(self._context.replies)
        return turns[answered - 1] if answered <= len(turns) else None

    def score(self, reply: str) -> Awaitable[Score | float] | Score | float:
        """Score the episode, once. `reply` is the model's final text, without its reasoning."""
        raise NotImplementedError

    def close(self) -> Awaitable[None] | None:
        """Free what the world took. This also runs after a `reset` that failed half way."""
        return None

    def expert(self, rng: random.Random) -> Generator[Move, str, object] | AsyncGenerator[Move, str]:
        """Play well, for a warm start and for checks: `result = yield "tool", {...}`, or `yield "a reply"`."""
        raise NotImplementedError

    def finish(self) -> None:
        """End the episode, once the running call has returned."""
        self._context.finished = True
        if notify := self._context.on_finish:
            notify()

    def add_reward(self, reward: float) -> None:
        """Reward the call or the reply that is being handled. This adds to the score, and leaves `solved` as it is."""
        self._context.rewards.append(checked_reward(reward))

    # These are cached properties so that a world may use the same names for state of its own.
    @cached_property
    def task(self) -> Task:
        return self._context.task

    @cached_property
    def rng(self) -> random.Random:
        """Seeded by the task, so that every rollout of a group meets the same luck."""
        return random.Random(self._context.task.seed)

    @cached_property
    def workspace(self) -> Path:
        """The episode's own folder, which is removed after `close`."""
        return self._context.workspace.path

    @cached_property
    def calls(self) -> list[Call]:
        """The calls so far."""
        return self._context.calls

    @cached_property
    def replies(self) -> list[str]:
        """The replies so far, one for each turn that was answered."""
        return self._context.replies

    @cached_property
    def _context(self) -> Context:
        # Episodes set their own. This one lets a unit test call a world's methods directly.
        return Context(Task(id="detached", prompt=""))


def attach(world: World, context: Context) -> None:
    """Give a world its episode's context. This is no method of `World`, where it would take a name from authors."""
    vars(world)["_context"] = context


def overrides(cls: type[World], method: str) -> bool:
    return getattr(cls, method) is not getattr(World, method)


def advance(script: Any, result: str | None) -> Any:
    """The expert's next move, or `None` at its end. For an async expert, a coroutine that gives that."""
    return _advance_async(script, result) if inspect.isasyncgen(script) else _advance(script, result)


def _advance(script: Any, result: str | None) -> Move | None:
    try:
        return _checked(script.send(result))
    except StopIteration:
        return None


async def _advance_async(script: Any, result: str | None) -> Move | None:
    try:
        return _checked(await script.asend(result))
    except StopAsyncIteration:
        return None


def _checked(move: object) -> Move:
    match move:
        case str():
            return move
        case (str(name), dict(arguments)):
            return name, arguments
    raise SetupError(f'An expert yields `"tool", {{arguments}}` or a reply, not {move!r:.80}.')
