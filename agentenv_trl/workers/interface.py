"""What a runner provides: a pool of workers. Each worker is a process that holds one object, its service.

`processes.py` and `ray/pool.py` are the two pools. With `runner="threads"`, the service stays in this process.
"""

import asyncio
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from agentenv_trl.core.errors import SetupError
from agentenv_trl.utils.keywords import Model, checked_keywords


class Worker:
    """The trainer's handle on one worker. It is used on one event loop."""

    def __init__(self, concurrency: int = 1) -> None:
        self.call_slots = asyncio.Semaphore(concurrency)
        """Episodes that share the worker take turns here. A call's deadline starts when it has its turn."""
        self.retired = False
        """A retired worker gets no new episode, and is killed once all its episodes have given it back."""

    @property
    def alive(self) -> bool:
        raise NotImplementedError

    async def call(self, method: str, *arguments: Any) -> Any:
        """Await a method of the service. If the worker dies during the call, this raises the crash `worker_died`."""
        raise NotImplementedError

    def kill(self, why: str) -> None:
        """End the worker, and every process that it started."""
        raise NotImplementedError


W = TypeVar("W", bound=Worker)


class WorkerPool(Generic[W]):
    """Any thread may call `prepare`. The other methods run on one event loop."""

    def prepare(self, afresh: bool = False) -> None:
        """Get ready to start workers. With `afresh`, a new training run or evaluation begins."""

    async def take(self, can_wait: bool) -> W:
        """A worker that has started, for one episode. The caller must give it back."""
        raise NotImplementedError

    async def give_back(self, worker: W) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        """End every worker."""
        raise NotImplementedError


def checked_runner_kwargs(options: type[Model], runner_kwargs: Mapping[str, Any] | None) -> Model:
    unknown, wrong = "`runner_kwargs` has no option {name!r}.", "runner_kwargs: {name}={value!r}: {why}."
    return checked_keywords(options, dict(runner_kwargs or {}), unknown=unknown, wrong=wrong, unknown_error=SetupError)
