"""Playing an episode by hand, from a script or a notebook."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from agentenv_trl.core import runtime
from agentenv_trl.core.episode import OVER, Episode
from agentenv_trl.core.outcome import Outcome, opening_messages
from agentenv_trl.rollout.health import raise_if_fatal


class LateReplyError(RuntimeError):
    """A reply came for a turn that was already answered, or after its deadline."""


class Turn:
    """One prompt from the user, and the calls and the reply that answer it."""

    def __init__(self, episode: Episode, messages: list[dict[str, Any]]) -> None:
        self._episode = episode
        self.index = episode.turn
        self.messages = messages
        """The messages that open this turn: the task's whole prompt on the first, one message on later ones."""
        self.tools = episode.tools.schemas

    @property
    def prompt(self) -> str:
        return str(self.messages[-1]["content"])

    def call(self, name: str, /, **arguments: Any) -> str:
        """Call a tool, and return what the model would see."""
        if self._episode.turn != self.index:
            return OVER if self._episode.over else "Error: This turn has ended."
        return runtime.wait(self._episode.call(name, arguments))

    def end(self, reply: str = "") -> None:
        """Hand over the reply. If a call of this turn already ended the episode, this changes nothing."""
        episode = self._episode
        if episode.turn != self.index:
            raise LateReplyError("This turn already has its reply. Get the open turn from `next_turn()`.")
        runtime.wait(episode.reply(reply))
        if episode.turn == self.index:
            fault = runtime.wait(episode.outcome).fault
            if fault is not None and fault.cause in ("reply_timeout", "aborted"):
                raise LateReplyError(f"The reply came too late: {fault.message}.")


class Play:
    """An episode whose methods wait for their results. As a context manager, it tears down whatever is left."""

    def __init__(self, episode: Episode, on_result: Callable[[Outcome], object] | None = None) -> None:
        self._episode, self._on_result = episode, on_result
        self.task = episode.task
        self.tools = episode.tools.schemas

    @property
    def over(self) -> bool:
        return self._episode.over

    def next_turn(self) -> Turn | None:
        """The open turn, or `None` once the episode is scored."""
        episode = self._episode
        observation = runtime.wait(episode.opened)
        if episode.over:
            self.result(teardown=False)
            return None
        later = [{"role": "user", "content": episode.turn_prompt}]
        return Turn(episode, later if episode.turn else opening_messages(self.task, observation))

    def call(self, name: str, /, **arguments: Any) -> str:
        """Call a tool in the open turn."""
        return runtime.wait(self._episode.call(name, arguments))

    def result(self, teardown: bool = True) -> Outcome:
        """End the episode if it is still open, and return its outcome, after the teardown or while it runs."""
        outcome = runtime.wait(self._episode.end())
        on_result, self._on_result = self._on_result, None
        if on_result is not None:
            on_result(outcome)
        if teardown:
            runtime.wait(self._episode.closed)
        raise_if_fatal([outcome.fault])
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        runtime.wait(self._episode.abort())
