"""OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator

from agentenv_trl.agent.endpoint import (
    Answer,
    Api,
    Json,
    SentCall,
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
    require_plain,
    unsupported,
    validated,
)

_PLAIN_VALUES = {"background": (False,), "top_logprobs": (0,), "conversation": (), "prompt": ()}
_TEXT_ARGUMENT = "input"
"""A custom tool takes free text. Chat templates know only functions, so it is shown as one with this argument."""
# For each kind of item or part: the field that a stream fills, and the name of the events that fill it.
_STREAMED = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
    "output_text": ("text", "response.output_text"),
    "reasoning_text": ("text", "response.reasoning_text"),
}


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Request(BaseModel):
    input: Annotated[list[Json], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    text: Json | None = None


class _Tool(NamedTuple):
    given: Json
    namespace: str | None


class Responses(Api):
    path = "/v1/responses"
    counting_path = "/v1/responses/input_tokens"

    def __init__(self) -> None:
        self._histories: dict[str, list[ClientMessage]] = {}
        """By a response's id, the messages that `previous_response_id` stands for."""
        self._items: dict[str, Json] = {}
        self._custom_arguments: dict[tuple[str, str], str] = {}
        """By the id and the text of a custom tool's call, its arguments as the model wrote them."""

    def read(self, fields: Any) -> Json:
        request = validated(_Request, fields)
        require_plain(fields, _PLAIN_VALUES)
        messages: list[Json] = []
        for item in request.input:
            self._add_item(messages, item)
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        previous = request.previous_response_id
        earlier = recalled(self._histories, previous, "previous_response_id") if previous else []
        return {name: fields.get(name) for name in ("model", "parallel_tool_calls", "stream")} | {
            "messages": [*system, *earlier, *messages],
            "tools": [_function(name, tool.given) for name, tool in _tools_by_name(request.tools).items()],
            "tool_choice": _tool_choice(fields.get("tool_choice")),
            "max_tokens": fields.get("max_output_tokens"),
            "response_format": response_format((request.text or {}).get("format")),
        }

    def _add_item(self, messages: list[Json], item: Json) -> None:
        match item | {"type": item.get("type") or ("message" if "role" in item else "item_reference")}:
            case {"type": "item_reference", "id": str(id)}:
                self._add_item(messages, recalled(self._items, id, "input"))
            case {"type": "message", "role": "assistant"}:
                add_to_turn(messages, _text_of(item.get("content")))
            case {"type": "message", "role": role}:
                messages.append({"role": role, "content": _content(item.get("content"))})
            case {"type": "reasoning"}:
                add_to_turn(messages, reasoning=_text_of(item.get("content") or item.get("summary")))
            case {"type": "function_call", "call_id": id, "arguments": arguments}:
                add_to_turn(messages, call=tool_call(id, _name_in(item), arguments))
            case {"type": "custom_tool_call", "call_id": str(id), "input": str(text)}:
                arguments = self._custom_arguments.get((id, text)) or json.dumps({_TEXT_ARGUMENT: text})
                add_to_turn(messages, call=tool_call(id, _name_in(item), arguments))
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": id}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _content(item.get("output"))})
            case _:
                raise unsupported(f"the item {item!r:.120}", "input")

    def write(self, answer: Answer, request: ClientRequest, fields: Json) -> Json:
        status, output = "incomplete" if answer.is_cut else "completed", list[Json]()
        if answer.reasoning:
            part = {"type": "reasoning_text", "text": answer.reasoning}
            output.append({"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [part]})
        if answer.text or not answer.calls:
            content = [{"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}]
            message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": content}
            output.append(message | {"status": status})
        tools = _tools_by_name(fields.get("tools"))
        output += [self._call_item(call, tools.get(call.name), answer.id) for call in answer.calls]
        self._items |= {item["id"]: item for item in output}
        given = request.messages[bool(fields.get("instructions")) :]  # Instructions hold for one response only.
        self._histories[id := f"resp_{answer.id}"] = [*given, ClientMessage(**answer.message)]
        return {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut else None,
            "output": output,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tool_choice": fields.get("tool_choice") or "auto",
            "tools": fields.get("tools") or [],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def _call_item(self, call: SentCall, tool: _Tool | None, answer_id: str) -> Json:
        """`tool` is `None` if the model made its name up."""
        item = {"call_id": call.id, "name": call.name, "status": "completed"}
        if tool and tool.namespace:
            item |= {"name": tool.given["name"], "namespace": tool.namespace}
        if not (tool and tool.given["type"] == "custom"):
            return item | {"type": "function_call", "id": f"fc_{answer_id}{call.id}", "arguments": call.as_json}
        text = call.arguments.get(_TEXT_ARGUMENT) if isinstance(call.arguments, dict) else call.arguments
        text = text if isinstance(text, str) else call.as_json
        self._custom_arguments[call.id, text] = call.as_json
        return item | {"type": "custom_tool_call", "id": f"ctc_{answer_id}{call.id}", "input": text}

    def events(self, whole: Json, request: ClientRequest) -> Iterator[str]:
        start: Json = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[Json] = [
            {"type": kind, "response": start} for kind in ("response.created", "response.in_progress")
        ]
        for index, item in enumerate(whole["output"]):
            events += (event | {"output_index": index} for event in _item_events(item))
        events.append({"type": f"response.{whole['status']}", "response": whole})
        return (named_event(event | {"sequence_number": number}) for number, event in enumerate(events))

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}


def _content(content: Any) -> Any:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_image"}:
            return {"type": "image_url", "image_url": part.get("image_url")}
    return part


def _text_of(content: Any) -> str:
    return validated(ClientMessage, {"role": "assistant", "content": content}).content


def _name_in(item: Json) -> Any:
    """What the model calls a tool. Providers allow no dot in a name."""
    return f"{item['namespace']}__{item.get('name')}" if item.get("namespace") else item.get("name")


def _tools_by_name(tools: Any, namespace: str | None = None) -> dict[str, _Tool]:
    found = {}
    for tool in tools or ():
        match tool:
            case {"type": "function" | "custom", "name": str(name)}:
                found[_name_in({"name": name, "namespace": namespace})] = _Tool(tool, namespace)
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                found |= _tools_by_name(members, name)
            case _:
                raise unsupported(f"the tool {tool!r:.80}, which is no function, custom tool or namespace", "tools")
    return found


def _function(name: str, tool: Json) -> Json:
    parameters = tool.get("parameters")
    if tool["type"] == "custom":
        text = {"type": "string"}
        match tool.get("format"):
            case {"syntax": syntax, "definition": definition}:
                text["description"] = f"It must match this {syntax} grammar:\n{definition}"
        parameters = {"type": "object", "properties": {_TEXT_ARGUMENT: text}, "required": [_TEXT_ARGUMENT]}
    function = {"name": name, "description": tool.get("description"), "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom"}:
            return {"type": "function", "function": {"name": _name_in(choice)}}
    return choice


def _item_events(item: Json) -> Iterator[Json]:
    empty: Json = {"content": []} if "content" in item else {_STREAMED[item["type"]][0]: ""}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    for index, part in enumerate(item.get("content", ())):
        place = {"item_id": item["id"], "content_index": index}
        yield {"type": "response.content_part.added", "part": part | {"text": ""}} | place
        yield from _filling_events(part, place | ({"logprobs": []} if "logprobs" in part else {}))
        yield {"type": "response.content_part.done", "part": part} | place
    if "content" not in item:
        yield from _filling_events(item, {"item_id": item["id"]})
    yield {"type": "response.output_item.done", "item": item}


def _filling_events(filled: Json, place: Json) -> Iterator[Json]:
    field, name = _STREAMED[filled["type"]]
    yield {"type": f"{name}.delta", "delta": filled[field]} | place
    yield {"type": f"{name}.done", field: filled[field]} | place
