"""A pool of Ray actors. Episodes share the actors and never wait for one, so a batch of any size gets played."""

import asyncio
import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import ray
from pydantic import BaseModel, Field
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from agentenv_trl.core.errors import CrashError, SetupError, WorldError, logger
from agentenv_trl.workers.interface import Worker, WorkerPool, checked_runner_kwargs
from agentenv_trl.workers.ray.actor import Actor, PackedService
from agentenv_trl.workers.ray.cluster import connection

# Actors reserve no CPU, so a pool never waits for another pool or for the trainer's own actors.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
# An actor that Ray restarted would have forgotten its worlds. Calls are limited on our side.
_FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 100_000, "lifetime": None, "name": None}
_KILL_SECONDS = 10
_LEAVE_SECONDS = 30


class RayOptions(BaseModel, frozen=True, allow_inf_nan=False):
    """The `runner_kwargs`."""

    actors: Annotated[int, Field(ge=1)] | None = None
    concurrency: Annotated[int, Field(ge=1)] = 1
    address: str | None = None
    actor_options: dict[str, Any] = Field(default_factory=dict)
    start_timeout: Annotated[float, Field(gt=0)] = 300


class RayWorker(Worker):
    def __init__(self, create: Callable[[], Any], concurrency: int) -> None:
        super().__init__(concurrency)
        self.episodes = 0
        self.has_started = self.is_slow_to_start = False
        self.start_ended = asyncio.Event()
        """This is set once the actor has started, or has failed to."""
        self._actor: Any = None
        self._loss: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.life = asyncio.create_task(self._live(create))

    @property
    def alive(self) -> bool:
        return not self._loss.done()

    async def call(self, method: str, *arguments: Any) -> Any:
        self.raise_if_lost()
        try:
            return await self._wait(self._actor.call.remote(method, *arguments))
        except WorldError as error:
            # Any call that was running may have killed the actor. The episodes that were idle or queued cannot have.
            raise CrashError(str(error), "worker_died") if error.cause == "actor_died" else error from None

    def kill(self, why: str) -> None:
        self._lose(WorldError(f"its Ray actor was killed, since {why}", "actor_killed"))

    def raise_if_lost(self) -> None:
        if not ray.is_initialized():  # At the next call, Ray would start a new cluster by itself.
            self._lose(SetupError("Ray was shut down while worlds were in use. Close the AgentEnv first."))
        if not self.alive:
            raise copy.copy(self._loss.result())  # Each episode's traceback needs an exception of its own.

    async def _wait(self, reference: Any) -> Any:
        result = asyncio.wrap_future(reference.future())
        try:
            await asyncio.wait([result, self._loss], return_when=asyncio.FIRST_COMPLETED)
            if result.done():
                return result.result()
        except RayError as error:
            if isinstance(error, RayTaskError) and self.has_started:
                raise  # One call could not be unpickled, but the actor is still healthy.
            self._lose(_explain(error, self.has_started))
        finally:
            result.cancel()
        self.raise_if_lost()
        return None

    def _lose(self, loss: Exception) -> None:
        if self.alive:
            self.retired = True
            self._loss.set_result(loss)
            self.start_ended.set()

    async def _live(self, create: Callable[[], Any]) -> None:
        try:
            self.raise_if_lost()
            self._actor = await asyncio.to_thread(create)
            await self._wait(self._actor.wait_for_start.remote())
            self.has_started = True
            self.start_ended.set()
            await self._wait(self._actor.wait_for_death.remote())
        except Exception as error:
            self._lose(_explain(error, self.has_started))
        if self._actor is not None and ray.is_initialized():
            with contextlib.suppress(RayError, TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await asyncio.to_thread(ray.kill, self._actor)
                    await self._actor.wait_for_death.remote()
        self._actor = None


def _explain(error: Exception, has_started: bool) -> Exception:
    if not has_started and (
        not isinstance(error, RayError)
        or isinstance(error, RuntimeEnvSetupError | RayTaskError)
        or getattr(error, "actor_init_failed", False)
    ):
        return SetupError(
            "A Ray actor cannot load the world. Check `actor_options`, and install agentenv_trl and the world's "
            f"imports on every node.\n{error}"
        )
    return WorldError(f"its Ray actor died: {' '.join(str(error).split())}", "actor_died")


class RayPool(WorkerPool[RayWorker]):
    """It connects to Ray at the first episode, and starts actors as episodes need them."""

    def __init__(self, service: PackedService, runner_kwargs: Mapping[str, Any]) -> None:
        self._options = options = checked_runner_kwargs(RayOptions, runner_kwargs)
        if fixed := sorted(options.actor_options.keys() & _FIXED_OPTIONS.keys()):
            raise SetupError(f"The pool sets {', '.join(fixed)} itself. Take that out of `actor_options`.")
        try:
            actor_class = ray.remote(**_DEFAULT_OPTIONS | options.actor_options | _FIXED_OPTIONS)(Actor)
        except (ValueError, TypeError) as error:
            raise SetupError(f"Ray refuses `actor_options`: {error}") from None
        self._create = partial(actor_class.remote, service)
        self._joining: asyncio.Task[int] | None = None
        self._workers: list[RayWorker] = []
        self._size = 0

    async def take(self, can_wait: bool) -> RayWorker:
        """The worker that has the fewest episodes."""
        await self._join()
        while True:
            worker = self._emptiest()
            worker.episodes += 1
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(worker.start_ended.wait(), self._options.start_timeout)
                if not worker.has_started:
                    worker.raise_if_lost()
            except BaseException:
                await self.give_back(worker)
                raise
            if worker.has_started and worker.alive:
                return worker
            await self.give_back(worker)
            if worker.alive and not worker.is_slow_to_start:
                worker.is_slow_to_start = True
                logger.warning("A Ray actor has not started yet, so its episodes go to others. Is the cluster full?")

    async def give_back(self, worker: RayWorker) -> None:
        worker.episodes -= 1
        if worker.retired and not worker.episodes:
            worker.kill("it was retired")

    async def close(self) -> None:
        self._size = 0
        for worker in self._workers:
            worker.kill("the AgentEnv was closed")
        await asyncio.gather(*(worker.life for worker in self._workers))
        if self._joining is not None:
            await asyncio.wait([asyncio.create_task(_leave(self._joining))], timeout=_LEAVE_SECONDS)

    async def _join(self) -> None:
        self._joining = self._joining or asyncio.create_task(connection.join(self._options.address))
        await asyncio.wait([self._joining], timeout=self._options.start_timeout)
        if not self._joining.done():
            raise SetupError(f"Ray did not answer within start_timeout={self._options.start_timeout:g} s.")
        if error := self._joining.exception():
            raise SetupError(str(error))
        self._size = self._options.actors or self._joining.result()

    def _emptiest(self) -> RayWorker:
        usable = [worker for worker in self._serving() if worker.has_started or not worker.is_slow_to_start]
        best = min(usable, key=lambda worker: (worker.episodes, not worker.has_started), default=None)
        if (best is None or best.episodes) and len(self._serving()) < self._size:
            return self._start()
        if best is None:
            raise SetupError(
                f"No Ray actor started within start_timeout={self._options.start_timeout:g} s. "
                f"Check that the cluster has room for actor_options={self._options.actor_options}."
            )
        return best

    def _serving(self) -> list[RayWorker]:
        return [worker for worker in self._workers if not worker.retired]

    def _start(self) -> RayWorker:
        worker = RayWorker(self._create, self._options.concurrency)
        self._workers.append(worker)
        worker.life.add_done_callback(lambda _: self._replace(worker))
        return worker

    def _replace(self, worker: RayWorker) -> None:
        self._workers.remove(worker)
        # An actor that never started is replaced only on demand. Otherwise a failing start would loop forever.
        if worker.has_started and len(self._serving()) < self._size and ray.is_initialized():
            self._start()


async def _leave(joining: "asyncio.Task[int]") -> None:
    with contextlib.suppress(SetupError):
        await joining
        await connection.leave()
