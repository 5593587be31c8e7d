"""The world whose tools are those of MCP servers. A user's `score` and `setup` get it as their first argument."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from agentenv_trl.backends.mcp.connection import Connection
from agentenv_trl.backends.mcp.pool import Instance
from agentenv_trl.core import runtime
from agentenv_trl.core.content import as_text, joined
from agentenv_trl.core.errors import SetupError, ToolError, WorldError
from agentenv_trl.core.images import picture_in
from agentenv_trl.core.score import NO_SCORE, Score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.keywords import did_you_mean
from agentenv_trl.signatures import map_texts


@dataclass(frozen=True)
class Rules:
    score: Callable[..., Any] | None
    setup: Callable[..., Any] | None
    expert: Callable[..., Any] | None
    faults: re.Pattern[str] | None


class McpWorld(World):
    """In a `def`, `call` and `data` wait for their result. In an `async def`, await them."""

    def __init__(self, rules: Rules, routes: Mapping[str, tuple[str, str]]) -> None:
        """`routes` gives the server and the server's own name for each tool's name."""
        self._rules, self._routes = rules, routes
        self.instance: Instance | None = None
        self.connections: dict[str, Connection] = {}

    def call(self, name: str, /, **arguments: Any) -> Any:
        """The text of any tool's result, whatever the access rules. The tool's error raises `ToolError`."""
        return _wait_unless_on_loop(self.run(name, arguments))

    def data(self, name: str, /, **arguments: Any) -> Any:
        """The structured content of a tool's result, or else its text read as JSON."""
        return _wait_unless_on_loop(self._data(name, arguments))

    async def run(self, name: str, arguments: dict[str, Any]) -> str:
        return _text_of(await self._result(name, arguments))

    async def _data(self, name: str, arguments: dict[str, Any]) -> Any:
        result = await self._result(name, arguments)
        structured = result.get("structuredContent")
        return json.loads(_text_of(result)) if structured is None else structured

    async def _result(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if name not in self._routes:
            raise SetupError(f"The MCP servers have no tool {name!r}.{did_you_mean(name, self._routes)}")
        assert self.instance is not None
        server, own_name = self._routes[name]
        try:
            result = await self.connections[server].call(own_name, map_texts(self.instance.as_meant, arguments))
            if not result.get("isError"):
                return dict(map_texts(self.instance.as_shown, result))
            message = _text_of(result)
        except ToolError as error:
            message = str(error)
        if self._rules.faults and self._rules.faults.search(message):
            raise WorldError(f"the tool failed on the server: {message:.1000}", "server_error")
        raise ToolError(self.instance.as_shown(message))

    def reset(self, task: Task) -> Any:
        return self._rules.setup and self._rules.setup(self)

    def score(self, reply: str) -> Any:
        """A call of the score's can fail through what the model did, such as dropping a table. That earns 0."""
        try:
            value = NO_SCORE if self._rules.score is None else self._rules.score(self, reply)
        except ToolError as error:
            return _refused(error)
        return _zero_if_refused(value) if inspect.isawaitable(value) else value

    def expert(self, rng: Any) -> Any:
        return self._rules.expert and self._rules.expert(self, rng)

    async def close(self) -> None:
        if self.instance is not None:
            await self.instance.stop()


async def _zero_if_refused(score: Any) -> Any:
    try:
        return await score
    except ToolError as error:
        return _refused(error)


def _refused(error: ToolError) -> Score:
    return Score(0.0, metrics={"score_call_failed": 1}, reason=f"A call of the score's failed: {error}")


def _wait_unless_on_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return coroutine
    return runtime.run(coroutine)


def _text_of(result: Mapping[str, Any]) -> str:
    """By the protocol, the blocks repeat any structured content, so that is shown only where no block has text."""
    blocks, structured = result.get("content") or [], result.get("structuredContent")
    try:
        parts = [_part(block) for block in blocks]
    except ValueError as error:
        raise ToolError(f"The result cannot be shown: {error}") from None
    has_own_words = structured is None or any(block["type"] in ("text", "image") for block in blocks)
    return joined(parts if has_own_words else [*parts, as_text(structured)])


def _part(block: Mapping[str, Any]) -> Any:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "image"}:
            return picture_in(block)
        case {"resource": {"blob": data, "mimeType": "image/png" | "image/jpeg" | "image/webp" | "image/gif"}}:
            return picture_in({"type": "image", "data": data, "mimeType": ""})
        case {"type": "resource_link"}:
            return f"[{block.get('name')}]({block.get('uri')})"
    return f"[{block['type']} left out]"
