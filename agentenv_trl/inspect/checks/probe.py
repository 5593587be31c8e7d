"""Plays the episodes that checks judge, one at a time, so that a server with a single session will do."""

import copy
import json
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from agentenv_trl.core import runtime
from agentenv_trl.core.content import ToolCall, as_text
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.failures import Failure
from agentenv_trl.core.outcome import Ending, Outcome, opening_messages
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Call
from agentenv_trl.inspect.guessing import Guesser
from agentenv_trl.kit.chat_model import OVER_BUDGET, CallBudget, budgeted
from agentenv_trl.rollout.expert_policy import play_expert
from agentenv_trl.rollout.health import FailureLog
from agentenv_trl.rollout.suite import Suite

T = TypeVar("T")
Status = Literal["passed", "warning", "failed", "skipped"]
PLAIN_TYPES = (list, dict, set, tuple, int, float, str, type(None))

NONSENSE = "qzx vlorp"
QUICK_SECONDS = 4.0
OUT_OF_TIME = f"Quick checks get {QUICK_SECONDS:g} s. Run the full check."
_MODEL_CALLS, _QUICK_MODEL_CALLS = 200, 24
_RANDOM_CALLS = 12
_TRIES_FOR_A_CALL = 6


class Verdict(NamedTuple):
    status: Status
    cause: str
    fix: str = ""


class CannotJudgeError(Exception):
    """Skips the running check, and says why."""


class _QuietLog(FailureLog):
    """Checks provoke failures and report them themselves, so these stay out of the log and of `env.counts`."""

    def __init__(self) -> None:
        super().__init__("")
        self.failed_teardowns: list[Failure] = []

    def outcome(self, outcome: Outcome) -> None:
        return None

    def failure(self, effect: str, failure: Failure, task: Task) -> None:
        if effect == "failed_teardowns":
            self.failed_teardowns.append(failure)


class Probe:
    def __init__(self, suite: Suite, quick: bool) -> None:
        self.suite, self.quick = suite, quick
        self.log = _QuietLog()
        self.played: list[Outcome] = []
        self.model_calls = CallBudget(_QUICK_MODEL_CALLS if quick else _MODEL_CALLS)
        """Those of judges and simulated users."""
        self.world_class: type | None = getattr(suite.backend, "world", None)
        self._shared_at_start = self._shared_state()
        self._brief = quick and suite.backend.has_expert  # An expert's calls show more than made-up ones.
        self._deadline = time.monotonic() + QUICK_SECONDS if quick else None

    @contextmanager
    def quiet(self) -> Iterator[None]:
        log, self.suite.supervisor.log = self.suite.supervisor.log, self.log
        try:
            with budgeted(self.model_calls):
                yield
        finally:
            self.suite.supervisor.log = log

    def tasks(self, count: int) -> list[Task]:
        """A fixed sample, which takes turns between splits and toolsets."""
        return self._shuffled[:count]

    @cached_property
    def _shuffled(self) -> list[Task]:
        tasks = list(self.suite.tasks.values())
        random.Random(0).shuffle(tasks)
        firsts = {(task.split, self.suite.toolset(task).key): task for task in tasks}.values()
        ids = {task.id for task in firsts}
        return [*firsts, *(task for task in tasks if task.id not in ids)]

    def patience(self, seconds: float) -> float:
        """How long to wait for what may never come."""
        return QUICK_SECONDS / 4 if self.quick else seconds

    def wait(self, future: "Future[T]") -> T:
        try:
            result = future.result(None if self._deadline is None else max(0, self._deadline - time.monotonic()))
        except TimeoutError:
            raise CannotJudgeError(OUT_OF_TIME) from None
        if isinstance(result, Outcome):
            if result.fault is not None and result.fault.cause == OVER_BUDGET:
                raise CannotJudgeError(result.fault.message)
            self.played.append(result)
        return result

    @contextmanager
    def episode(self, task: Task) -> Iterator[Episode]:
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise CannotJudgeError(OUT_OF_TIME)
        episode = self.suite.start(task)
        try:
            yield episode
        finally:
            episode.abort()
        self.wait(episode.closed)

    def idle(self, task: Task) -> Outcome:
        return self.play(task, [])

    def play(self, task: Task, calls: Sequence[ToolCall], reply: str = "") -> Outcome:
        with self.episode(task) as episode:
            return self._play_calls(episode, calls, reply)

    def _play_calls(self, episode: Episode, calls: Sequence[ToolCall], reply: str) -> Outcome:
        for name, arguments in calls:
            episode.call(name, copy.deepcopy(arguments))
        return self.wait(episode.end(Ending.REPLY, reply))

    def replay(self, game: Outcome, task: Task | None = None) -> Outcome:
        """The same calls and the same last word."""
        return self.play(task or game.task, moves(game), game.reply)

    def expert(self, task: Task) -> Outcome:
        with self.episode(task) as episode:
            return self.wait(runtime.submit(play_expert(episode, random.Random(task.id))))

    def random(self, task: Task, seed: int = 0, first: Sequence[ToolCall] = (), reply: str | None = None) -> Outcome:
        with self.episode(task) as episode:
            guesser = self.guesser(task, self.wait(episode.opened), seed)
            count = 0 if not guesser.names else 3 if self._brief else _RANDOM_CALLS
            calls = [*first[:count], *(guesser.call() for _ in range(count - len(first)))]
            return self._play_calls(episode, calls, guesser.word() if reply is None else reply)

    def guesser(self, task: Task, observation: str, seed: int = 0) -> Guesser:
        started = time.monotonic()
        guesser = Guesser(self.suite.toolset(task), random.Random(f"{task.id}-{seed}"))
        if (
            self._deadline is not None
        ):  # A toolset's first guesser may wait for examples, which is not the world's time.
            self._deadline += time.monotonic() - started
        guesser.read(self.shown(task, observation))
        return guesser

    def shown(self, task: Task, observation: str) -> str:
        """All that the model reads before its first move."""
        texts = [as_text(message["content"]) for message in opening_messages(task, observation)]
        return "\n".join([*texts, *(tool.description for tool in self.suite.toolset(task).values())])

    @cached_property
    def expert_games(self) -> list[Outcome]:
        if not self.suite.backend.has_expert:
            raise CannotJudgeError("The world has no expert here. A local one can define `expert(self, rng)`.")
        return [self.expert(task) for task in (self.tasks(2)[-1:] if self.quick else self.tasks(16))]

    @cached_property
    def random_games(self) -> list[Outcome]:
        """Refused calls show nothing of a hidden state, so each game begins with the calls that worked before."""
        games: list[Outcome] = []
        for task in self.tasks(1 if self._brief else 2 if self.quick else 4):
            for seed in range(_TRIES_FOR_A_CALL):
                tools = self.suite.toolset(task)
                worked = {repr(call): call for game in games for call in moves(game, telling(game)) if call[0] in tools}
                games.append(game := self.random(task, seed, list(worked.values())[:4]))
                if telling(game) or game.failure or not game.calls or self.suite.backend.has_expert:
                    break
        return games

    @cached_property
    def scripts(self) -> list[Outcome]:
        """Games to play again. An expert may draw on its world's luck, so its calls stand for its game."""
        games = [game for game in self.random_games if game.failure is None]
        if self.suite.backend.has_expert:
            games += [self.replay(game) for game in self.expert_games[:4] if game.failure is None]
        if not games:
            raise CannotJudgeError("No episode came to its end without a failure.")
        return games

    @cached_property
    def replays(self) -> list[tuple[Outcome, Outcome]]:
        """Each script twice in a row, after all of them have been played once."""
        return [(self.replay(game), self.replay(game)) for game in self.scripts]

    def changed_state(self) -> str:
        """The names of what episodes share and have changed, if there are any."""
        now = self._shared_state()
        return ", ".join(name for name in now if now[name] != self._shared_at_start.get(name))

    def _shared_state(self) -> dict[str, str]:
        """A picture of what all episodes of a local world can reach: its class, its module and its arguments."""
        if not isinstance(self.world_class, type):
            return {}
        places: dict[str, Any] = {f"{base.__name__}.{{}}": vars(base) for base in self.world_class.__mro__[:-2]}
        functions = [value for value in vars(self.world_class).values() if hasattr(value, "__globals__")]
        used = {name: f.__globals__[name] for f in functions for name in f.__code__.co_names if name in f.__globals__}
        places |= {"the global {}": used, "world_kwargs[{!r}]": getattr(self.suite.backend, "world_kwargs", {})}
        return {
            place.format(name): _picture(value)
            for place, values in places.items()
            for name, value in list(values.items())
            if not name.startswith("__") and isinstance(value, PLAIN_TYPES)
        }


def _picture(value: Any) -> str:
    is_large = isinstance(value, list | dict | set | tuple | str) and len(value) > 1000
    return str(len(value)) if is_large else repr(value)


def moves(game: Outcome, calls: Sequence[Call] | None = None) -> list[ToolCall]:
    return [(call.name, call.arguments) for call in (game.calls if calls is None else calls)]


def telling(game: Outcome) -> list[Call]:
    """The calls that the world took up. Some servers refuse in ordinary results, and say so."""
    return [
        call
        for call in game.calls[: -1 if game.failure else None]
        if not call.mistake and "invalid" not in call.result.lower()
    ]


def spell(call: Call) -> str:
    return f"{call.name}({json.dumps(call.arguments, default=repr):.120})"
