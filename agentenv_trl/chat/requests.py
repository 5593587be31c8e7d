"""What an agent asks of a policy, and the reply or the refusal that it gets."""

import json
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator

from agentenv_trl.chat.turns import is_too_deep
from agentenv_trl.core.content import Messages, ToolCall
from agentenv_trl.core.outcome import Ending

MODEL = "policy"
UNSUPPORTED = "unsupported_parameter"
TOO_LONG = "context_length_exceeded"

Gist = tuple[str, str, str]

# For each of these fields, the values that ask for nothing more than one plain reply.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none", "required"),
    "response_format": ({"type": "text"},),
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
        self.code, self.status, self.ending = code, status, ending
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


def out_of_tokens(status: int = 400) -> RequestError:
    """Frameworks know this refusal by its code, or by the words "maximum context length"."""
    message = "This request is over the maximum context length of the model, or the episode's `max_completion_length`."
    return RequestError(message, TOO_LONG, "messages", status, Ending.TOKEN_BUDGET)


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise RequestError("This endpoint takes only text: no images, audio or files.", UNSUPPORTED, "messages")
    return "\n".join(part["text"] for part in content)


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
    content: Annotated[str, BeforeValidator(_text)] = ""
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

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


_messages: weakref.WeakValueDictionary[str, ClientMessage] = weakref.WeakValueDictionary()


def _read_once(given: Any, validate: Callable[[Any], ClientMessage]) -> ClientMessage:
    """An agent sends its whole history each time. Each message is checked, and held in memory, only once."""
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
    parallel_tool_calls: bool | None = None
    stop: Annotated[list[str], BeforeValidator(_stop_strings)] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: bytes) -> "ClientRequest":
        try:
            # pydantic's own reader refuses a lone surrogate, which a model can spell in a call's arguments.
            fields = json.loads(body)
            request = cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            param = ".".join(map(str, problem["loc"]))
            raise RequestError(f"Invalid `{param}`: {problem['msg']}.", "invalid_value", param) from None
        except (ValueError, RecursionError):
            raise RequestError("The body of the request is not valid JSON.", "invalid_json") from None
        request._refuse_unsupported(fields)
        return request

    def _refuse_unsupported(self, fields: dict[str, Any]) -> None:
        if self.model != MODEL:
            message = f"There is no model {self.model!r:.80} here. Give the client `endpoint.model`."
            raise RequestError(message, "model_not_found", "model", 404)
        for name, plain in _PLAIN_VALUES.items():
            if fields.get(name) not in (None, *plain):
                message = f"This endpoint cannot honour {name}={fields[name]!r:.80}. Have the agent leave it out."
                raise RequestError(message, UNSUPPORTED, name)
        functions = [tool.get("function") for tool in self.tools or ()]
        if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
            raise RequestError("This endpoint takes only tools of the type `function`.", UNSUPPORTED, "tools")
        if not all(isinstance(tool["function"].get("parameters") or {}, dict) for tool in self.tools or ()):
            raise RequestError("A tool's `parameters` must be a JSON Schema, as an object.", UNSUPPORTED, "tools")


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
