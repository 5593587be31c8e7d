"""The trainer's handle on one Ray actor. It starts the actor, queues its calls, and cleans up after it dies."""

import asyncio
import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agentenv_trl.core.errors import CrashError, SetupError, WorldError, logger
from agentenv_trl.core.folder import delete_tree
from agentenv_trl.workers.host import WorldRequest, WorldResponse

_SWEEP_SECONDS = 10


class Actor:
    """Everything here runs on the loop."""

    def __init__(self, create: Callable[[], Any], concurrency: int) -> None:
        self.episodes: dict[int, Callable[[], None]] = {}
        """For each episode placed here, its world's `finish`."""
        self.call_slots = asyncio.Semaphore(concurrency)
        self.start_ended = asyncio.Event()
        """Set once it has started, or has failed to."""
        self.started = self.overdue = self.retired = False
        self._handle: Any = None
        self._used = False
        self._location: tuple[str, str] | None = None
        self._lost: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.life = asyncio.create_task(self._live(create))

    @property
    def alive(self) -> bool:
        return not self._lost.done()

    def raise_if_lost(self) -> None:
        if not ray.is_initialized():  # at the next call, Ray would start a new cluster by itself
            self._lose(SetupError("Ray was shut down while worlds were in use. Close the AgentEnv first."))
        if not self.alive:
            raise copy.copy(self._lost.result())  # each episode's traceback needs an exception of its own

    async def ask(self, request: WorldRequest) -> WorldResponse:
        self._used = True
        self.raise_if_lost()
        try:
            answer: WorldResponse = await self._call("serve", request)
        except WorldError as error:
            # Any call that was running may have killed the actor. The episodes that were idle or queued cannot have.
            raise CrashError(str(error), "worker_died") if error.cause == "actor_died" else error from None
        return answer

    async def ping(self) -> object:
        return await self._call("ping")

    def kill(self, why: str) -> None:
        self._lose(WorldError(f"its Ray actor was killed, since {why}", "actor_killed"))

    async def vacate(self, episode: int) -> None:
        self.episodes.pop(episode, None)
        if self.retired and not self.episodes:
            self.kill("it was retired")

    async def _call(self, method: str, *arguments: Any) -> Any:
        self.raise_if_lost()
        result = asyncio.wrap_future(getattr(self._handle, method).remote(*arguments).future())
        try:
            await asyncio.wait([result, self._lost], return_when=asyncio.FIRST_COMPLETED)
            if result.done():
                return result.result()
        except RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) and self.started:
                raise  # one request could not be unpickled, but the actor is still healthy
            self._lose(_explain(error, self.started))
        finally:
            result.cancel()
        self.raise_if_lost()
        return None

    def _lose(self, loss: Exception) -> None:
        if self.alive:
            self.retired = True
            self._lost.set_result(loss)
            self.start_ended.set()

    async def _live(self, create: Callable[[], Any]) -> None:
        try:
            self.raise_if_lost()
            self._handle = await asyncio.to_thread(create)
            self._location = await self._call("location")
            self.started = True
            self.start_ended.set()
            while True:  # this open call also fails at once if the actor dies while it is idle
                episode = await self._call("next_finished")
                if finish := self.episodes.get(episode):
                    finish()
        except Exception as error:
            self._lose(_explain(error, self.started))
        try:
            await asyncio.wait_for(self._kill_and_clean_up(), _SWEEP_SECONDS)
        except (RayError, OSError) as error:
            logger.warning("Could not clean up after a Ray actor (node, folder: %s): %r", self._location, error)

    async def _kill_and_clean_up(self) -> None:
        if self._handle is not None and ray.is_initialized():
            await asyncio.to_thread(ray.kill, self._handle)
            with contextlib.suppress(RayError):
                while True:  # until Ray confirms the death
                    await self._handle.next_finished.remote()
        self._handle = None
        if self._used and self._location is not None:
            await sweep(*self._location)


async def sweep(node: str, folder: str) -> None:
    """Remove a dead actor's folder, with the workspaces in it."""
    if os.path.isdir(folder):
        await asyncio.to_thread(delete_tree, Path(folder))
    elif ray.is_initialized():
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        await ray.remote(num_cpus=0, scheduling_strategy=there)(delete_tree).remote(Path(folder))


def _explain(error: Exception, started: bool) -> Exception:
    if not started and (
        not isinstance(error, RayError)
        or isinstance(error, RuntimeEnvSetupError | ray.exceptions.RayTaskError)
        or getattr(error, "actor_init_failed", False)
    ):
        return SetupError(
            "A Ray actor cannot load the world. Check `actor_options`, and install agentenv_trl and the world's "
            f"imports on every node.\n{error}"
        )
    return WorldError(f"its Ray actor died: {' '.join(str(error).split())}", "actor_died")
