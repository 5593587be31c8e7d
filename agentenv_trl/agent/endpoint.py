"""The endpoint's address, the one form of its answers, and what each of the APIs that it serves must provide."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from agentenv_trl.chat.requests import MODEL, ClientRequest, Reply, RequestError, call_id

Json = dict[str, Any]


@dataclass(frozen=True)
class Endpoint:
    """Where an agent finds the policy. The key is valid for one rollout."""

    base_url: str
    """For an OpenAI client."""
    api_key: str = field(repr=False)
    model: str = MODEL

    @property
    def anthropic_base_url(self) -> str:
        """For an Anthropic client, which adds `/v1` itself."""
        return self.base_url.removesuffix("/v1")


def dead_key() -> RequestError:
    message = "This key is unknown, or its rollout is over. Give the client the `endpoint.api_key` of this run."
    return RequestError(message, "invalid_api_key", status=401)


class SentCall(NamedTuple):
    id: str
    name: str
    arguments: Any
    """As the model wrote them, so they need not be an object."""

    @property
    def as_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class Answer:
    """A policy's reply as an agent gets it, in whichever API."""

    id: str
    text: str
    reasoning: str
    calls: list[SentCall]
    is_cut: bool
    stop_string: str
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, reply: Reply, number: int) -> Self:
        """The episode's reply of this `number`."""
        text = reply.message["content"] or ""
        if stop := reply.stop_string:  # A parser may have stripped the white space round it.
            text = text.partition(stop)[0] if stop in text else text.removesuffix(stop.strip())
        functions = (call["function"] for call in reply.message.get("tool_calls", ()))
        calls = [
            SentCall(call_id(number, at), str(each["name"]), each["arguments"]) for at, each in enumerate(functions)
        ]
        reasoning = reply.message.get("reasoning_content") or reply.message.get("thinking") or ""
        usage = reply.prompt_tokens, reply.completion_tokens
        return cls(uuid.uuid4().hex, text, reasoning, calls, reply.is_cut, stop, *usage)

    @property
    def message(self) -> Json:
        """It in the inner form. An API must read what it wrote as this again, or the next turn starts a new segment."""
        message: Json = {"role": "assistant", "content": (self.text or None) if self.calls else self.text}
        message |= {"reasoning_content": self.reasoning} if self.reasoning else {}
        calls = [tool_call(call.id, call.name, call.as_json) for call in self.calls]
        return message | ({"tool_calls": calls} if calls else {})


class Api:
    """Translates between one API and the inner form, which is that of chat completions. One serves one rollout."""

    path: ClassVar[str]
    counting_path: ClassVar[str] = ""

    def read(self, fields: Any) -> Any:
        """The request's fields as those of a chat completion."""
        raise NotImplementedError

    def require_answerable(self, request: ClientRequest) -> None:
        """Refuse a request whose tokens can be counted, but which cannot be answered as this API promises."""

    def write(self, answer: Answer, request: ClientRequest, fields: Json) -> Json:
        """The body of the response. `fields` are the request's, as they came."""
        raise NotImplementedError

    def events(self, whole: Json, request: ClientRequest) -> Iterator[str]:
        """The same response as server-sent events."""
        raise NotImplementedError

    def count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    @staticmethod
    def error(error: RequestError) -> Json:
        """Both of OpenAI's APIs have this form."""
        kind = "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def response_format(form: Any) -> Any:
    """The other APIs give a schema beside the format's `type`, where chat completions nest it."""
    return {"type": form.get("type"), "json_schema": form} if isinstance(form, dict) else form


def recalled(kept: dict[str, Any], id: str, param: str) -> Any:
    if id not in kept:
        raise RequestError(f"Nothing that this rollout was sent has the id {id!r:.80}.", "not_found", param, 404)
    return kept[id]


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def add_to_turn(messages: list[Json], text: str = "", reasoning: str = "", call: Json | None = None) -> None:
    """Some APIs send a turn in pieces. Those that follow one another make one message of the assistant's."""
    if not (messages and messages[-1]["role"] == "assistant"):
        messages.append({"role": "assistant", "content": []})
    turn = messages[-1]
    if text:
        turn["content"].append({"type": "text", "text": text})
    if reasoning:
        turn["reasoning_content"] = turn.get("reasoning_content", "") + reasoning
    if call is not None:
        turn.setdefault("tool_calls", []).append(call)
