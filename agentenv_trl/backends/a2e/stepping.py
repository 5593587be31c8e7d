"""Steps that arrive together travel as one `env/batch_step/req`, where the host serves it."""

import asyncio
import contextlib
from typing import Literal, NamedTuple

from agentenv_trl.backends.a2e.protocol import HostError, Message, Observation, checked, protocol_error
from agentenv_trl.backends.a2e.sessions import HostSession, SessionPool
from agentenv_trl.core.errors import CrashError, WorldError, logger

Scope = Literal["host", "session", "off"]
"""A batch may name any episode on the host, or only one session's episodes. With "off" there are no batches."""

_GATHER_SECONDS = 0.005
_MAX_GATHERS = 10


class _Step(NamedTuple):
    session: HostSession
    episode_id: str
    action: Message
    reply: "asyncio.Future[Message | None]"
    """`None` says that the step has not run, and is to be sent by itself."""


class Stepper:
    def __init__(self, scope: Scope, timeout: float) -> None:
        self.scope = scope
        self._batching, self._timeout = scope != "off", timeout
        self._waiting: list[_Step] = []
        self._batches: set[asyncio.Task[None]] = set()

    async def step(self, session: HostSession, episode_id: str, action: Message) -> Message:
        if self._batching:
            session.raise_if_failed()
            step = _Step(session, episode_id, action, asyncio.get_running_loop().create_future())
            if not self._waiting:
                self._batches.add(batch := asyncio.create_task(self._run_batch()))
                batch.add_done_callback(self._batches.discard)
            self._waiting.append(step)
            if (reply := await step.reply) is not None:
                return reply
        return await session.request("env/step/req", self._timeout, episode_id=episode_id, action=action)

    async def _run_batch(self) -> None:
        for _ in range(_MAX_GATHERS):
            count = len(self._waiting)
            await asyncio.sleep(_GATHER_SECONDS)
            if count == len(self._waiting):
                break
        steps, self._waiting = [step for step in self._waiting if not step.reply.done()], []
        results: list[Message | Exception | None] = [None] * len(steps)
        try:
            if len(steps) > 1:
                results[:] = await self._send(steps)
        except HostError as error:
            # With single steps, we can tell which rollout caused an error.
            self._batching = False
            logger.warning("A2E: going on with single steps, since %s", error)
            if not error.unserved:  # Some may have run, so none is sent again.
                results[:] = [CrashError(str(error), "batch_error")] * len(steps)
        except Exception as error:
            results[:] = [error] * len(steps)
        for step, result in zip(steps, results, strict=True):
            if not step.reply.done():
                step.reply.set_exception(result) if isinstance(result, Exception) else step.reply.set_result(result)

    async def _send(self, steps: list[_Step]) -> list[Message | Exception]:
        episode_ids, actions = [step.episode_id for step in steps], [step.action for step in steps]
        reply = await steps[0].session.request(
            "env/batch_step/req", self._timeout, episode_ids=episode_ids, actions=actions
        )
        results = reply.get("results")
        if not isinstance(results, list) or [type(result) for result in results] != [dict] * len(steps):
            raise protocol_error(f"no list of {len(steps)} results in answer to a batch step")
        return [HostError("env/step/req", result) if result.get("type") == "error" else result for result in results]


async def find_scope(pool: SessionPool, reset: Message, reset_timeout: float) -> Scope:
    """The protocol does not say which episodes a batch may name, so this tries it out, without any step."""
    async with pool.borrow() as first:
        try:
            try:
                await first.request("env/batch_step/req", first.brief_seconds, episode_ids=[], actions=[])
            except HostError as error:
                if error.unserved:
                    return "off"
            async with pool.borrow() as second:
                if await _tells_apart(first, second, reset, reset_timeout):
                    return "host"
            if await _tells_apart(first, first, reset, reset_timeout):
                return "session"
            logger.warning("A2E: using single steps, since the host tells no two episodes apart. See `batch_step`.")
        except (WorldError, TimeoutError) as error:
            logger.warning("A2E: using single steps, since trying out the host's batch step failed: %s", error)
    return "off"


async def _tells_apart(owner: HostSession, asker: HostSession, reset: Message, timeout: float) -> bool:
    """Whether `asker`, with a newer episode of its own, can still reach one that `owner` started."""
    episodes = []
    for session in (owner, asker):
        reply = await session.request("env/reset/req", timeout, **reset)
        episodes.append(checked(Observation, reply.get("obs")).episode_id)
    try:
        reply = await asker.request("env/observe/req", episode_id=episodes[0])
        reached = checked(Observation, reply.get("obs")).episode_id == episodes[0] != episodes[1]
    except HostError:
        reached = False
    for session, episode_id in zip((owner, asker), episodes, strict=True):
        with contextlib.suppress(HostError):  # The second reset may have closed the first episode.
            await session.request("env/close/req", episode_id=episode_id)
    return reached
