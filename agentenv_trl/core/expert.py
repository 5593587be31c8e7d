"""Steps the generator that a world's `expert` returns."""

import inspect
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.world import Move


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
