"""How an episode ended, and what it earned."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from agentenv_trl.core.content import Messages, assistant_message, joined
from agentenv_trl.core.failures import Crash, Fault
from agentenv_trl.core.images import pictures_of, with_pictures
from agentenv_trl.core.ranking import Standing
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Message, Task
from agentenv_trl.core.world import Call


class Ending(StrEnum):
    FINISHED = "finished"  # the world called finish()
    DONE = "done"  # the model wrote <done>
    REPLY = "reply"
    MAX_CALLS = "max_calls"
    MAX_TURNS = "max_turns"
    TOKEN_BUDGET = "token_budget"
    MALFORMED = "malformed"
    STOPPED = "stopped"  # the caller asked for the score of an open episode
    CRASHED = "crashed"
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
    reason: str = ""
    crash: Crash | None = None
    standing: Standing = field(default=Standing.COMPLETE, repr=False)
    defines_solved: bool = field(default=True, repr=False)
    """It is false for a game that pays only points. `solved` is then `None`, unless the game itself has said."""

    @property
    def failure(self) -> Fault | Crash | None:
        return self.fault or self.crash

    def after(self, failure: Fault | Crash, settings: Settings, earned: float = 0.0) -> Self:
        """The outcome once it has failed. A crash forfeits what the episode had `earned`, and keeps its penalties."""
        if isinstance(failure, Fault):
            unscored = replace(self, reward=settings.fault_reward, solved=None, metrics={}, crash=None)
            return replace(unscored, ending=Ending.FAULT, fault=failure, standing=Standing.UNSCORED)
        solved = False if self.defines_solved else None
        lost = replace(self, reward=settings.crash_reward + min(0.0, earned), solved=solved, metrics={})
        reason = failure.traceback or failure.message
        return replace(lost, ending=Ending.CRASHED, crash=failure, reason=reason, standing=Standing.CRASHED)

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
    return joined([task.separator, observation], "") if observation and task.messages[-1]["content"] else observation


def opening_messages(task: Task, observation: str, prompt: Messages | None = None) -> Messages:
    """The task's prompt, or another that stands for it, with the observation added to its last message."""
    *earlier, last = [_with_images_of(task, message) for message in prompt] if prompt else task.messages
    if suffix := prompt_suffix(task, observation):
        content = last["content"]
        if isinstance(content, str) or pictures_of(suffix):
            last = {**last, "content": joined([content, suffix], "")}
        else:
            last = {**last, "content": [*content, {"type": "text", "text": suffix}]}
    return [*earlier, last]


def _with_images_of(task: Task, message: dict[str, Any]) -> dict[str, Any]:
    """A dataset's row holds only the labels of its task's images."""
    named = {label: picture for label, picture in task.pictures.items() if label in (message.get("content") or "")}
    return message | {"content": with_pictures(message["content"], named)} if named else message
