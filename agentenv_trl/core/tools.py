"""Tools: the `@tool` mark on a world's methods, and the description that episodes and trainers work from."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from agentenv_trl.core.errors import SetupError

END_TURN = "end_turn"
MARK = "__agentenv_tool__"

Method = TypeVar("Method", bound=Callable[..., Any])
Mistakes = tuple[type[BaseException], ...]


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool runs as `function(world, **parse(arguments))`. `parse` raises `ToolError` for bad arguments."""

    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any]
    parse: Callable[[dict[str, Any]], dict[str, Any]] = dict
    timeout: float | None = None
    mistakes: Mistakes = ()

    @property
    def schema(self) -> dict[str, Any]:
        """The tool as chat templates and OpenAI-compatible servers take it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class Toolset(Mapping[str, Tool]):
    """The tools that a task may use, in TRL's order: by name. Equal `key`s mean equal schemas."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = {tool.name: tool for tool in sorted(tools, key=lambda tool: tool.name)}
        self.schemas = [tool.schema for tool in self._tools.values()]
        self.key = json.dumps(self.schemas, sort_keys=True)

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    def difference(self, expected: "Toolset") -> str:
        """How these tools differ from `expected`, in words."""
        groups = {
            "extra": [name for name in self if name not in expected],
            "missing": [name for name in expected if name not in self],
            "changed": [name for name in self if name in expected and self[name].schema != expected[name].schema],
        }
        return "; ".join(f"{label}: {', '.join(names)}" for label, names in groups.items() if names)


@overload
def tool(method: Method, /) -> Method: ...
@overload
def tool(
    *, name: str | None = None, timeout: float | None = None, mistakes: type[BaseException] | Mistakes = ()
) -> Callable[[Method], Method]: ...
def tool(
    method: Method | None = None,
    /,
    *,
    name: str | None = None,
    timeout: float | None = None,
    mistakes: type[BaseException] | Mistakes = (),
) -> Method | Callable[[Method], Method]:
    """Offer a world's method to the model. Its type hints give the schema, and its docstring the description.

    Args:
        name: What the model calls it; the method's name by default.
        timeout: Seconds allowed for one call, in place of the environment's `tool_timeout`.
        mistakes: Exception types that are the model's doing. `TimeoutError` includes a missed deadline.
    """
    types = (mistakes,) if isinstance(mistakes, type) else tuple(mistakes)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
        raise SetupError(f"`mistakes` takes exception types, such as (ValueError,), not {mistakes!r}.")
    if timeout is not None and not timeout > 0:
        raise SetupError(f"A tool's `timeout` must be a positive number of seconds, not {timeout!r}.")

    def mark(method: Method) -> Method:
        if not inspect.isfunction(method):
            raise SetupError(f"@tool goes on a plain method, not on {method!r}. To rename one, use @tool(name=...).")
        setattr(method, MARK, {"name": name or method.__name__, "timeout": timeout, "mistakes": types})
        return method

    return mark if method is None else mark(method)


def is_reserved(name: str) -> bool:
    """Whether TRL would hide a tool of this name, or take it for something else."""
    return name in ("reset", "get_reward") or name.startswith("_")
