"""A process has one connection to Ray. We use the program's own, join an address, or start a private cluster."""

import asyncio
import atexit
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants

from agentenv_trl.core import runtime, shutdown
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.threads import JobThread, Returned, capture

_OBJECT_STORE_BYTES = 256 << 20  # Calls and results are text. Ray would reserve 30% of the memory.
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, this keeps Ray on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_process_group_cleanup_enabled": "true",  # What a world has spawned dies with its actor.
}

# Exit hooks run last to first. Importing Ray has just added one that disconnects, and teardowns must precede it.
atexit.register(shutdown.close_all)


class RayConnection:
    """All pools share this, and it disconnects when the last one leaves. Everything here runs on the loop."""

    def __init__(self) -> None:
        self._users = 0
        self._address: str | None = None
        self._thread: JobThread | None = None
        """Set while the connection is ours. Linux kills Ray's processes when the thread that started them ends."""
        self._lock = asyncio.Lock()

    async def join(self, address: str | None) -> int:
        """Connect, and return this training process's share of the CPUs."""
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        async with self._lock:
            if not ray.is_initialized():
                await self._connect(address)
            elif self._thread is not None and address != self._address:
                raise SetupError(
                    f"A process can use one Ray cluster, and another AgentEnv uses {self._address!r}, not {address!r}. "
                    "Give both the same `address`."
                )
            self._users += 1
            sharers = os.environ.get("LOCAL_WORLD_SIZE" if self._address == "local" else "WORLD_SIZE", "1")
        resources = await asyncio.to_thread(ray.cluster_resources)
        return max(1, int(resources.get("CPU", 1)) // int(sharers))

    async def leave(self) -> None:
        async with self._lock:
            self._users -= 1
            if not self._users and self._thread is not None:
                await self._disconnect()

    async def _connect(self, address: str) -> None:
        self._thread, self._address = self._thread or JobThread.lease(), address
        try:
            await self._on_thread(_start_private if address == "local" else partial(_init, address))
        except Exception as error:
            await self._disconnect()
            raise SetupError(f"Cannot start or reach Ray at {address!r}: {error}. Check `address`.") from error

    async def _disconnect(self) -> None:
        assert self._thread is not None
        await self._on_thread(partial(ray.shutdown, wait_for_processes=True))
        self._thread.release()
        self._thread = self._address = None

    async def _on_thread(self, function: Callable[[], object]) -> None:
        assert self._thread is not None
        done = runtime.AwaitableFuture[Returned]()
        self._thread.submit(lambda: done.set_result(capture(function)))
        if (error := (await done)[1]) is not None:
            raise RuntimeError(str(error) or repr(error))


def _init(address: str, **options: Any) -> None:
    # Ray's native handler takes SIGTERM for a crash, and aborts the process three seconds later, in mid-teardown.
    with mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, create=True):
        ray.init(address, logging_level=logging.ERROR, **options)


def _start_private() -> None:
    """Start Ray on loopback. It would listen on the machine's outside address, which it finds by way of 8.8.8.8.

    It also starts its dashboard's process even with the dashboard and usage statistics off, and that process asks
    three clouds' metadata services where it is. No option stops this, so that one step is skipped.
    """
    added = {name: value for name, value in _PRIVATE_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            _init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
    finally:
        for name in added:
            os.environ.pop(name, None)


connection = RayConnection()
