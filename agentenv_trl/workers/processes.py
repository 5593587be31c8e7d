"""`runner="processes"` for worlds: each episode has a worker to itself."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import CrashError
from agentenv_trl.core.failures import ClassifiedError, FailureRule
from agentenv_trl.core.settings import Settings
from agentenv_trl.workers.host import Host, WorldRequest, WorldResponse
from agentenv_trl.workers.places import checked_worker_limit
from agentenv_trl.workers.pool import WorkerPool
from agentenv_trl.workers.proxy import HostProcess, ProxyBackend
from agentenv_trl.workers.worker import Worker


class ProcessBackend(ProxyBackend):
    def __init__(self, inner: Backend, settings: Settings, runner_kwargs: dict[str, Any]) -> None:
        super().__init__(inner, settings, runner_kwargs)
        rule = FailureRule(settings.faults, has_own_process=True)
        self._pool = WorkerPool(partial(Host, inner, rule), checked_worker_limit(runner_kwargs))

    def prepare(self, afresh: bool = False) -> None:
        self._pool.prepare(afresh)

    async def place(self, episode: int, finish: Callable[[], None], can_wait: bool) -> HostProcess:
        worker = await self._pool.take(can_wait, self._settings.reset_timeout)
        return _WorkerHost(self._pool, worker, episode, finish)

    async def close(self) -> None:
        await self._pool.close()


class _WorkerHost:
    def __init__(self, pool: WorkerPool, worker: Worker, episode: int, finish: Callable[[], None]) -> None:
        self.call_slots = asyncio.Semaphore()
        self.retired = False
        self._pool, self._worker = pool, worker
        self._watching = asyncio.create_task(self._watch(episode, finish))

    @property
    def alive(self) -> bool:
        return self._worker.alive

    async def ask(self, request: WorldRequest) -> WorldResponse:
        answer: WorldResponse = await self._worker.call("serve", request)
        if isinstance(answer.error, ClassifiedError):
            self.retired = True  # The failure may have damaged the worker.
        return answer

    async def ping(self) -> object:
        return await self._worker.call("ping")

    def kill(self, why: str) -> None:
        self._worker.kill()

    async def vacate(self, episode: int) -> None:
        self._watching.cancel()
        await self._pool.give_back(self._worker, is_reusable=not self.retired)

    async def _watch(self, episode: int, finish: Callable[[], None]) -> None:
        with contextlib.suppress(CrashError):  # The episode's next call reports the worker's death.
            if await self._worker.call("next_finished") == episode:
                finish()
