"""The description of a tool that episodes and trainers work from."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

END_TURN = "end_turn"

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
