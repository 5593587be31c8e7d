"""Reads the text of one model turn: what is reasoning, what is a call, and what is said to the user."""

import re
from dataclasses import dataclass
from typing import Any

from agentenv_trl.core.content import trim_reply
from agentenv_trl.core.episode import Action
from agentenv_trl.core.outcome import Ending

STOP = "</tool_call>"
_TAG = re.compile(r"</?think>|</?tool_call>")
_DONE = re.compile(r"<done>", re.IGNORECASE)
_BARE_CALL = re.compile(r'\s*\{\s*"name"\s*:.*"(?:parameters|arguments)"', re.DOTALL)
# How a call opens in the formats that have no `<tool_call>`: those of Gemma, LFM, DeepSeek, Mistral and gpt-oss.
_OTHER_CALL = re.compile(
    r"<\|tool_call(?:_start\|)?>|<\uff5ctool\u2581calls?\u2581begin\uff5c>|\[TOOL_CALLS\]"
    r"|^ ?to=functions|(?:<\|start\|>assistant|<\|channel\|>\w+) to="
)
_OTHER_REASONING = re.compile(r"<\|channel>.*?(?:<channel\|>|$)", re.DOTALL)
_HARMONY_REASONING = re.compile(r"^<\|channel\|>analysis.*?(?:<\|end\|>|$)", re.DOTALL)
_MAX_NESTING = 100  # Whoever logs or copies a message recurses through it.


@dataclass(frozen=True, slots=True)
class TurnText:
    said: str
    """The text outside reasoning and calls."""
    closed_calls: int
    """How often `</tool_call>` stands outside reasoning."""
    inside: str | None
    """`think` or `tool_call`, if the text ends inside one."""

    @property
    def done(self) -> bool:
        return _DONE.search(self.said) is not None

    @property
    def reply(self) -> str:
        return trim_reply(_DONE.sub("", self.said))

    @property
    def tried_a_call(self) -> bool:
        return self.closed_calls > 0 or self.inside == "tool_call"

    @property
    def tried_another_format(self) -> bool:
        return bool(_BARE_CALL.match(self.said) or _OTHER_CALL.search(_OTHER_REASONING.sub("", self.said)))


def read_turn(text: str, thinking: bool = False) -> TurnText:
    """With `thinking`, the prompt has already opened `<think>`. Tags inside a call or reasoning are data."""
    inside = "think" if thinking else None
    said, position, closed_calls = [], 0, 0
    for match in _TAG.finditer(text):
        tag = match[0]
        if inside is None:
            said.append(text[position : match.start()])
        position = match.end()
        if inside == "think":
            inside = None if tag == "</think>" else inside
        elif tag == STOP:
            inside, closed_calls = None, closed_calls + 1
        elif inside is None and tag == "</think>":  # A model may reason without the opening tag.
            said.clear()
        elif inside is None:
            inside = tag.strip("<>")
    if inside is None:
        said.append(text[position:])
    return TurnText("".join(said), closed_calls, inside)


def after_reasoning(text: str, thinking: bool) -> str:
    """A turn as it was written, less its reasoning: in `<think>`, or in a channel of Gemma's or gpt-oss's."""
    if read_turn(text, thinking).inside == "think":
        return ""
    return _HARMONY_REASONING.sub("", _OTHER_REASONING.sub("", text.split("</think>", 1)[-1])).lstrip()


def is_too_deep(value: Any, limit: int = _MAX_NESTING) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return limit < 0 or any(is_too_deep(item, limit - 1) for item in items)


def action_of(
    message: dict[str, Any], written: TurnText, *, complete: bool = True, has_call_tags: bool = True
) -> Action:
    """What a model's message asks for. It is not `complete` if the token budget cut it short.

    `written` reads the turn as it was sampled, since a parser may drop a call that it cannot read.
    """
    reading = written if has_call_tags else read_turn(message["content"])
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    if not calls:
        tried = reading.tried_a_call or (not has_call_tags and written.tried_another_format)
        ending = Ending.MALFORMED if tried else Ending.DONE if reading.done else None
        return Action(message, reply="" if tried else reading.reply, ending=ending if complete else Ending.TOKEN_BUDGET)
    # A parser also returns a call that was cut short, which must not run.
    whole = reading.closed_calls if has_call_tags else len(calls) - (not complete)
    if whole < len(calls):
        return Action(message, calls[:whole], ending=Ending.MALFORMED if complete else Ending.TOKEN_BUDGET)
    return Action(message, calls, reading.reply, Ending.DONE) if reading.done else Action(message, calls)
