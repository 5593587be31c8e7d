"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator
from typing import Any

from agentenv_trl.agent.endpoint import Answer, Api, Json
from agentenv_trl.chat.requests import MODEL, ClientRequest


class ChatCompletions(Api):
    path = "/v1/chat/completions"

    def read(self, fields: Any) -> Any:
        return fields

    def write(self, answer: Answer, request: ClientRequest, fields: Json) -> Json:
        finish_reason = "length" if answer.is_cut else "tool_calls" if answer.calls else "stop"
        usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
        return {
            "id": f"chatcmpl-{answer.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": MODEL,
            "choices": [{"index": 0, "message": answer.message, "finish_reason": finish_reason}],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def events(self, whole: Json, request: ClientRequest) -> Iterator[str]:
        (choice,) = whole["choices"]
        delta = dict(choice["message"])
        calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(delta.pop("tool_calls", ()))]
        parts = [*((each, None) for each in (delta, *calls)), ({}, choice["finish_reason"])]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": part, "finish_reason": end}], "usage": None} for part, end in parts
        ]
        if (request.stream_options or {}).get("include_usage"):
            chunks.append({"choices": []})
        yield from (f"data: {json.dumps(whole | chunk | {'object': 'chat.completion.chunk'})}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"
