"""Calls made up from a tool's schema and the words on the screen, for the random policy and for checks."""

import contextlib
import math
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

from agentenv_trl.chat.requests import ChatRequest, Reply
from agentenv_trl.chat.tokens import Tools
from agentenv_trl.core.content import Messages, ToolCall, as_text, assistant_message
from agentenv_trl.core.episode import Action
from agentenv_trl.core.outcome import Ending
from agentenv_trl.core.tools import END_TURN, Tool, Toolset
from agentenv_trl.rollout.loop import Policy, calling

Schema = Mapping[str, Any]

_WORD = re.compile(r"\[[^\[\]\n]{1,24}\]|\w{1,24}")  # text games show their moves in brackets
_PLAIN_WORDS = ("up", "down", "left", "yes", "no", "1", "apple", "house", "stone", "crane", "light", "garden")
_MAX_WORDS = 2000
_MAX_DEPTH = 5
_MAX_ITEMS = 100
_BAD_SCHEMA = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RecursionError)
_EDGES: dict[str, list[Any]] = {
    "string": ["", " ", "0", "-1", "1.5", "'", '"', "%s {0}", "\n", "\x00", "\u00e9\u6f22\U0001f600", "a" * 2000],
    "integer": [0, -1, 1, 100, -100_000, 100_000],
    "number": [0, -1, 0.5, 1e-9, -1e5, 1e5],
    "boolean": [True, False],
    "null": [None],
    "array": [[]],
    "object": [{}],
}


class Guesser:
    """Its arguments follow the schema as far as it knows the keywords. The rest come back as mistakes."""

    def __init__(self, tools: Toolset, rng: random.Random) -> None:
        self._tools, self._rng = tools, rng
        self._words: dict[str, None] = {}
        self._root: Schema = {}
        self.names = [name for name in tools if name != END_TURN] or list(tools)

    def read(self, text: str) -> None:
        if len(self._words) < _MAX_WORDS:
            self._words.update(dict.fromkeys(_WORD.findall(text)[-_MAX_WORDS:]))

    def call(self, name: str | None = None) -> ToolCall:
        name = name or self._rng.choice(self.names)
        self._root = self._tools[name].parameters
        with contextlib.suppress(*_BAD_SCHEMA):
            return name, self._object(self._root, 0)
        return name, {}

    def edge_calls(self, name: str, usual: dict[str, Any]) -> Iterator[ToolCall]:
        """`usual`, with one value at a time replaced by one that authors tend to forget."""
        self._root = self._tools[name].parameters
        with contextlib.suppress(*_BAD_SCHEMA):
            yield from ((name, edge) for edge in self._edges(self._root, usual, 0) if isinstance(edge, dict))

    def _edges(self, node: Any, usual: Any, depth: int) -> Iterator[Any]:
        for schema in self._options(node) if depth < _MAX_DEPTH else ():
            kind = _kind(schema)
            yield from schema.get("enum") or _EDGES.get(kind, ())
            yield from (schema[bound] for bound in ("minimum", "maximum") if bound in schema)
            if kind == "object":
                base = usual if isinstance(usual, dict) else self._object(schema, depth)
                for key, child in schema.get("properties", {}).items():
                    yield from ({**base, key: value} for value in self._edges(child, base.get(key), depth + 1))
            elif kind == "array":
                items = usual if isinstance(usual, list) and usual else self._array(schema, depth)
                first = (schema.get("prefixItems") or [schema.get("items")])[0]
                yield from ([value, *items[1:]] for value in self._edges(first, next(iter(items), None), depth + 1))

    def _options(self, node: Any) -> list[Schema]:
        """The plain schemas that a union, or a reference, stands for."""
        schema = node if isinstance(node, Mapping) else {}
        members = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if members:
            return [option for member in members for option in self._options(member)]
        if "$ref" in schema:
            return [self._root.get("$defs", {}).get(str(schema["$ref"]).rpartition("/")[2], {})]
        if isinstance(schema.get("type"), list):
            return [{**schema, "type": kind} for kind in schema["type"]]
        return [{**schema, "enum": [schema["const"]]} if "const" in schema else schema]

    def _value(self, node: Any, depth: int) -> Any:
        schema = self._rng.choice(self._options(node))
        if choices := schema.get("enum") or (self._rng.random() < 0.5 and schema.get("examples")):
            return self._rng.choice(choices)
        match _kind(schema):
            case "object":
                return self._object(schema, depth)
            case "array":
                return self._array(schema, depth)
            case "integer" | "number":
                return self._number(schema)
            case "boolean":
                return self._rng.random() < 0.5
            case "null":
                return None
        return self.word().ljust(min(schema.get("minLength", 0), 10_000), "a")[: schema.get("maxLength")]

    def _object(self, schema: Schema, depth: int) -> dict[str, Any]:
        required = schema.get("required", ())
        return {
            key: self._value(child, depth + 1)
            for key, child in schema.get("properties", {}).items()
            if (key in required and depth < 2 * _MAX_DEPTH) or (depth < _MAX_DEPTH and self._rng.random() < 0.5)
        }

    def _array(self, schema: Schema, depth: int) -> list[Any]:
        count = min(max(self._rng.randint(1, 3), schema.get("minItems", 0)), schema.get("maxItems", _MAX_ITEMS))
        items = schema.get("prefixItems") or [schema.get("items")] * count
        return [self._value(item, depth + 1) for item in items] if depth < _MAX_DEPTH else []

    def _number(self, schema: Schema) -> float:
        whole = _kind(schema) == "integer"
        low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + whole)
        high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - whole)
        low = min(0, high - 9) if low == -math.inf else low
        high = max(low, 0) + 9 if high == math.inf else max(high, low)
        if not whole:
            return round(self._rng.uniform(low, high), 3)
        value = self._rng.randint(math.ceil(low), max(math.ceil(low), math.floor(high)))
        return int(value - value % schema.get("multipleOf", 1))

    def word(self) -> str:
        words = list(self._words)
        moves = [word for word in words if word.startswith("[")]
        # A prompt's `[guess]` is as often a pattern as an example.
        pools = [words, words, _PLAIN_WORDS, moves, [f"[{word}]" for word in _PLAIN_WORDS if moves]]
        return self._rng.choice(self._rng.choice([pool for pool in pools if pool]))


class RandomPolicy(Policy):
    """Makes up `calls` calls from the words that it has been shown, and then a last reply."""

    def __init__(self, tools: Toolset, rng: random.Random, calls: int) -> None:
        self._guesser, self._names, self._rng = Guesser(tools, rng), list(tools), rng
        self._calls_left = calls

    async def act(self, messages: Messages, tools: Tools) -> Action:
        self._guesser.read(as_text(messages[-1]["content"]))
        if self._calls_left and self._names:
            self._calls_left -= 1
            return calling(self._guesser.call(self._rng.choice(self._names)))
        reply = self._guesser.word()
        return Action(assistant_message(reply), reply=reply, ending=Ending.REPLY)

    async def answer(self, request: ChatRequest) -> Reply:
        functions = (tool["function"] for tool in request.tools)
        tools = Toolset(Tool(each["name"], "", each.get("parameters") or {}, print) for each in functions)
        self._guesser, self._names = Guesser(tools, self._rng), list(tools)
        for message in request.messages:
            self._guesser.read(message["content"])
        return Reply((await self.act(request.messages, request.tools)).message or {})


def _kind(schema: Schema) -> str:
    return str(schema.get("type") or ("object" if "properties" in schema else "string"))
