"""A2E's messages: how they are written and read, and the errors for those that are wrong."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agentenv_trl.core.content import MAX_MESSAGE_BYTES
from agentenv_trl.core.errors import WorldError

Message = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)


class HostError(WorldError):
    """The host answered a request with an `error`. The session lives on."""

    def __init__(self, request: str, reply: Mapping[str, Any]) -> None:
        self.code, self.text = str(reply.get("code")), str(reply.get("message", ""))
        super().__init__(f"the host answered {request} with {self.code}: {self.text:.1000}", "host_error")

    @property
    def unserved(self) -> bool:
        """Whether the host does not know the request, and so did nothing."""
        return self.code in ("parse_error", "invalid_message")


class Observation(BaseModel):
    episode_id: str
    state: Any
    done: bool = False
    truncated: bool = False
    reward: float | None = None


class Push(BaseModel):
    """State that the host sent unasked. `delta` holds only what changed."""

    episode_id: str
    step_id: int | None = None
    action_id: str | None = None
    event_type: str = ""
    reason: str | None = ""
    delta: dict[str, Any] = {}
    reward: float | None = None
    reward_info: dict[str, Any] | None = {}
    terminal: bool = False


def checked(model: type[Model], value: object) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, (model.__name__, *problem["loc"])))
        raise protocol_error(f"a malformed message ({where}: {problem['msg']})") from None


def protocol_error(what: str) -> WorldError:
    return WorldError(f"the host sent {what}", "protocol_error")


class EventStream:
    """Server-sent events, split as bytes: httpx's own lines also end at U+2028, which JSON need not escape."""

    def __init__(self) -> None:
        self._line, self._data = bytearray(), bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if len(self._line) + len(self._data) > MAX_MESSAGE_BYTES:
                raise WorldError(f"the host's message is over {MAX_MESSAGE_BYTES >> 20} MiB", "answer_too_big")
            if not piece.endswith(b"\n"):
                continue
            line, self._line = self._line, bytearray()
            if line.startswith(b"data:"):
                self._data += line[len(b"data:") :]
            elif not line.strip():
                data, self._data = bytes(self._data), bytearray()
                if data.strip():
                    yield data


def envelope(kind: str, fields: Message) -> Message:
    return {"type": kind, "id": uuid.uuid4().hex, "version": "1.0", "ts": time.time(), **fields}


def decode(data: bytes) -> Message:
    try:
        message = json.loads(data.decode(errors="replace"))
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise protocol_error(f"{data[:80]!r}, which is not a JSON object")
    return message
