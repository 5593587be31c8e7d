"""The models that check a host's messages, and the errors for those that are wrong."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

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
