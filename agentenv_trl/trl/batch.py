"""The episodes of one generation batch, moved along together: each turn waits for its slowest call alone."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import ToolError
from agentenv_trl.core.outcome import Ending, Outcome, prompt_suffix
from agentenv_trl.env.factory import Rollout
from agentenv_trl.rollout.reading import Reading, ending_of, read_turn
from agentenv_trl.rollout.source import Source
from agentenv_trl.trl.turns import Turn, TurnFormat

T = TypeVar("T")
Messages = list[dict[str, Any]]


@dataclass
class Seat:
    """One rollout. A plain TRL environment has no episode, and only its turns are looked after."""

    source: Source | None = None
    episode: Episode | None = None
    messages: Messages = field(default_factory=list)
    other_tools: frozenset[str] = frozenset()
    """Tools that the trainer runs itself, since they are not the world's."""
    prompt_length: int = 0
    turn: Turn | None = None
    """The last turn, until its calls have been started."""
    results: deque[tuple["Future[str]", bool]] = field(default_factory=deque)
    added_tokens: list[int] = field(default_factory=list)
    """Where in the completion an end-of-turn token was added."""
    called: bool = False
    ended: bool = False
    left_early: bool = False
    """Whether the episode was over when the trainer asked for one more turn."""
    out_of_tokens: bool = False

    @property
    def over(self) -> bool:
        return self.episode is not None and (self.ended or self.episode.over)

    def end(self, ending: Ending, reply: str = "") -> None:
        if not self.over:
            self.out_of_tokens = ending is Ending.TOKEN_BUDGET
            if self.episode is not None:
                self.episode.end(ending, reply)
        self.ended = True


class Batch:
    def __init__(self, environments: Sequence[object], turn_format: TurnFormat, budget: int) -> None:
        self.seats = [
            Seat(each._spec.source, each._episode) if isinstance(each, Rollout) else Seat() for each in environments
        ]
        self.waited = dict.fromkeys(("reset", "tools", "score"), 0.0)
        self.first_turn = True
        self._format, self._budget = turn_format, budget
        self._playing = self.seats

    def prompt_suffixes(self) -> list[str | None]:
        """What each world's opening view adds to its prompt, or `None` where it failed. Resets ran side by side."""
        suffixes: list[str | None] = []
        for seat in self.seats:
            episode = seat.episode
            if episode is None or not episode.supervisor.backend.observes(episode.task):
                suffixes.append("")
            else:
                observation = self._wait("reset", episode.opened)
                suffixes.append(None if episode.ending is Ending.FAULT else prompt_suffix(episode.task, observation))
        return suffixes

    def begin_turns(self, prompts: Sequence[list[int]]) -> list[Turn]:
        """A turn for each prompt that the trainer wants continued: in order, of those that got a tool's result."""
        if self.first_turn:
            for seat, prompt in zip(self.seats, prompts, strict=True):
                seat.prompt_length = len(prompt)
        else:
            self._start_calls()
            self._playing = [seat for seat in self._playing if self._goes_on(seat)]
        turns = []
        for seat, prompt in zip(self._playing, prompts, strict=True):
            seat.left_early = seat.over
            room = 0 if seat.over else self._budget - (len(prompt) - seat.prompt_length)
            turns.append(self._format.begin(prompt, room))
        return turns

    def _goes_on(self, seat: Seat) -> bool:
        if seat.messages[-1]["role"] == "tool":
            return True
        if not seat.ended:  # the trainer dropped a result that did not fit
            seat.end(Ending.TOKEN_BUDGET)
        return False

    def take_turns(self, turns: Sequence[Turn]) -> None:
        for seat, turn in zip(self._playing, turns, strict=True):
            if self.first_turn and not turn.ids:
                turn.close(self._format.end_of_turn)  # the trainer cannot take an empty completion
            if turn.closed_by_us:
                seat.added_tokens.append(len(turn.prompt) - seat.prompt_length + len(turn.ids) - 1)
            if turn.ids:
                seat.turn = turn
            else:
                seat.end(Ending.TOKEN_BUDGET)
        self._playing = [seat for seat in self._playing if seat.turn is not None]
        self.first_turn = False

    def _start_calls(self, run_calls: bool = True) -> None:
        """Act on every turn that the trainer has parsed: start its calls, and end its episode if it says so."""
        for seat in self._playing:
            if (turn := seat.turn) is not None:
                seat.turn = None
                self._act(seat, turn, run_calls)

    def _act(self, seat: Seat, turn: Turn, run_calls: bool) -> None:
        message = seat.messages[-1]
        if message["role"] == "tool":  # the trainer has answered calls to tools of its own
            message = next(message for message in reversed(seat.messages) if message["role"] == "assistant")
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        reading = self._format.read(turn) if self._format.has_call_tags else read_turn(message["content"])
        # A parser also returns a call that the token budget cut short.
        whole = min(reading.closed_calls, len(calls)) if self._format.has_call_tags else len(calls)
        seat.called |= whole > 0
        if not calls:
            complete = self._format.is_ended(turn)
            seat.end(*ending_of(reading, complete=complete, has_call_tags=self._format.has_call_tags))
        elif not run_calls:
            seat.end(Ending.MAX_CALLS)  # TRL's `max_tool_calling_iterations`
        else:
            self._start(seat, calls, whole, reading)

    def _start(self, seat: Seat, calls: list[dict[str, Any]], whole: int, reading: Reading) -> None:
        for index, call in enumerate(calls):
            if index == whole:
                seat.end(Ending.TOKEN_BUDGET)
            if seat.episode is not None and call["name"] not in seat.other_tools:
                result = seat.episode.call(call["name"], call["arguments"])
                seat.results.append((result, isinstance(call["arguments"], dict)))
        if reading.done:
            seat.end(Ending.DONE, reading.reply)

    def next_result(self, seat: Seat) -> Callable[..., str]:
        """The first to ask starts the calls of the whole batch."""
        if seat.turn is not None:
            self._start_calls()
        future, has_arguments = seat.results.popleft()
        result = self._wait("tools", future)
        if not has_arguments:  # the trainer would fail on `**arguments`, and show the model Python's words for it
            raise ToolError(result)
        return lambda **arguments: result

    def follow(self, completions: Sequence[Messages]) -> None:
        """The trainer adds to these lists as it goes, which shows what it parsed and whom it dropped."""
        for seat, messages in zip(self.seats, completions, strict=True):
            seat.messages = messages

    def finish(self, loss_masks: Sequence[list[int]]) -> None:
        """The trainer is through: score whatever is still open, all at once, and take the loss off our own tokens."""
        self._start_calls(run_calls=False)
        for seat, mask in zip(self.seats, loss_masks, strict=True):
            for position in seat.added_tokens:
                mask[position] = 0
            if not seat.ended:
                seat.end(Ending.TOKEN_BUDGET)

    def outcomes(self) -> list[Outcome | None]:
        return [self._wait("score", seat.episode.end()) if seat.episode else None for seat in self.seats]

    def record(
        self, outcomes: Sequence[Outcome | None], prompts: Sequence[Messages], groups: Sequence[str], **context: Any
    ) -> None:
        waited = sum(self.waited.values()) / len(self.seats)
        for seat, outcome, prompt, group in zip(self.seats, outcomes, prompts, groups, strict=True):
            if seat.source is not None and outcome is not None:
                seat.source.record(
                    outcome, prompt=prompt, completion=seat.messages, group=group, waited=waited, **context
                )

    def _wait(self, phase: str, future: "Future[T]") -> T:
        started = time.perf_counter()
        try:
            return runtime.wait(future)
        finally:
            self.waited[phase] += time.perf_counter() - started


class ToolRouter(Mapping[str, Callable[..., Any]]):
    """Stands in for one rollout's blocking tools. Unknown names go to the episode too, which counts them."""

    def __init__(self, batch: Batch, seat: Seat, other_blocking_tools: Mapping[str, Callable[..., Any]]) -> None:
        self._batch, self._seat, self._others = batch, seat, other_blocking_tools

    def __contains__(self, name: object) -> bool:
        return name in self._others or name not in self._seat.other_tools

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._others[name] if name in self._others else self._batch.next_result(self._seat)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._others, *(self._seat.episode.tools if self._seat.episode else ())])

    def __len__(self) -> int:
        return sum(1 for _ in self)
