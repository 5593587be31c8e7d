"""The world whose tools are those of MCP servers. A user's `score` and `setup` get it as their first argument."""

import asyncio
import contextlib
import inspect
import json
import warnings
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from agentenv_trl.backends.mcp.config import McpOptions
from agentenv_trl.backends.mcp.connection import McpConnection
from agentenv_trl.backends.mcp.pool import RunningServers
from agentenv_trl.core import deadline, runtime
from agentenv_trl.core.content import as_text, joined
from agentenv_trl.core.errors import CrashError, SetupError, ToolError, WorldError
from agentenv_trl.core.failures import FailureRule
from agentenv_trl.core.images import picture_in
from agentenv_trl.core.score import NO_SCORE, Score
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.utils.keywords import did_you_mean


@dataclass(frozen=True)
class Route:
    """Where a tool is, and what the server calls it."""

    server: str
    name: str
    required: tuple[str, ...]
    takes_real_paths: bool


class McpWorld(World):
    """In a `def`, `call` and `data` wait for their result. In an `async def`, await them."""

    def __init__(self, options: McpOptions, routes: Mapping[str, Route], rule: FailureRule, suspects: set[str]) -> None:
        """All worlds share `suspects`: the servers that several use, and on which any call was cut off."""
        self._options, self._routes, self._rule, self._suspects = options, routes, rule, suspects
        self._overran: set[str] = set()
        """The servers that may still be busy with a call of this episode's that was cut off."""
        self.running: RunningServers | None = None
        self.connections: dict[str, McpConnection] = {}

    def call(self, name: str, /, **arguments: Any) -> Any:
        """The text of any tool's result, whatever the access rules. The tool's error raises `ToolError`."""
        self._check_users_call(name, arguments)
        return _wait_unless_on_loop(self.run(name, arguments))

    def data(self, name: str, /, **arguments: Any) -> Any:
        """The structured content of a tool's result, or else its text read as JSON."""
        self._check_users_call(name, arguments)
        return _wait_unless_on_loop(self._data(name, arguments))

    def _check_users_call(self, name: str, arguments: dict[str, Any]) -> None:
        """These errors stop the run, so the model's own calls must never come here."""
        if name not in self._routes:
            raise SetupError(f"The MCP servers have no tool {name!r}.{did_you_mean(name, self._routes)}")
        if missing := [each for each in self._routes[name].required if each not in arguments]:
            raise SetupError(f"A call of {name} needs the argument {missing[0]!r}, and has only {list(arguments)}.")

    async def run(self, name: str, arguments: dict[str, Any]) -> str:
        return _text_of(await self._result(name, arguments))

    async def _data(self, name: str, arguments: dict[str, Any]) -> Any:
        result = await self._result(name, arguments)
        if (structured := result.get("structuredContent")) is not None:
            return structured
        try:
            return json.loads(text := _text_of(result))
        except (ValueError, RecursionError):  # The model may have written what the tool reads.
            raise ToolError(f"The result of {name} is not JSON: {text!r:.200}") from None

    async def _result(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        assert self.running is not None
        route = self._routes[name]
        try:
            result = await self._send(route, self._with_real_paths(arguments) if route.takes_real_paths else arguments)
            if not result.get("isError"):
                return dict(map_texts(self.running.as_shown, result))
            message = _text_of(result)
        except ToolError as error:
            message = str(error)
        self._rule.check_message(message)
        raise ToolError(self.running.as_shown(message))

    async def _send(self, route: Route, arguments: dict[str, Any]) -> dict[str, Any]:
        assert self.running is not None
        connection = self.connections[route.server]
        # Nothing but this episode's calls can have broken a server that was started for it.
        is_own = route.server in self.running.connections and connection.is_program
        try:
            await self._check_free(route.server)
            return await connection.call(route.name, arguments)
        except asyncio.CancelledError:
            self._overran.add(route.server)
            self._suspects.update([] if is_own else [route.server])
            raise
        except WorldError as error:
            raise CrashError(str(error), "server_died") if is_own else error from None

    async def _check_free(self, server: str) -> None:
        """Any call that was running may have blocked a server. One that was not yet sent cannot have."""
        if server not in self._overran | self._suspects:
            return
        with deadline.paused():
            is_free = await self.connections[server].answers()
        if not is_free and server in self._overran:
            raise ToolError("The server is still busy with the call that ran out of time.")
        if not is_free:
            raise WorldError(f"the MCP server {server!r} is stuck in another episode's call", "server_busy")
        self._overran.discard(server)
        self._suspects.discard(server)

    def _with_real_paths(self, value: Any, name: str = "") -> Any:
        """Only an argument with the name of a path is changed. Any other may be content, which must stay as it is."""
        assert self.running is not None
        if isinstance(value, dict):
            return {key: self._with_real_paths(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_real_paths(item, name) for item in value]
        is_path = isinstance(value, str) and self._options.path_arguments.search(name)
        return self.running.as_meant(value) if is_path else value

    def reset(self, task: Task) -> Any:
        return self._options.setup and self._options.setup(self)

    def score(self, reply: str) -> Any:
        """A call of the score's can fail through what the model did, such as deleting a file. That is a loss."""
        try:
            value = NO_SCORE if self._options.score is None else self._options.score(self, reply)
        except ToolError as error:
            return self._refused(error)
        return self._zero_if_refused(value) if inspect.isawaitable(value) else value

    async def _zero_if_refused(self, score: Any) -> Any:
        try:
            return await score
        except ToolError as error:
            return self._refused(error)

    def _refused(self, error: ToolError) -> Score:
        warnings.warn(
            "A call that `score` made has failed, so its rollout earns 0. If the model did not cause that, mend "
            "`score`. The traces give the error as the score's `reason`.",
            stacklevel=1,
        )
        self._context.incomplete = True
        return Score(0.0, metrics={"score_call_failed": 1}, reason=f"A call of the score's failed: {error}")

    def expert(self, rng: Any) -> Any:
        return self._options.expert and self._options.expert(self, rng)

    async def close(self) -> None:
        if self.running is not None:
            await self.running.stop()


def _wait_unless_on_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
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
