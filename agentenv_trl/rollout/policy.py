"""The one loop that plays an episode. Training, evaluation, the warm start and play at the keyboard all use it."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agentenv_trl.core.content import Messages, ToolCall, assistant_message
from agentenv_trl.core.episode import Action, Episode
from agentenv_trl.core.errors import WorldError
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.rollout.agent.episode import AgentEpisode
from agentenv_trl.rollout.agent.protocol import ChatRequest, Reply

T = TypeVar("T")
Tools = list[Any]
"""The schemas that a chat template shows the model. A trainer's own tools may be plain functions."""
SPARE_ROOM = 0.25
"""With less than this share of its room left for the next turn, a context counts as full."""
MAX_SHORTENINGS = 16
"""How often one episode's old results are shortened at most. Each time, the whole history is read again."""


@dataclass
class Tokens:
    """Token ids, with the sampler's log-probability and candidate set for each, where the sampler gives those."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)

    @classmethod
    def sampled(cls, ids: Sequence[int], logprobs: Any = None, candidates: Any = None) -> "Tokens":
        given = cls.given(ids)
        return cls(given.ids, list(logprobs or given.logprobs), list(candidates or given.candidates), [1] * len(ids))

    @classmethod
    def given(cls, ids: Sequence[int]) -> "Tokens":
        """Tokens from the chat template. They carry no loss, and each is its own only candidate, as in TRL."""
        return cls(list(ids), [0.0] * len(ids), [[token] for token in ids], [0] * len(ids))

    def extend(self, other: "Tokens") -> None:
        for name, column in vars(self).items():
            column.extend(getattr(other, name))

    def cut(self, length: int) -> None:
        for column in vars(self).values():
            del column[length:]


@dataclass
class Segment:
    """A context, and the tokens that were appended to it. A history that is rewritten starts a new segment."""

    context: list[int]
    completion: Tokens = field(default_factory=Tokens)
    turn_lengths: list[int] = field(default_factory=list)
    """How many tokens were sampled in each of its turns."""
    images: list[Any] = field(default_factory=list)
    """Those whose tokens it holds."""

    @property
    def ids(self) -> list[int]:
        return self.context + self.completion.ids


@dataclass(frozen=True)
class Trajectory:
    prompt: Messages
    completion: Messages
    outcome: Outcome
    segments: Sequence[Segment] = ()


class Policy:
    """Plays one episode: a model, an endpoint, an expert or a person."""

    old_result_chars: int | None = None
    """The episode's setting. A policy whose context is full shortens old results to this, and goes on."""

    async def act(self, messages: Messages, tools: Tools) -> Action:
        raise NotImplementedError

    async def answer(self, request: ChatRequest) -> Reply:
        """Reply to an agent, which runs the calls itself. A `RequestError` is passed on to it."""
        raise NotImplementedError

    def defuse(self, text: str) -> str:
        """Break up any control tokens of this policy's own in a world's text."""
        return text

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        """The episode is over. Return the messages that fit the policy's budget, and their tokens if it has any."""
        return messages, ()


async def play(
    episode: Episode, policy: Policy, prompt: Messages | None = None, tools: Tools | None = None
) -> Trajectory:
    """`prompt` and `tools` replace the task's own, for a trainer whose dataset or arguments changed them."""
    if isinstance(episode, AgentEpisode):  # An agent has a loop of its own, with its own prompt and tools.
        await episode.run(policy.answer, policy.defuse)
        _, segments = policy.finish(episode.task.messages, [])
        outcome = await episode.outcome
        return Trajectory(outcome.prompt, outcome.completion, outcome, segments)
    policy.old_result_chars = episode.supervisor.settings.old_result_chars
    tools = episode.tools.schemas if tools is None else tools
    await episode.begin(prompt, policy.defuse)
    opening = len(episode.messages)
    while not episode.over:
        try:
            action = await policy.act(episode.messages, tools)
        except WorldError as error:
            await episode.fail(error)
        else:
            await episode.step(action)
    messages, segments = policy.finish(episode.messages, tools)
    return Trajectory(messages[:opening], messages[opening:], await episode.outcome, segments)


def calling(call: ToolCall) -> Action:
    return Action(assistant_message(calls=[call]), [call])


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, except that one failure cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
