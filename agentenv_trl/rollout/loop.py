"""The one loop that plays an episode. Training, evaluation, the warm start and play at the keyboard all use it."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from agentenv_trl.chat.requests import ChatRequest, Reply
from agentenv_trl.chat.served import estimated_tokens
from agentenv_trl.chat.tokens import Segment, Tools
from agentenv_trl.core.content import Messages, ToolCall, assistant_message
from agentenv_trl.core.episode import Action, Episode
from agentenv_trl.core.errors import WorldError
from agentenv_trl.core.outcome import Outcome

T = TypeVar("T")
SPARE_ROOM = 0.25
"""With less than this share of its room left for the next turn, a context counts as full."""
MAX_SHORTENINGS = 16
"""How often one episode's old results are shortened at most. Each time, the whole history is read again."""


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

    def count_tokens(self, request: ChatRequest) -> int:
        """How many tokens the request's prompt takes. A policy that has no tokenizer can only estimate that."""
        return estimated_tokens([request.messages, request.tools])

    def defuse(self, text: str) -> str:
        """Break up any control tokens of this policy's own in a world's text."""
        return text

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        """The episode is over. Return the messages that fit the policy's budget, and their tokens if it has any."""
        return messages, ()


class SelfDrivenEpisode(Episode):
    """An episode with a loop of its own, such as an agent's, which asks the policy for its turns."""

    async def run(self, policy: Policy) -> None:
        raise NotImplementedError


async def play(
    episode: Episode, policy: Policy, prompt: Messages | None = None, tools: Tools | None = None
) -> Trajectory:
    """`prompt` and `tools` replace the task's own, for a trainer whose dataset or arguments changed them."""
    if isinstance(episode, SelfDrivenEpisode):  # It brings its own prompt and tools.
        await episode.run(policy)
        _, segments = policy.finish(episode.task.messages, [])
        outcome = await episode.outcome
        return Trajectory(outcome.prompt, outcome.completion, outcome, segments)
    policy.old_result_chars = episode.supervisor.settings.old_result_chars
    tools = episode.tools.schemas if tools is None else tools
    await episode.begin(prompt or episode.supervisor.backend.prompt(episode.task), policy.defuse)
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
