"""The exceptions that say whose doing a failure is. `failures.py` decides that for all others."""

import logging

logger = logging.getLogger("agentenv_trl")

MAX_MESSAGE_CHARS = 8_000


class ToolError(Exception):
    """The model's mistake. It sees the message, plays on, and is scored."""


class SetupError(ValueError):
    """A set-up that cannot work. It is never retried, and it stops training."""


class WorldError(Exception):
    """A fault that names its own cause, such as `connection_lost`. The episode is unscored."""

    def __init__(self, message: str, cause: str = "world_error") -> None:
        super().__init__(message)
        self.cause = cause


class CrashError(Exception):
    """A crash that has no exception of its own, so it names its type, such as `worker_died`."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.cause)


class TeacherError(RuntimeError):
    """The teacher stopped answering. The run has saved its last whole step."""


class DeadlineError(TimeoutError):
    """A world's method or an agent did not return in time."""
