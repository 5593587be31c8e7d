"""How an episode ended, and what it earned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from agentenv_trl.core.content import Messages, assistant_message
from agentenv_trl.core.errors import Fault, WorldError
from agentenv_trl.core.task import Message, Task
from agentenv_trl.core.world import Call, Score

MAX_REWARD = 1e15
"""Larger rewards are clamped: TRL squares them in float32, and a model must not go unscored by a huge argument."""

NO_SCORE: Any = object()
"""What a backend's world scores when the reward is left to the trainer's reward functions. It is no fault."""


class Ending(StrEnum):
    FINISHED = "finished"  # the world called finish()
    DONE = "done"  # the model wrote <done>
    REPLY = "reply"
    MAX_CALLS = "max_calls"
    MAX_TURNS = "max_turns"
    TOKEN_BUDGET = "token_budget"
    MALFORMED = "malformed"
    STOPPED = "stopped"  # the caller asked for the score of an open episode
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Outcome:
    """With a `fault`, the episode is unscored: `reward` is the environment's `fault_reward`, and `solved` is `None`."""

    task: Task = field(repr=False)
    ending: Ending
    reward: float | None
    solved: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    fault: Fault | None = None
    reply: str = ""
    turns_left_open: int = 0
    observation: str = field(default="", repr=False)
    calls: tuple[Call, ...] = field(default=(), repr=False)
    seconds: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)
    """Time in `queue` (for a teardown or a reset slot), `reset`, `tools` and `score`."""
    history: tuple[Call | Message, ...] = field(default=(), repr=False)
    """The calls, the plain replies and the user's later messages, in order."""

    @property
    def prompt(self) -> Messages:
        return opening_messages(self.task, self.observation)

    @property
    def completion(self) -> Messages:
        """The play as chat messages, one call to a turn, as far as the episode saw it."""
        messages: Messages = []
        reply = [Message(role="assistant", content=self.reply)] if self.reply else []
        for event in self.history or (*self.calls, *reply):
            if isinstance(event, Call):
                messages.append(assistant_message(calls=[(event.name, event.arguments)]))
                messages.append({"role": "tool", "name": event.name, "content": event.result})
            else:
                messages.append(dict(event))
        return messages


def prompt_suffix(task: Task, observation: str) -> str:
    """What an observation adds to the last message. TRL appends it with no separator of its own."""
    return task.separator + observation if observation and task.messages[-1]["content"] else observation


def opening_messages(task: Task, observation: str, prompt: Messages | None = None) -> Messages:
    """The task's prompt, or another that stands for it, with the observation added to its last message."""
    *earlier, last = prompt or task.messages
    if suffix := prompt_suffix(task, observation):
        added = suffix if isinstance(last["content"], str) else [{"type": "text", "text": suffix}]
        last = {**last, "content": last["content"] + added}
    return [*earlier, last]


def checked_score(value: object) -> Score:
    """What `World.score` returned, as plain numbers with `solved` filled in."""
    score = value if isinstance(value, Score) else Score(_number(value, "score"))
    reward = _number(score.reward, "score")
    if not math.isfinite(reward):
        raise WorldError(f"the score is {reward}; it must be a finite number", "invalid_score")
    metrics = {str(name): _number(number, f"metric {name!r}") for name, number in score.metrics.items()}
    solved = reward >= 1 if score.solved is None else bool(score.solved)
    # A NaN metric means "does not apply to this episode".
    finite = {name: number for name, number in metrics.items() if math.isfinite(number)}
    return Score(_clamped(reward), solved, finite)


def _clamped(number: float) -> float:
    return max(-MAX_REWARD, min(MAX_REWARD, number))


def _number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise WorldError(f"the {what} is {value!r:.80}; it must be a number", "invalid_score")
    return float(_clamped(value) if isinstance(value, int) else value)
