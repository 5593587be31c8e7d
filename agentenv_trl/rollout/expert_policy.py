"""The world's own scripted expert, as a policy."""

import random
from collections.abc import AsyncGenerator, Generator
from functools import partial
from typing import Any

from agentenv_trl.chat.tokens import Tools
from agentenv_trl.core.content import Messages, assistant_message
from agentenv_trl.core.episode import Action, Episode
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.core.world import Move, World, advance
from agentenv_trl.rollout.loop import Policy, calling, play
from agentenv_trl.rollout.suite import Suite

_MAX_MOVES = 10_000


def require_expert(suite: Suite) -> None:
    if suite.is_agent:
        raise SetupError(f"{suite.backend.name} is an agent, and has no expert. Let a model or `random` play it.")
    if not suite.backend.has_expert:
        raise SetupError(
            f"{suite.backend.name} has no expert. Define `expert(self, rng)` on the world: "
            'a generator that plays with `result = yield "tool", {...}`.'
        )


class ExpertPolicy(Policy):
    """The expert's generator runs as a method of the world, and its failure is a fault."""

    def __init__(self, episode: Episode, rng: random.Random) -> None:
        self._episode, self._rng = episode, rng
        self._script: Generator[Move, str, object] | AsyncGenerator[Move, str] | None = None
        self._moves = 0

    async def act(self, messages: Messages, tools: Tools) -> Action:
        result = messages[-1]["content"] if self._moves else None
        self._moves += 1
        move = await self._episode.with_world(partial(self._next_move, result)) if self._moves <= _MAX_MOVES else None
        if move is None:
            return Action(ending=Ending.STOPPED)
        if not isinstance(move, str):
            return calling(move)
        if END_TURN in self._episode.tools:
            return calling((END_TURN, {"response": move}))
        return Action(assistant_message(move), reply=move)

    def _next_move(self, result: str | None, world: World) -> Any:
        self._script = self._script or world.expert(self._rng)
        return advance(self._script, result)


async def play_expert(episode: Episode, rng: random.Random) -> Outcome:
    return (await play(episode, ExpertPolicy(episode, rng))).outcome
