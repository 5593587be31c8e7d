"""`runner="ray"`: worlds are played in the actors of a Ray cluster."""

from collections.abc import Callable
from typing import Any

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.settings import Settings
from agentenv_trl.workers.proxy import HostProcess, ProxyBackend
from agentenv_trl.workers.ray.packing import PackedBackend
from agentenv_trl.workers.ray.pool import ActorPool, checked_options


class RayBackend(ProxyBackend):
    def __init__(self, inner: Backend, settings: Settings, runner_kwargs: dict[str, Any]) -> None:
        super().__init__(inner, settings, runner_kwargs)
        self._options = checked_options(runner_kwargs)
        self._packed = PackedBackend.pack(inner, settings.rule)
        self._pool: ActorPool | None = None

    async def place(self, episode: int, finish: Callable[[], None], can_wait: bool) -> HostProcess:
        self._pool = self._pool or ActorPool(self._packed, self._options)
        return await self._pool.place(episode, finish)

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()
