"""Playing an episode with the world's own scripted expert."""

import inspect
import random
from collections.abc import AsyncGenerator, Generator
from typing import Any

from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.core.world import Move, World
from agentenv_trl.rollout.source import Source

_MAX_MOVES = 10_000


def require_expert(source: Source) -> None:
    if not source.backend.has_expert:
        raise SetupError(
            f"{source.backend.name} has no expert. Define `expert(self, rng)` on the world: "
            'a generator that plays with `result = yield "tool", {...}`.'
        )


async def play_expert(episode: Episode, rng: random.Random) -> Outcome:
    """Play to the end, on any event loop. An expert that crashes is a fault."""
    script: Generator[Move, str, object] | AsyncGenerator[Move, str] | None = None
    result: Any = None

    def next_move(world: World) -> Any:
        nonlocal script
        script = script or world.expert(rng)
        return advance(script, result)

    for _ in range(_MAX_MOVES):
        move = None if episode.over else await episode.with_world(next_move)
        if move is None:
            break
        if isinstance(move, str) and END_TURN not in episode.tools:
            episode.end(Ending.REPLY, move)
            break
        name, arguments = (END_TURN, {"response": move}) if isinstance(move, str) else move
        result = await episode.call(name, arguments)
    return await episode.end()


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
