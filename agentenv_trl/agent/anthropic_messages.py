"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from agentenv_trl.agent.endpoint import (
    Answer,
    Api,
    Json,
    add_to_turn,
    named_event,
    recalled,
    response_format,
    tool_call,
)
from agentenv_trl.chat.requests import (
    MODEL,
    ClientMessage,
    ClientRequest,
    RequestError,
    require_plain,
    unsupported,
    validated,
)

_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],), "container": (), "compaction": ()}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_NO_OBJECT = "INVALID_ARGUMENTS"
"""A call's `input` must be an object, so whatever else the model wrote travels under this key."""
_SIGNATURE = "unsigned"
"""Clients drop reasoning that has no signature, or send it back as text."""


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class _Thread(BaseModel):
    previous_message_id: str | None = None


class _Request(BaseModel):
    messages: list[_Message]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    thread: _Thread | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None


class AnthropicMessages(Api):
    path = "/v1/messages"
    counting_path = "/v1/messages/count_tokens"

    def __init__(self) -> None:
        self._threads: dict[str, tuple[list[ClientMessage], list[Json]]] = {}
        """By a reply's id, a thread's messages and tools. The client's tool runner sends them only once."""

    def read(self, fields: Any) -> Json:
        request = validated(_Request, fields)
        require_plain(fields, _PLAIN_VALUES)
        messages: list[Json] = []
        if request.system:
            _add_message(messages, _Message(role="system", content=request.system))
        for message in request.messages:
            _add_message(messages, message)
        previous = request.thread.previous_message_id if request.thread else None
        earlier, tools = recalled(self._threads, previous, "thread") if previous else ([], [])
        choice, form = request.tool_choice or {}, (request.output_config or {}).get("format") or request.output_format
        return {name: fields.get(name) for name in ("model", "max_tokens", "stream")} | {
            "messages": [*earlier, *messages],
            "tools": [_tool(tool) for tool in request.tools or ()] or tools,
            "tool_choice": _tool_choice(choice),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "stop": fields.get("stop_sequences"),
            "response_format": response_format(form),
        }

    def require_answerable(self, request: ClientRequest) -> None:
        if request.messages[-1].role == "assistant":
            raise unsupported("a last message of the assistant's, which the reply would have to continue", "messages")

    def write(self, answer: Answer, request: ClientRequest, fields: Json) -> Json:
        blocks: list[Json] = []
        # An agent that did not ask for reasoning may well take the first block for the text.
        if answer.reasoning and (fields.get("thinking") or {}).get("type") not in (None, "disabled"):
            blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": _SIGNATURE})
        if answer.text or not answer.calls:
            blocks.append({"type": "text", "text": answer.text})
        for call in answer.calls:
            is_object = isinstance(call.arguments, dict) and list(call.arguments) != [_NO_OBJECT]
            arguments = call.arguments if is_object else {_NO_OBJECT: call.arguments}
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        reasons = {"max_tokens": answer.is_cut, "tool_use": answer.calls, "stop_sequence": answer.stop_string}
        reason = next((reason for reason, applies in reasons.items() if applies), "end_turn")
        if fields.get("thread"):
            self._threads[f"msg_{answer.id}"] = (
                [*request.messages, ClientMessage(**answer.message)],
                request.tools or [],
            )
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": blocks,
            "stop_reason": reason,
            "stop_sequence": answer.stop_string if reason == "stop_sequence" else None,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
        }

    def events(self, whole: Json, request: ClientRequest) -> Iterator[str]:
        end = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        start: Json = whole | dict.fromkeys(end) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        yield named_event({"type": "message_start", "message": start})
        for index, block in enumerate(whole["content"]):
            empty, deltas = _in_pieces(block)
            yield named_event({"type": "content_block_start", "index": index, "content_block": block | empty})
            yield from (named_event({"type": "content_block_delta", "index": index, "delta": each}) for each in deltas)
            yield named_event({"type": "content_block_stop", "index": index})
        yield named_event({"type": "message_delta", "delta": end, "usage": whole["usage"]})
        yield named_event({"type": "message_stop"})

    @staticmethod
    def error(error: RequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _add_message(messages: list[Json], message: _Message) -> None:
    """Each result becomes a message of its own, and the rest of a user's blocks follow them."""
    parts = []
    for block in [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content:
        match message.role, block:
            case "assistant", {"type": "text", "text": str(text)}:
                add_to_turn(messages, text)
            case "assistant", {"type": "thinking", "thinking": str(reasoning)}:
                add_to_turn(messages, reasoning=reasoning)
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case "assistant", {"type": "tool_use", "id": id, "name": name, "input": dict(given)}:
                arguments = given[_NO_OBJECT] if list(given) == [_NO_OBJECT] else given
                add_to_turn(messages, call=tool_call(id, name, json.dumps(arguments, ensure_ascii=False)))
            case "assistant", _:
                raise unsupported(f"the assistant's block {block!r:.80}", "messages")
            case "user", {"type": "tool_result", "tool_use_id": id}:
                content = list(map(_part, result)) if isinstance(result := block.get("content"), list) else result
                messages.append({"role": "tool", "tool_call_id": id, "content": content})
            case _:
                parts.append(_part(block))
    if parts:
        messages.append({"role": message.role, "content": parts})


def _part(block: Any) -> Any:
    """A text loses its `cache_control`, which clients move from one request to the next."""
    match block:
        case {"type": "text", "text": text} | {"type": "document", "source": {"type": "text", "data": text}}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}:
            return {"type": "image_url", "image_url": f"data:{kind};base64,{data}"}
        case {"type": "image"}:
            return {"type": "image_url"}
    return block


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"a tool of the type {tool['type']!r:.80}, which only Anthropic's models know", "tools")
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get("input_schema"),
    }
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> Any:
    if choice.get("type") == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    return _TOOL_CHOICES.get(str(choice.get("type")), choice or None)


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The fields with which a block starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = [name for name in block if name != "type"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
