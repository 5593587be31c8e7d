"""Turns an action space into the tool `step`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from agentenv_trl.core.errors import SetupError, ToolError
from agentenv_trl.core.signatures import describe
from agentenv_trl.core.tools import Tool

_DESCRIPTION = "Take an action, and see what follows."


def step_tool(space: Any, names: Sequence[str] | None, act: Callable[..., Any]) -> Tool:
    """`act(world, action)` gets only actions that lie in `space`. With no space, an action is any text."""
    hint, convert, bounds = _action_type(space, names)

    def step(world: Any, action: Any) -> Any:
        try:
            with np.errstate(over="raise"):
                value = convert(action)
        except ArithmeticError:
            value = None
        if value is None or not (space is None or space.contains(value)):
            raise ToolError(f"That action is not allowed.{bounds}")
        return act(world, value)

    step.__annotations__["action"] = hint
    return replace(describe(step, "step"), description=_DESCRIPTION + bounds)


def _action_type(space: Any, names: Sequence[str] | None) -> tuple[Any, Callable[[Any], Any], str]:
    """The argument's type, how its value becomes an action, and a sentence on bounds that the type does not show."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if names is not None:
        if "Discrete" not in kinds or isinstance(names, str) or not len(names) == len(set(names)) == space.n:
            raise SetupError(f"`actions` has a different name for each action of a Discrete space. This is {space}.")
        return Literal[tuple(names)], lambda name: int(space.start) + list(names).index(name), ""
    if space is None or "Text" in kinds:
        return str, str, ""
    if "Discrete" in kinds:
        return Annotated[int, Field(ge=int(space.start), le=int(space.start + space.n) - 1)], int, ""
    if kinds.isdisjoint({"Box", "MultiDiscrete", "MultiBinary"}):
        raise SetupError(
            f"Actions may be Discrete, Box, MultiDiscrete, MultiBinary or Text, not {space}. Wrap the environment in "
            "a `gymnasium.ActionWrapper`, or write a World with a tool for each kind of action."
        )
    if "MultiDiscrete" in kinds:
        low, high = space.start, space.start + space.nvec - 1
    else:
        low, high = (space.low, space.high) if "Box" in kinds else (np.zeros(space.shape), np.ones(space.shape))
    size, number = low.size, float if space.dtype.kind == "f" else int
    hint = Annotated[list[number], Field(min_length=size, max_length=size)]  # type: ignore[valid-type]
    bounds = f" The numbers go from {_spelled(low)} to {_spelled(high)}."
    return hint, lambda values: np.array(values, space.dtype).reshape(space.shape), bounds


def _spelled(numbers: Any) -> str:
    return "[" + ", ".join(f"{number:g}" for number in numbers.flat) + "]"
