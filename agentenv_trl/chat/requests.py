"""What an agent asks of a policy, and the reply or the refusal that it gets."""

import itertools
import json
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    WrapValidator,
    model_validator,
)

from agentenv_trl.chat.turns import is_too_deep
from agentenv_trl.core.content import Messages, ToolCall, joined
from agentenv_trl.core.images import Picture, picture_in, pictures_of, with_pictures
from agentenv_trl.core.outcome import Ending

MODEL = "policy"
UNSUPPORTED = "unsupported_parameter"
TOO_LONG = "context_length_exceeded"
FILE_LEFT_OUT = "[file left out]"

NO_ROOM = "This model's maximum context length is reached"
"""LiteLLM knows by these words that a request cannot succeed. Agents that use it retry other refusals for minutes."""

Gist = tuple[str, str, str]
Fields = TypeVar("Fields", bound=BaseModel)

# For each of these fields, the values that ask for nothing more than one plain reply.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "modalities": (["text"],),
    "continue_final_message": (False,),
    **dict.fromkeys(("functions", "audio", "web_search_options", "structured_outputs"), ()),
}


class RequestError(Exception):
    """The endpoint refuses a request. If the agent then stops, `ending` says why its episode ended."""

    def __init__(
        self, message: str, code: str, param: str | None = None, status: int = 400, ending: Ending | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.status, self.ending = code, param, status, ending


def out_of_tokens(status: int = 400) -> RequestError:
    """OpenAI's clients know this refusal by its code or by `NO_ROOM`, and Anthropic's by "prompt is too long"."""
    message = f"The prompt is too long. {NO_ROOM}, or the episode's `max_completion_length` is spent."
    return RequestError(message, TOO_LONG, "messages", status, Ending.TOKEN_BUDGET)


def unsupported(what: str, param: str) -> RequestError:
    return RequestError(f"This endpoint cannot honour {what}. Have the agent leave it out.", UNSUPPORTED, param)


def require_plain(fields: Mapping[str, Any], plain_values: Mapping[str, tuple[Any, ...]]) -> None:
    for name, plain in plain_values.items():
        if fields.get(name) not in (None, *plain):
            raise unsupported(f"{name}={fields[name]!r:.80}", name)


def validated(kind: type[Fields], fields: Any) -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"]))
        raise RequestError(f"Invalid `{param}`: {problem['msg']}.", "invalid_value", param) from None


def _content(content: Any) -> str:
    """One text, which carries the images."""
    if isinstance(content, list):
        return joined(FILE_LEFT_OUT if part is None else part for part in map(_part, content))
    if not isinstance(content, str | None):
        raise ValueError("it must be a text or a list of parts")
    return content or ""


def _part(part: Any) -> str | Picture | None:
    """It is `None` if no model can be shown it."""
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": kind}:
            return picture_in(part) if kind == "image_url" else None
    raise ValueError("each part needs a `type`")


def _why_incomplete(content: Any) -> str | None:
    for part in content if isinstance(content, list) else ():
        if _part(part) is None:
            if part["type"] == "image_url":
                return "This endpoint fetches nothing. Send the image itself, in base64."
            return f"This endpoint takes only text and images, and no part of the type {part['type']!r:.80}."
    return None


class _Function(BaseModel):
    name: str
    arguments: str = "{}"


class _Call(BaseModel):
    id: str = ""
    type: str = "function"
    function: _Function


class ClientMessage(BaseModel):
    """Requests that hold the same message share one of these, so it is never changed."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, PlainValidator(_content)] = ""
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    why_incomplete: Annotated[str | None, PlainValidator(_why_incomplete)] = Field(
        default=None, validation_alias="content", exclude=True
    )
    """Why a part of its content is left out, if one is."""

    @model_validator(mode="after")
    def _require_a_whole_turn(self) -> Self:
        if self.role == "assistant":
            self.require_complete()
        return self

    def require_complete(self) -> None:
        if self.why_incomplete:
            raise RequestError(self.why_incomplete, UNSUPPORTED, "messages")

    @cached_property
    def calls(self) -> list[ToolCall]:
        return [(call.function.name, _parsed(call.function.arguments)) for call in self.tool_calls or ()]

    @cached_property
    def is_too_deep(self) -> bool:
        return is_too_deep([[self.calls]])  # It lies this deep in a request.

    @cached_property
    def gist(self) -> Gist:
        """What it says, without its reasoning and however its calls are spelled."""
        content = self.content.strip() if self.role == "assistant" else self.content
        return self.role, content, json.dumps(self.calls, sort_keys=True)

    @cached_property
    def with_optional_images(self) -> "ClientMessage":
        pictures = {label: each._replace(is_optional=True) for label, each in pictures_of(self.content).items()}
        return self.model_copy(update={"content": with_pictures(str(self.content), pictures)})


_messages: weakref.WeakValueDictionary[str, ClientMessage] = weakref.WeakValueDictionary()


def _read_once(given: Any, validate: Callable[[Any], ClientMessage]) -> ClientMessage:
    """An agent sends its whole history each time. Each message is checked, and held in memory, only once."""
    if isinstance(given, ClientMessage):
        return given
    if (message := _messages.get(key := repr(given))) is None:
        message = _messages[key] = validate(given)
    return message


def _parsed(arguments: str) -> Any:
    """Chat templates take an object, and show other text as it is."""
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _results_in_order(messages: list[ClientMessage]) -> list[ClientMessage]:
    """Templates show no ids, so a model can tell only by its place which call a result answers."""
    turn, ids, places = 0, list[str](), []
    for at, message in enumerate(messages):
        if message.role == "assistant":
            turn, ids = at, [call.id for call in message.tool_calls or ()]
        place = ids.index(message.tool_call_id) if message.tool_call_id in ids else len(ids)
        places.append((turn, -1 if at == turn else place, at))
    return [messages[at] for *_, at in sorted(places)]


def _stop_strings(stop: Any) -> Any:
    return [each for each in (stop if isinstance(stop, list) else [stop]) if each not in (None, "")]


class ClientRequest(BaseModel):
    """The fields that count. Sampling settings, such as `temperature`, are the trainer's, and so are left out."""

    model: str
    messages: Annotated[
        list[Annotated[ClientMessage, WrapValidator(_read_once)]],
        Field(min_length=1),
        AfterValidator(_results_in_order),
    ]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    response_format: Any = None
    parallel_tool_calls: bool | None = None
    stop: Annotated[list[str], BeforeValidator(_stop_strings)] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @classmethod
    def read(cls, fields: Any) -> Self:
        """Read the fields of a chat completion's request, to which every other API is translated."""
        request = validated(cls, fields)
        if request.model != MODEL:
            message = f"There is no model {request.model!r:.80} here. Give the client `endpoint.model`."
            raise RequestError(message, "model_not_found", "model", 404)
        require_plain(fields, _PLAIN_VALUES)
        # A file that follows a reply may come of the model's own call, which must not stop the run.
        for given in itertools.takewhile(lambda each: each.role != "assistant", request.messages):
            given.require_complete()
        for tool in request.tools or ():
            if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
                raise RequestError("This endpoint takes only tools of the type `function`.", UNSUPPORTED, "tools")
            if not isinstance(function.get("parameters") or {}, dict):
                raise RequestError("A tool's `parameters` must be a JSON Schema, as an object.", UNSUPPORTED, "tools")
        is_deep = is_too_deep([request.tools, request.response_format])
        if is_deep or any(message.is_too_deep for message in request.messages):
            raise RequestError("A schema or a call's arguments are nested too deeply.", "invalid_value", "messages")
        return request

    @cached_property
    def offered_tools(self) -> list[dict[str, Any]]:
        """Nothing forces a call. A `tool_choice` decides only which tools the model is shown."""
        match self.tool_choice:
            case None | "auto" | "required":
                return self.tools or []
            case "none":
                return []
            case {"type": "function", "function": {"name": name}}:
                if named := [tool for tool in self.tools or () if tool["function"]["name"] == name]:
                    return named
        raise unsupported(f"tool_choice={self.tool_choice!r:.80}", "tool_choice")

    @cached_property
    def reply_schema(self) -> dict[str, Any] | None:
        """What `response_format` asks for. It is empty if any JSON object will do, and `None` if any text will."""
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as named}:
                return ({"description": named["description"]} if named.get("description") else {}) | schema
        raise unsupported(f"response_format={self.response_format!r:.80}", "response_format")

    @cached_property
    def shown_messages(self) -> list[ClientMessage]:
        """The messages, with what `response_format` asks for at the end of the system prompt.

        The schema is not enforced, since the loss assumes that each token was sampled from the model's distribution.
        An image that follows a reply may come of the model's own call, so it must not stop a model that cannot see.
        """
        shown, has_replied = list[ClientMessage](), False
        for message in self.messages:
            has_replied |= message.role == "assistant"
            shown.append(message.with_optional_images if has_replied and pictures_of(message.content) else message)
        if (schema := self.reply_schema) is not None:
            fits = f" It must fit this JSON Schema:\n{json.dumps(schema, ensure_ascii=False)}" if schema else ""
            note = ClientMessage(role="system", content=f"Give your final reply as JSON, with nothing else.{fits}")
            opening = itertools.takewhile(lambda message: message.role in ("system", "developer"), shown)
            shown.insert(len(list(opening)), note)
        return shown


@dataclass(frozen=True)
class ChatRequest:
    """What a policy is asked. Requests with the same `conversation` only add to the messages of the one before."""

    conversation: int
    messages: Messages
    """As chat templates take them, with the policy's own messages as it wrote them."""
    tools: list[dict[str, Any]]
    client: ClientRequest

    @property
    def max_tokens(self) -> int | None:
        return self.client.max_completion_tokens or self.client.max_tokens

    @property
    def one_call(self) -> bool:
        return bool(self.tools) and self.client.parallel_tool_calls is False


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]
    """As the policy wrote it, with its reasoning and its stop string."""
    ending: Ending | None = None
    """`TOKEN_BUDGET` if the episode's tokens ran out, or `MALFORMED` if it holds a call that could not be read."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_cut: bool = False
    """Whether that budget or the request's own limit cut it short."""
    is_partial: bool = False
    """Whether calls that were sampled are left out of the message."""
    stop_string: str = ""


def call_id(turn: int, index: int) -> str:
    """Some agents show the model its calls' ids, so these are not random."""
    return f"call{turn:03}{index:02}"
