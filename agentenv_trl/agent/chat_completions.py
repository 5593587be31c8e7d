"""OpenAI's chat completions, as the endpoint writes them."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agentenv_trl.chat.requests import MODEL, ClientRequest, Reply, RequestError, call_id


@dataclass(frozen=True)
class Endpoint:
    """Where an agent finds the policy. The key is valid for one rollout."""

    base_url: str
    api_key: str = field(repr=False)
    model: str = MODEL


def dead_key() -> RequestError:
    message = "This key is unknown, or its rollout is over. Give the client the `endpoint.api_key` of this run."
    return RequestError(message, "invalid_api_key", status=401)


def completion(reply: Reply, number: int) -> dict[str, Any]:
    """The episode's reply of this `number`."""
    content = reply.message["content"]
    if stop := reply.stop_string:  # A parser may have stripped the white space round it.
        content = content.partition(stop)[0] if stop in content else content.removesuffix(stop.strip())
    calls = [
        {"id": call_id(number, index), "type": "function", "function": _as_sent(call["function"])}
        for index, call in enumerate(reply.message.get("tool_calls", ()))
    ]
    reasoning = reply.message.get("reasoning_content") or reply.message.get("thinking")
    message = {"role": "assistant", "content": (content or None) if calls else content}
    message |= ({"reasoning_content": reasoning} if reasoning else {}) | ({"tool_calls": calls} if calls else {})
    finish_reason = "length" if reply.is_cut else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def _as_sent(function: dict[str, Any]) -> dict[str, str]:
    return {"name": str(function["name"]), "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def as_events(whole: dict[str, Any], request: ClientRequest) -> Iterator[str]:
    """The same completion as server-sent events."""
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(delta.pop("tool_calls", ()))]
    parts = [*((each, None) for each in (delta, *calls)), ({}, choice["finish_reason"])]
    chunks = [{"choices": [{"index": 0, "delta": part, "finish_reason": end}], "usage": None} for part, end in parts]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": []})
    yield from (f"data: {json.dumps(whole | chunk | {'object': 'chat.completion.chunk'})}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
