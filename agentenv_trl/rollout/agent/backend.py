"""The user's agent and its options, which decide whether an exception is the model's loss or a fault."""

import contextlib
from collections.abc import Callable, Iterator
from errno import EHOSTUNREACH, ENETUNREACH
from socket import gaierror
from typing import TYPE_CHECKING, Annotated, Any
from urllib.error import URLError

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.settings import Seconds
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import World
from agentenv_trl.rollout.agent.protocol import Endpoint
from agentenv_trl.signatures import accepts

if TYPE_CHECKING:
    from agentenv_trl.rollout.agent.server import ChatServer

# These are the base classes of Python, requests, openai, aiohttp and httpx. Going by name spares importing them.
_CONNECTION_ERRORS = {
    *("ConnectionError", "APIConnectionError", "ClientConnectionError"),
    *("NetworkError", "ConnectTimeout", "RemoteProtocolError"),
}
_REQUEST_TIMEOUTS = {"APITimeoutError", "TimeoutException", "Timeout"}  # These are of openai, httpx and requests.
_CLIENT_TIMED_OUT = (
    "The agent's client gave up waiting for the policy, which answers a whole batch at once. Scoring that, or leaving "
    "it unscored, would tie rewards to the length of replies. Give the client a longer `timeout`, or none."
)
AGENT_MAX_TURNS = 32
"""Each request may start a segment that reads the whole history again, so this bounds the memory of a step."""


class AgentOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    crash_reward: float = 0.0
    faults: Annotated[
        tuple[type[BaseException], ...], BeforeValidator(lambda given: [given] if isinstance(given, type) else given)
    ] = ()
    run_timeout: Seconds = 600
    name: Annotated[str, Field(min_length=1)] = "Agent"


class NoWorld(World):
    """An agent keeps its own state."""


class AgentBackend(Backend):
    advice = {"agent_error": "take its type out of `faults`, or catch it in the agent and return a low reward"}

    def __init__(self, run: Callable[[Task, Endpoint], Any], options: AgentOptions) -> None:
        if not accepts(run, ["task", "endpoint"], {}):
            raise SetupError(f"`run` must be a function `run(task, endpoint)`, not {run!r:.80}.")
        self.run, self.options, self.name = run, options, options.name
        self._server: ChatServer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run, self.options)

    def definition(self) -> dict[str, Any]:
        faults = sorted(kind.__name__ for kind in self.options.faults)
        return {"world": self.run, "crash_reward": self.options.crash_reward, "faults": faults}

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return ()

    async def make(self) -> World:
        return NoWorld()

    @property
    def server(self) -> "ChatServer":
        from agentenv_trl.rollout.agent.server import ChatServer  # aiohttp is slow to import.

        self._server = self._server or ChatServer()
        return self._server

    def as_fault(self, error: BaseException) -> BaseException | None:
        """The exception in this one's chain that is not the model's doing, if there is one."""
        for each in _chain(error, set()):
            if isinstance(each, (SetupError, WorldError, *self.options.faults)):
                return each
            kinds = {kind.__name__ for kind in type(each).__mro__}
            if kinds & _REQUEST_TIMEOUTS and _url_of(each).startswith(self.server.base_url):
                return SetupError(_CLIENT_TIMED_OUT)
            # A pipe breaks when a local program dies, which the model's code can bring about.
            if (kinds & _CONNECTION_ERRORS and not isinstance(each, BrokenPipeError)) or _is_unreachable(each):
                lost = WorldError(f"{type(each).__name__}: {each}", "connection_lost")
                lost.__cause__ = error
                return lost
        return None

    async def close(self) -> None:
        if self._server is not None:
            await self._server.close()


def _is_unreachable(error: BaseException) -> bool:
    """Python has no `ConnectionError` for a host that cannot be found, has no route or never answers."""
    if isinstance(error, URLError):
        return isinstance(error.reason, TimeoutError)
    return isinstance(error, gaierror) or (isinstance(error, OSError) and error.errno in (EHOSTUNREACH, ENETUNREACH))


def _url_of(error: Any) -> str:
    with contextlib.suppress(AttributeError, RuntimeError):  # httpx raises the latter if an error has no request.
        return str(error.request.url)
    return ""


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Frameworks wrap what a tool or a client raises in exceptions of their own.

    `__context__` is left out: an agent that falls back after an error can still be crashed by the model.
    """
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        reason = error.reason if isinstance(error, URLError) and isinstance(error.reason, BaseException) else None
        for each in (error.__cause__, reason, *members):
            yield from _chain(each, seen)
