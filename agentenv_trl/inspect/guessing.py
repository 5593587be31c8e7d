"""Makes up calls, for the random policy and for checks.

An argument is a word from the screen, a small number or a value that the schema names, if its schema allows one. Those
are the likeliest to be legal moves. Any other argument, such as a date or a list, comes from hypothesis-jsonschema.
"""

import asyncio
import contextlib
import json
import random
import re
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator

from agentenv_trl.chat.requests import ChatRequest, Reply
from agentenv_trl.chat.schemas import as_parameters
from agentenv_trl.chat.tokens import Tools
from agentenv_trl.core.content import Messages, ToolCall, as_text, assistant_message
from agentenv_trl.core.episode import Action
from agentenv_trl.core.errors import logger
from agentenv_trl.core.outcome import Ending
from agentenv_trl.core.tools import END_TURN, Tool, Toolset
from agentenv_trl.inspect.schema_examples import FORMATS, WORD_SLOT, examples_of
from agentenv_trl.rollout.loop import Policy, calling

_WORD = re.compile(r"\[[^\[\]\n]{1,24}\]|\w{1,24}")  # Text games show their moves in brackets.
_SLOT = re.compile(rf'"{WORD_SLOT}\d+"')
# To a shell, `yes` in lower case is a command that never ends.
_PLAIN_WORDS = ("up", "down", "left", "Yes", "no", "1", "apple", "house", "stone", "crane", "light", "garden")
_MAX_WORDS = 2000
_TRIES_FOR_A_WORD = 20
_EDGES: list[Any] = [
    *("", " ", "0", "-1", "1.5", "'", '"', "%s {0}", "\n", "\x00", "\u00e9\u6f22\U0001f600", "a" * 2000),
    *(0, -1, 1, 100, -100_000, 100_000, 0.5, 1e-9, True, False, None, [], {}),
]
_making_examples = threading.Lock()


class _Parameter:
    """What one parameter of a tool can be given."""

    def __init__(self, schema: Any, is_required: bool) -> None:
        self.schema, self.is_required = schema, is_required
        self.takes_word = lru_cache(_MAX_WORDS)(surely_fits := _validator(schema, in_doubt=False))
        self.may_fit = _validator(schema, in_doubt=True)
        self.edges = [*_EDGES, *_named_values(schema, steps=0)]
        # If nonsense of some length fits, words may. The nonsense is also the last resort where none of them does.
        self.fillers = [text for length in range(1, 25) if surely_fits(text := "q" * length)]
        candidates = {repr(value): value for value in [*range(10), True, False, *_named_values(schema, steps=100)]}
        self.values = [value for value in candidates.values() if value is not None and surely_fits(value)]
        self.is_plain = bool(self.fillers or self.values)
        if self.is_plain and surely_fits(None):
            self.values.append(None)
        self.examples: list[str] = []


def _validator(schema: Any, in_doubt: bool) -> Callable[[Any], bool]:
    """Whether a value fits. It follows no reference and tries no pattern, since a server's may never end."""

    def without_doubts(node: dict[str, Any]) -> Any:
        has_doubt = any(isinstance(node.get(key), str) for key in ("$ref", "$dynamicRef", "pattern"))
        return in_doubt if has_doubt or node.get("format") in FORMATS or "patternProperties" in node else node

    validator = Draft202012Validator(json.loads(json.dumps(schema), object_hook=without_doubts))

    def fits(value: Any) -> bool:
        try:
            return validator.is_valid(value)
        except Exception:  # The schema is not valid, which the check `schemas` reports.
            return in_doubt

    return fits


def _named_values(node: Any, steps: int) -> list[Any]:
    """The choices, examples and bounds anywhere in a schema, and `steps` numbers between each pair of bounds."""
    if isinstance(node, list):
        return [value for item in node for value in _named_values(item, steps)]
    if not isinstance(node, dict):
        return []
    values = [node[key] for key in ("const", "minimum", "maximum") if key in node]
    values += [value for key in ("enum", "examples") if isinstance(node.get(key), list) for value in node[key]]
    with contextlib.suppress(KeyError, TypeError, ValueError, ArithmeticError):
        low, high = node["minimum"], node["maximum"]
        digits = 3 if node["type"] == "number" else None
        values += [round(low + (high - low) * step / steps, digits) for step in range(steps)]
    return values + _named_values(list(node.values()), steps)


@lru_cache(256)
def _parameters_of(schemas: str) -> dict[str, dict[str, _Parameter]]:
    """Each tool's parameters by name. `schemas` is JSON text, since an agent sends its tools anew with each request."""
    roots = json.loads(schemas)
    tools: dict[str, dict[str, _Parameter]] = {name: {} for name in roots}
    for name, root in roots.items():
        with contextlib.suppress(AttributeError, TypeError, RecursionError):  # An invalid schema gets no arguments.
            required = root.get("required", ())
            tools[name] = {key: _Parameter(each, key in required) for key, each in root.get("properties", {}).items()}
    others = [(name, key, each) for name in tools for key, each in tools[name].items() if not each.is_plain]
    made = examples_of([(each.schema, roots[name]) for name, _, each in others])
    for (name, key, parameter), examples in zip(others, made, strict=True):
        parameter.examples = examples
        if not examples:
            logger.warning("No value was found for the argument %r of %r, so made-up calls leave it out.", key, name)
    return tools


class Guesser:
    """Makes up calls to a toolset. The first guesser for a toolset may take a second or two to make."""

    def __init__(self, tools: Toolset, rng: random.Random) -> None:
        with _making_examples:
            self._parameters = _parameters_of(json.dumps({name: tool.parameters for name, tool in tools.items()}))
        self._rng = rng
        self._words: dict[str, None] = {}
        self.names = [name for name in tools if name != END_TURN] or list(tools)

    def read(self, text: str) -> None:
        if len(self._words) < _MAX_WORDS:
            self._words.update(dict.fromkeys(_WORD.findall(text)[-_MAX_WORDS:]))

    def word(self) -> str:
        words = list(self._words)
        moves = [word for word in words if word.startswith("[")]
        # A prompt's `[guess]` is as often a pattern as an example.
        pools = [words, words, _PLAIN_WORDS, moves, [f"[{word}]" for word in _PLAIN_WORDS if moves]]
        return self._rng.choice(self._rng.choice([pool for pool in pools if pool]))

    def call(self, name: str | None = None) -> ToolCall:
        name = name or self._rng.choice(self.names)
        return name, {
            key: self._value(parameter)
            for key, parameter in self._parameters[name].items()
            if (parameter.is_plain or parameter.examples) and (parameter.is_required or self._rng.random() < 0.5)
        }

    def edge_calls(self, name: str, usual: dict[str, Any]) -> Iterator[ToolCall]:
        """`usual`, with one value at a time replaced by one that authors tend to forget."""
        for key, parameter in self._parameters[name].items():
            # The longest example is the likeliest to hold the optional parts.
            longest = self._with_words(max(parameter.examples, key=len, default="null"))
            values = [*_variations(usual.get(key), parameter.edges), *_variations(longest, parameter.edges)]
            distinct = {repr(value): value for value in values}.values()
            yield from ((name, usual | {key: value}) for value in distinct if parameter.may_fit(value))

    def _value(self, parameter: _Parameter) -> Any:
        if not parameter.is_plain:
            return self._with_words(self._rng.choice(parameter.examples))
        if parameter.values and (not parameter.fillers or self._rng.random() < 0.5):
            return self._rng.choice(parameter.values)
        words = (self.word() for _ in range(_TRIES_FOR_A_WORD))
        return next(filter(parameter.takes_word, words), parameter.fillers[0])

    def _with_words(self, example: str) -> Any:
        return json.loads(_SLOT.sub(lambda _: json.dumps(self.word()), example))


def _variations(value: Any, edges: list[Any]) -> Iterator[Any]:
    """Each edge in place of the value, and in place of each part of it. The first item of a list stands for all."""
    yield from edges
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: other} for other in _variations(part, edges))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in _variations(value[0], edges))


class RandomPolicy(Policy):
    """Makes up `calls` calls from the words that it has been shown, and then a last reply."""

    def __init__(self, tools: Toolset, rng: random.Random, calls: int) -> None:
        self._tools, self._rng, self._calls_left = tools, rng, calls
        self._guesser: Guesser | None = None

    async def act(self, messages: Messages, tools: Tools) -> Action:
        return await self._act_after(messages[-1:])

    async def answer(self, request: ChatRequest) -> Reply:
        functions = (tool["function"] for tool in request.tools)
        self._tools = Toolset(Tool(each["name"], "", each.get("parameters") or {}, print) for each in functions)
        self._guesser = None
        message, schema = (await self._act_after(request.messages)).message or {}, request.client.reply_schema
        if schema is None or "tool_calls" in message:
            return Reply(message)
        as_tool = Toolset([Tool("reply", "", as_parameters(schema), print)])
        _, values = (await asyncio.to_thread(Guesser, as_tool, self._rng)).call()
        return Reply(assistant_message(json.dumps(values)))

    async def _act_after(self, unread: Messages) -> Action:
        if self._guesser is None:  # Other episodes play on while this one waits for examples.
            self._guesser = await asyncio.to_thread(Guesser, self._tools, self._rng)
        for message in unread:
            self._guesser.read(as_text(message["content"]))
        if self._calls_left and self._tools:
            self._calls_left -= 1
            return calling(self._guesser.call(self._rng.choice(list(self._tools))))
        reply = self._guesser.word()
        return Action(assistant_message(reply), reply=reply, ending=Ending.REPLY)
