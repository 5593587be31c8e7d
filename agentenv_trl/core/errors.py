"""Whose doing a failure is: the model's (scored), the world's (unscored), or the set-up's (training stops)."""

import logging
import traceback
from dataclasses import dataclass, field

from agentenv_trl.core.content import shorten

logger = logging.getLogger("agentenv_trl")

MAX_MESSAGE_CHARS = 8_000
_MAX_TRACEBACK_CHARS = 32_000
_OUTAGES = ("connection_lost", "session_lost", "server_stopped", "actor_killed", "slot_reset", "fleet_closed")


class ToolError(Exception):
    """The model's mistake. It sees the message, plays on, and is scored."""


class SetupError(ValueError):
    """A set-up that cannot work. It is never retried, and it stops training."""


class WorldError(Exception):
    """A fault that names its own cause, such as `connection_lost`. It is never the model's mistake."""

    def __init__(self, message: str, cause: str = "world_error") -> None:
        super().__init__(message)
        self.cause = cause


class DeadlineError(TimeoutError):
    """A world's method did not return in time."""


@dataclass(frozen=True, slots=True)
class Fault:
    """Why an episode went unscored. `cause` is a short label, such as `tool_error` or `reset_timeout`."""

    cause: str
    message: str
    tool: str | None = None
    traceback: str = field(default="", repr=False)

    @property
    def fatal(self) -> bool:
        return self.cause == "setup"

    def __str__(self) -> str:
        label = f"{self.cause} in {self.tool}" if self.tool else self.cause
        # The cause of an agent's crash is the exception's type, with which the message already begins.
        return self.message if self.message.partition(":")[0].endswith(label) else f"{label}: {self.message}"


def is_mistake(error: Exception, declared: tuple[type[BaseException], ...]) -> bool:
    """Whether a tool's exception is the model's doing. `declared` is the tool's `mistakes`."""
    return isinstance(error, (ToolError, *declared)) and not isinstance(error, WorldError | SetupError)


def is_outage(error: Exception) -> bool:
    """Whether the world was taken away from outside, which nothing that the model did earlier explains."""
    return isinstance(error, WorldError) and error.cause in _OUTAGES


def classify(error: BaseException, phase: str, tool: str | None = None) -> Fault:
    """Turn an exception into data, so that nothing keeps its frames, and the world in them, alive."""
    parts = (shorten(part, MAX_MESSAGE_CHARS) for part in traceback.format_exception(error))
    trace = "".join(parts)[-_MAX_TRACEBACK_CHARS:]
    match error:
        case SetupError():
            cause, message = "setup", str(error)
        case WorldError():
            cause, message = f"{error.cause!s:.80}", str(error)
        case DeadlineError():
            cause, message, trace = f"{phase}_timeout", str(error), ""
        case _:
            cause, message = f"{phase}_error", traceback.format_exception_only(error)[-1].strip()
    return Fault(cause, shorten(message, MAX_MESSAGE_CHARS), tool, trace)
