"""The one rule for failures: each is the model's mistake, a fault or a crash.

A fault is known by where it came from, and is unscored. Every other failure after the model's first move is a crash,
which ranks last. Doubt counts against the rollout, because an unscored rollout has an advantage of 0 and so beats a
lost one. A crash that passed for a fault would be a bias that the model learns. The opposite error is only noise.
"""

import errno
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentenv_trl.core.content import shorten
from agentenv_trl.core.errors import MAX_MESSAGE_CHARS, CrashError, DeadlineError, SetupError, ToolError, WorldError

Faults = tuple[type[BaseException] | re.Pattern[str], ...]
"""The option `faults`. A pattern is for a server's message, or is the name of a type as the figures show it."""

_MAX_TRACEBACK_CHARS = 32_000
_MODULE = re.compile(r"\A(?:\w+\.)+")
_BEFORE_THE_FIRST_MOVE = ("reset", "expert")
_MACHINE_IS_FULL = (errno.ENFILE, errno.ENOSPC, errno.EDQUOT)
"""Memory is not among these, since one huge request of the model's is refused in the same way."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An exception as data, so that nothing keeps its frames, and the world in them, alive."""

    cause: str
    message: str
    tool: str | None = None
    traceback: str = field(default="", repr=False)
    phase: str = field(default="", repr=False)
    """What was running, such as `tool`, `score` or `agent`."""

    def __str__(self) -> str:
        if self.message.partition(":")[0].endswith(self.cause):  # The message begins with the exception's type.
            return f"{self.message} (in {self.tool})" if self.tool else self.message
        return f"{self.cause} in {self.tool}: {self.message}" if self.tool else f"{self.cause}: {self.message}"


@dataclass(frozen=True, slots=True)
class Fault(Failure):
    """Why an episode went unscored. `cause` is a short label, such as `connection_lost` or `reset_timeout`."""

    @property
    def fatal(self) -> bool:
        return self.cause == "setup"


@dataclass(frozen=True, slots=True)
class Crash(Failure):
    """Why an episode was scored as a loss. `cause` is its type, such as `KeyError` or `invalid_score`."""

    def as_fault(self) -> Fault:
        kind = "timeout" if self.cause == DeadlineError.__name__ else "error"
        return Fault(f"{self.phase}_{kind}", self.message, self.tool, self.traceback, self.phase)


class ClassifiedError(Exception):
    """Raises a failure that was classified in a worker, since the user's own exception need not pickle."""

    def __init__(self, failure: Fault | Crash) -> None:
        super().__init__(failure)
        self.failure = failure


@dataclass(frozen=True)
class FailureRule:
    faults: Faults = ()
    has_own_process: bool = False
    """Whether the episode is alone in its process, so that the limit on open files is its own."""

    def is_mistake(self, error: BaseException, mistakes: tuple[type[BaseException], ...] = ()) -> bool:
        """Whether the model reads this exception of a tool's, and plays on."""
        if isinstance(error, CrashError | ClassifiedError) or self._fault_behind(error) is not None:
            return False
        return isinstance(error, (ToolError, *mistakes))

    def classify(self, error: BaseException, phase: str, tool: str | None = None) -> Fault | Crash:
        """An exception that is no mistake, as a fault or a crash."""
        if isinstance(error, ClassifiedError):
            return error.failure
        trace, known = _traceback_of(error), self._fault_behind(error)
        if isinstance(known, SetupError | WorldError):
            cause = "setup" if isinstance(known, SetupError) else f"{known.cause!s:.80}"
            return Fault(cause, _message_of(known), tool, trace, phase)
        blamed = error if known is None else known
        crash = Crash(_type_of(blamed), _message_of(blamed), tool, trace, phase)
        return crash.as_fault() if known is not None or phase in _BEFORE_THE_FIRST_MOVE else crash

    def check_message(self, message: str) -> None:
        """Raise a fault if `faults` names this error of a server's.

        A pattern must match from the start, since the rest of a message may quote what the model sent.
        """
        if any(isinstance(each, re.Pattern) and each.match(message) for each in self.faults):
            raise WorldError(f"the server reported: {message:.1000}", "server_error")

    def _fault_behind(self, error: BaseException) -> BaseException | None:
        return next(filter(self._is_fault, exceptions_behind(error, only_causes=True)), None)

    def _is_fault(self, error: BaseException) -> bool:
        if isinstance(error, SetupError | WorldError):
            return True
        if isinstance(error, OSError) and error.errno in _MACHINE_IS_FULL:
            return True
        if isinstance(error, OSError) and error.errno == errno.EMFILE and not self.has_own_process:
            return True
        names = {_type_of(error), *(kind.__name__ for kind in type(error).__mro__)}
        return any(
            isinstance(error, each) if isinstance(each, type) else _MODULE.sub("", each.pattern) in names
            for each in self.faults
        )


def exceptions_behind(error: BaseException, only_causes: bool = False) -> Iterator[BaseException]:
    """The error and all that led to it. Frameworks wrap what a tool or a client raises in exceptions of their own.

    With `only_causes`, a `ToolError` ends the chain, as its author has already decided. `__context__` is then left
    out too, because code that falls back after an outage can still be crashed by the model.
    """
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in seen and not (only_causes and isinstance(each, ToolError)):
            seen.add(id(each))
            yield each
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            waiting += reversed([each.__cause__, *members, None if only_causes else each.__context__])


def _type_of(error: BaseException) -> str:
    return f"{error.cause:.80}" if isinstance(error, CrashError) else type(error).__name__


def _message_of(error: BaseException) -> str:
    is_ours = isinstance(error, SetupError | WorldError | CrashError | DeadlineError)
    text = str(error) if is_ours else "".join(traceback.format_exception_only(error)).strip()
    return shorten(text, MAX_MESSAGE_CHARS)


def _traceback_of(error: BaseException) -> str:
    if isinstance(error, DeadlineError):  # It would show only the code that waited.
        return ""
    parts = (shorten(part, MAX_MESSAGE_CHARS) for part in traceback.format_exception(error))
    return "".join(parts)[-_MAX_TRACEBACK_CHARS:]


def as_crash(error: BaseException) -> CrashError:
    """A crash of the same type, which no tool's `mistakes` covers and which is safe to raise in asyncio."""
    crash = CrashError(_message_of(error), _type_of(error))
    crash.__cause__ = error
    return crash
