"""Reads one chat completion as a turn, whether or not the server parsed its calls."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from agentenv_trl.chat.requests import call_id
from agentenv_trl.chat.turns import STOP, TurnText, is_too_deep, read_turn
from agentenv_trl.core.content import Messages, ToolCall, assistant_message
from agentenv_trl.core.errors import SetupError

_START = "<tool_call>"
_ENDS_A_CALL = re.compile(re.escape(STOP))
_CHARS_PER_TOKEN = 4
_JSON_CALLS = {"start_anchor": "\0", "fields": {"tool_calls": {"content": "json"}}}


@dataclass(frozen=True)
class ServedTurn:
    text: str
    reasoning: dict[str, str]
    """Under the key that the server used."""
    calls: list[ToolCall]
    ids: list[str | None]
    """The server's own, which it wants back with the results."""
    turn_text: TurnText
    cut: bool
    """Whether it ran into `max_tokens`."""
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, response: dict[str, Any], request: dict[str, Any], one_call: bool, reads_calls: bool) -> Self:
        try:
            return cls._read(response, request, one_call, reads_calls)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise SetupError(f"The server's answer is no chat completion: {response!r:.300}") from error

    @classmethod
    def _read(cls, response: dict[str, Any], request: dict[str, Any], one_call: bool, reads_calls: bool) -> Self:
        choice = response["choices"][0]
        message, cut = choice["message"], choice.get("finish_reason") == "length"
        text = _encodable(message.get("content") or "")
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
            {key: _encodable(message[key]) for key in ("reasoning", "reasoning_content") if message.get(key)},
            calls,
            [call.get("id") for call in parsed] or [None] * len(calls),
            read_turn(said),
            cut and not calls,
            int(usage.get("prompt_tokens") or len(json.dumps(request["messages"])) // _CHARS_PER_TOKEN),
            int(usage.get("completion_tokens") or len(json.dumps(message)) // _CHARS_PER_TOKEN),
        )

    @property
    def stopped_while_thinking(self) -> bool:
        """A call that is only drafted also ends on the stop string."""
        silent = bool(self.reasoning) and not self.text.strip()
        return not (self.cut or self.calls) and (silent or self.turn_text.inside == "think")

    @property
    def message(self) -> dict[str, Any]:
        reasoning = {"reasoning_content": max(self.reasoning.values())} if self.reasoning else {}
        return assistant_message(self.text, self.calls) | reasoning

    def for_server(self, following: Messages, turn: int) -> Messages:
        """This answer and the messages that followed it, in the form that the server wants them back."""
        if not self.calls:
            return [{"role": "assistant", "content": self.text, **self.reasoning}, *following]
        calls, results = [], []
        for index, ((name, values), given, result) in enumerate(zip(self.calls, self.ids, following, strict=True)):
            its_id = given or call_id(turn, index)
            # Templates take nothing but an object. The result tells the model of its mistake.
            arguments = json.dumps(values if isinstance(values, dict) else {}, ensure_ascii=False)
            function = {"name": _encodable(name), "arguments": _encodable(arguments)}
            calls.append({"id": its_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": its_id, "content": result["content"]})
        return [{"role": "assistant", "content": self.text, **self.reasoning, "tool_calls": calls}, *results]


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
