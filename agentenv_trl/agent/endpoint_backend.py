"""What every agent's episodes share: the server, the places for runs, and the time for one."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.workers.capacity import Places
from agentenv_trl.workers.interface import checked_runner_kwargs
from agentenv_trl.workers.processes import ProcessOptions

if TYPE_CHECKING:
    from agentenv_trl.agent.server import ChatServer


class EndpointBackend(Backend):
    """What plays through the endpoint, be it a function or a program."""

    def __init__(
        self,
        name: str,
        run_timeout: float | None,
        runner_kwargs: dict[str, Any] | None,
        files_of_a_run: int | None = None,
    ) -> None:
        self.name, self._run_timeout, self._files_of_a_run = name, run_timeout, files_of_a_run
        self._limit = checked_runner_kwargs(ProcessOptions, runner_kwargs).workers
        self._server: ChatServer | None = None

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return ()

    def run_timeout(self, task: Task) -> float | None:
        return self._run_timeout

    @cached_property
    def places(self) -> Places:
        return Places(self._limit, self._files_of_a_run)

    @property
    def server(self) -> "ChatServer":
        from agentenv_trl.agent.server import ChatServer

        self._server = self._server or ChatServer()
        return self._server

    async def close(self) -> None:
        if self._server is not None:
            await self._server.close()
