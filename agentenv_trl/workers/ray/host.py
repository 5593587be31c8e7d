"""The class of our Ray actors."""

import asyncio
import os
import secrets
import tempfile

import ray

from agentenv_trl.core import runtime
from agentenv_trl.core.janitor import remove_after_exit
from agentenv_trl.workers.host import Host, WorldRequest, WorldResponse
from agentenv_trl.workers.ray.packing import PackedBackend


class ActorHost:
    """Ray calls the methods on a loop of its own, and they pass the work to ours."""

    def __init__(self, packed: PackedBackend) -> None:
        self._host = Host(*packed.unpack())
        self._folder = os.path.join(tempfile.gettempdir(), f"agentenv-actor-{secrets.token_hex(6)}")

    async def location(self) -> tuple[str, str]:
        """The id of the actor's node, and the actor's temporary folder there."""
        return ray.get_runtime_context().get_node_id(), self._folder

    async def next_finished(self) -> int:
        return await asyncio.wrap_future(runtime.submit(self._host.next_finished()))

    async def ping(self) -> None:
        await asyncio.wrap_future(runtime.submit(self._host.ping()))

    async def serve(self, request: WorldRequest) -> WorldResponse:
        if request.phase == "reset":
            # With all temporary files in one folder, those of a killed actor can be swept up.
            remove_after_exit(self._folder)  # a driver that was killed sweeps nothing
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            tempfile.tempdir = self._folder
        return await asyncio.wrap_future(runtime.submit(self._host.serve(request)))
