"""Reads one chat completion as a turn, whether or not the server parsed its calls."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from agentenv_trl.chat.requests import ClientMessage, call_id
from agentenv_trl.chat.turns import STOP, TurnText, is_too_deep, read_turn
from agentenv_trl.core.content import Messages, ToolCall, assistant_message, defuse
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import map_texts

_START = "<tool_call>"
_ENDS_A_CALL = re.compile(re.escape(STOP))
_CHARS_PER_TOKEN = 4
_REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_details", "thinking", "summary", "text")
_JSON_CALLS = {"start_anchor": "\0", "fields": {"tool_calls": {"content": "json"}}}


@dataclass(frozen=True)
class ServedTurn:
    text: str
    reasoning: str
    calls: list[ToolCall]
    thoughts: list[Any]
    """The parts of its content that are not text."""
    extras: dict[str, Any]
    """The server's own fields of the message, such as `reasoning_details`."""
    call_extras: list[dict[str, Any]]
    """The server's own fields of each call, such as its id and a thought signature."""
    turn_text: TurnText
    cut: bool
    """Whether it ran into `max_tokens`."""
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, response: dict[str, Any], request: dict[str, Any], one_call: bool, reads_calls: bool) -> Self:
        try:
            return cls._read(response, request, one_call, reads_calls)
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise SetupError(f"The server's answer is no chat completion: {response!r:.300}") from error

    @classmethod
    def _read(cls, response: dict[str, Any], request: dict[str, Any], one_call: bool, reads_calls: bool) -> Self:
        choice = response["choices"][0]
        message, cut = choice["message"], choice.get("finish_reason") == "length"
        text, thoughts = read_content(message.get("content"))
        extras = _extras(message, ("role", "content", "tool_calls", "function_call"))
        parsed = (message.get("tool_calls") or [])[: 1 if one_call else None]
        if cut:  # A server's parser may also return a call that was cut short.
            text += _START * bool(parsed)
            parsed = parsed[:-1]
        # Servers leave out the stop string. vLLM also says whether there was one.
        may_have_stopped = not cut and STOP in request.get("stop", ()) and choice.get("stop_reason", STOP)
        if may_have_stopped and read_turn(text).inside == "tool_call":
            text += STOP
        said, calls = _written_calls(text, one_call) if reads_calls and not parsed else (text, _parsed_calls(parsed))
        calls = _typed(calls, request.get("tools"))
        if not (parsed or calls):
            said = text
        elif not calls:
            said = text + "".join(f"{_START}\n{json.dumps(call['function'])}\n{STOP}" for call in parsed)
        usage = response.get("usage") or {}
        return cls(
            said,
            _reasoning_in(extras) or _reasoning_in(thoughts),
            calls,
            thoughts,
            extras,
            [_extras(call, ("type", "function", "index")) for call in parsed] or [{} for _ in calls],
            read_turn(said),
            cut and not calls,
            int(usage.get("prompt_tokens") or estimated_tokens(request["messages"])),
            int(usage.get("completion_tokens") or estimated_tokens(message)),
        )

    @property
    def stopped_while_thinking(self) -> bool:
        """A call that is only drafted also ends on the stop string."""
        silent = bool(self.reasoning) and not self.text.strip()
        return not (self.cut or self.calls) and (silent or self.turn_text.inside == "think")

    @property
    def message(self) -> dict[str, Any]:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return assistant_message(self.text, self.calls) | reasoning

    def for_server(self, following: Messages, turn: int) -> Messages:
        """This answer and the messages that followed it, in the form that the server wants them back."""
        if not self.calls:
            return [self.restored(assistant_message(self.text)), *following]
        calls = []
        for index, (name, values) in enumerate(self.calls):
            # Templates take nothing but an object. The result tells the model of its mistake.
            arguments = json.dumps(values if isinstance(values, dict) else {}, ensure_ascii=False)
            function = {"name": _encodable(name), "arguments": _encodable(arguments)}
            calls.append({"id": call_id(turn, index), "type": "function", "function": function})
        message = self.restored(assistant_message(self.text) | {"tool_calls": calls})
        pairs = zip(message["tool_calls"], following, strict=True)
        return [
            message,
            *({"role": "tool", "tool_call_id": call["id"], "content": result["content"]} for call, result in pairs),
        ]

    def restored(self, message: dict[str, Any]) -> dict[str, Any]:
        """This turn's message with all that the server added to it. Gemini refuses a call without its signature."""
        content = message["content"]
        if self.thoughts:
            content = [*self.thoughts, *([{"type": "text", "text": content}] if content else [])]
        restored = {"role": "assistant", "content": content, **self.extras}
        if self.calls:
            pairs = zip(message["tool_calls"], self.call_extras, strict=True)
            restored["tool_calls"] = [call | extras | {"id": extras.get("id") or call["id"]} for call, extras in pairs]
        return restored


class ServedTurns:
    """An episode's turns. An agent sends them back without the server's own fields, which it never gets."""

    def __init__(self) -> None:
        self._turns: dict[str, list[ServedTurn]] = {}
        self._read: dict[int, tuple[ClientMessage, dict[str, Any], str]] = {}
        """By its `id`, each message that the agent has sent, with its safe form and its gist."""

    def add(self, turn: ServedTurn) -> None:
        self._turns.setdefault(_gist(turn.text, turn.calls), []).append(turn)

    def restored(self, given: Sequence[ClientMessage]) -> Messages:
        """An agent's history for the server. Turns that say the same are told apart by their order."""
        messages: Messages = []
        seen, ids = Counter[str](), dict[str, str]()
        for each in given:
            if id(each) not in self._read:
                safe = map_texts(defuse, each.model_dump(exclude_none=True) | {"content": each.content})
                self._read[id(each)] = each, safe, _gist(each.content, each.calls)
            _, message, gist = self._read[id(each)]
            if each.role == "assistant" and seen[gist] < len(self._turns.get(gist, ())):
                message = self._turns[gist][seen[gist]].restored(message)
                seen[gist] += 1
            for call, sent in zip(each.tool_calls or (), message.get("tool_calls", ()), strict=True):
                ids[call.id] = sent["id"]
            if each.tool_call_id in ids:
                message = message | {"tool_call_id": ids[each.tool_call_id]}
            messages.append(message)
        return messages


def estimated_tokens(value: Any) -> int:
    return len(json.dumps(value)) // _CHARS_PER_TOKEN


def _gist(text: str, calls: list[ToolCall]) -> str:
    """Some agents keep only the calls of a turn that has any."""
    return json.dumps(calls or text.strip(), sort_keys=True)


def read_content(content: Any) -> tuple[str, list[Any]]:
    """The text of a server's message, and its other parts. Those hold reasoning, which is never taken for the reply."""
    text, thoughts = "", []
    for part in content if isinstance(content, list) else [content or ""]:
        match part:
            case str(said) | {"type": "text" | "output_text", "text": str(said)}:
                text += said
            case {"type": str()}:
                thoughts.append(part)
            case _:
                raise ValueError(f"its content is neither text nor a list of parts: {content!r:.200}")
    return _encodable(text), map_texts(_encodable, thoughts)


def _reasoning_in(value: Any) -> str:
    """Each provider nests the words in its own way. Where two fields hold them, the second is a copy."""
    if isinstance(value, dict):
        return next(filter(None, (_reasoning_in(value.get(key)) for key in _REASONING_KEYS)), "")
    if isinstance(value, list):
        return "".join(map(_reasoning_in, value))
    return value if isinstance(value, str) else ""


def _extras(fields: dict[str, Any], standard: tuple[str, ...]) -> dict[str, Any]:
    """Servers fill unused fields with nothing, and a strict one does not take those back."""
    extras = {key: value for key, value in fields.items() if key not in standard and value not in (None, [], {})}
    return dict(map_texts(_encodable, extras))


def _typed(calls: list[ToolCall], tools: Any) -> list[ToolCall]:
    """Read the arguments by their schemas, with the parser that training uses: `"[1, 2]"` becomes a list.

    As in training, calls that are nested too deeply are malformed, and none is returned.
    """
    from transformers.utils.chat_parsing import parse_response

    try:
        written = json.dumps(assistant_message(calls=calls).get("tool_calls", []))
        message = parse_response(written, _JSON_CALLS, prefix="", tools=tools)
    except RecursionError:
        return []
    parsed = [] if is_too_deep(message) else message.get("tool_calls", [])
    return [(call["function"]["name"], call["function"]["arguments"]) for call in parsed]


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _parsed_calls(parsed: list[dict[str, Any]]) -> list[ToolCall]:
    """None at all if one is malformed, as in TRL."""
    calls = []
    for function in (call["function"] for call in parsed):
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return []
        calls.append((str(function["name"]), {} if arguments is None else arguments))
    return calls


def _written_calls(text: str, one_call: bool) -> tuple[str, list[ToolCall]]:
    """JSON calls that the server left in the text, and the text without them."""
    calls: list[ToolCall] = []
    rest, position = "", 0
    for match in _ENDS_A_CALL.finditer(text):
        if read_turn(text[: match.end()]).closed_calls == len(calls):
            continue  # This is a draft in the reasoning.
        before, _, body = text[position : match.start()].rpartition(_START)
        try:
            call = json.loads(body)
        except (ValueError, RecursionError):
            call = None
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return text, []
        calls.append((call["name"], {} if call.get("arguments") is None else call["arguments"]))
        rest, position = rest + before, match.end()
        if one_call:
            return rest.rstrip(), calls
    return (rest + text[position:]).rstrip() if calls else text, calls
