"""Places episodes on actors. An episode never waits for another to end, so a batch of any size gets played."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import ray
from pydantic import BaseModel, ConfigDict, Field

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.keywords import checked_keywords
from agentenv_trl.workers.ray.actor import Actor
from agentenv_trl.workers.ray.cluster import connection
from agentenv_trl.workers.ray.host import ActorHost
from agentenv_trl.workers.ray.packing import PackedBackend

# Actors reserve no CPU, so a pool never waits for another pool or for the trainer's own actors.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
# An actor that Ray restarted would have forgotten its worlds. Calls are limited on our side.
_FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 100_000, "lifetime": None, "name": None}
_LEAVE_SECONDS = 30


class RayOptions(BaseModel):
    """The `runner_kwargs`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    actors: Annotated[int, Field(ge=1)] | None = None
    concurrency: Annotated[int, Field(ge=1)] = 1
    address: str | None = None
    actor_options: dict[str, Any] = Field(default_factory=dict)
    start_timeout: Annotated[float, Field(gt=0)] = 300


def checked_options(keywords: dict[str, Any]) -> RayOptions:
    unknown, wrong = "`runner_kwargs` has no option {name!r}.", "runner_kwargs: {name}={value!r}: {why}."
    options = checked_keywords(RayOptions, keywords, unknown=unknown, wrong=wrong, unknown_error=SetupError)
    if fixed := sorted(options.actor_options.keys() & _FIXED_OPTIONS.keys()):
        raise SetupError(f"The pool sets {', '.join(fixed)} itself. Take that out of `actor_options`.")
    try:
        _actor_class(options)
    except (ValueError, TypeError) as error:
        raise SetupError(f"Ray refuses `actor_options`: {error}") from None
    return options


def _actor_class(options: RayOptions) -> Any:
    return ray.remote(**{**_DEFAULT_OPTIONS, **options.actor_options, **_FIXED_OPTIONS})(ActorHost)


class ActorPool:
    """Everything here runs on the loop. Actors start as episodes need them."""

    def __init__(self, packed: PackedBackend, options: RayOptions) -> None:
        self._options = options
        self._create = partial(_actor_class(options).remote, packed)
        self._joining = asyncio.create_task(connection.join(options.address))
        self._actors: list[Actor] = []
        self._size = 0

    async def place(self, episode: int, finish: Callable[[], None]) -> Actor:
        """The started actor that has the fewest episodes. The caller must `vacate` it."""
        await self._join()
        while True:
            actor = self._emptiest()
            actor.episodes[episode] = finish
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(actor.start_ended.wait(), self._options.start_timeout)
                if not actor.started:
                    actor.raise_if_lost()
            except BaseException:
                await actor.vacate(episode)
                raise
            if actor.started and actor.alive:
                return actor
            await actor.vacate(episode)
            if actor.alive and not actor.overdue:  # it is used again once it has started
                actor.overdue = True
                logger.warning("A Ray actor has not started yet, so its episodes go to others. Is the cluster full?")

    async def _join(self) -> None:
        await asyncio.wait([self._joining], timeout=self._options.start_timeout)
        if not self._joining.done():
            raise SetupError(f"Ray did not answer within start_timeout={self._options.start_timeout:g} s.")
        if error := self._joining.exception():
            raise SetupError(str(error))
        self._size = self._options.actors or self._joining.result()

    def _emptiest(self) -> Actor:
        usable = [actor for actor in self._serving() if actor.started or not actor.overdue]
        best = min(usable, key=lambda actor: (len(actor.episodes), not actor.started), default=None)
        if (best is None or best.episodes) and len(self._serving()) < self._size:
            return self._start()
        if best is None:
            raise SetupError(
                f"No Ray actor started within start_timeout={self._options.start_timeout:g} s. "
                f"Check that the cluster has room for actor_options={self._options.actor_options}."
            )
        return best

    def _serving(self) -> list[Actor]:
        return [actor for actor in self._actors if not actor.retired]

    def _start(self) -> Actor:
        actor = Actor(self._create, self._options.concurrency)
        self._actors.append(actor)
        actor.life.add_done_callback(lambda _: self._replace(actor))
        return actor

    def _replace(self, actor: Actor) -> None:
        self._actors.remove(actor)
        # An actor that never started is replaced only on demand. Otherwise a failing start would loop forever.
        if actor.started and len(self._serving()) < self._size and ray.is_initialized():
            self._start()

    async def close(self) -> None:
        self._size = 0
        for actor in self._actors:
            actor.kill("the AgentEnv was closed")
        await asyncio.gather(*(actor.life for actor in self._actors))
        await asyncio.wait([asyncio.create_task(self._leave())], timeout=_LEAVE_SECONDS)

    async def _leave(self) -> None:
        with contextlib.suppress(SetupError):
            await self._joining
            await connection.leave()
