"""A player plays many rollouts at once, and hands each one over as it ends."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.task import Task
from agentenv_trl.inspect.guessing import Guesser
from agentenv_trl.inspect.records import Messages
from agentenv_trl.rollout.expert import play_expert
from agentenv_trl.rollout.source import Source

_RANDOM_CALLS = 50


class Job(NamedTuple):
    source: Source
    task: Task
    seed: int


class Game(NamedTuple):
    """Without messages, the outcome's own stand for them."""

    outcome: Outcome
    prompt: Messages | None = None
    completion: Messages | None = None


@dataclass(frozen=True)
class Sampling:
    """Named as in `GRPOConfig` and `AgentGRPOTrainer`."""

    max_completion_length: int
    temperature: float
    stop_at_tool_call: bool
    chat_template_kwargs: Mapping[str, Any]
    top_p: float = 1.0
    repetition_penalty: float = 1.0


Games = Generator[tuple[Job, Game], None, None]


class Player:
    name: str
    sampling: Sampling | None = None

    def play(self, jobs: Sequence[Job], concurrency: int) -> Games:
        """Closing the generator aborts what is still open."""
        raise NotImplementedError


class OneByOnePlayer(Player):
    """Each episode goes at its own pace, on the loop that runs the worlds."""

    async def play_one(self, episode: Episode, seed: int) -> Game:
        raise NotImplementedError

    async def close(self) -> None:
        return None

    def play(self, jobs: Sequence[Job], concurrency: int) -> Games:
        ended: SimpleQueue[tuple[Job, Game] | None] = SimpleQueue()
        playing = runtime.submit(self._play_all(jobs, concurrency, ended.put))
        playing.add_done_callback(lambda _: ended.put(None))
        try:
            while (game := ended.get()) is not None:
                yield game
            playing.result()
        finally:
            playing.cancel()

    async def _play_all(self, jobs: Sequence[Job], concurrency: int, hand_over: Callable[[Any], object]) -> None:
        waiting = iter(jobs)

        async def work() -> None:
            for job in waiting:
                episode = job.source.start(job.task)
                try:
                    hand_over((job, await self.play_one(episode, job.seed)))
                finally:
                    episode.abort()
                await episode.closed  # a server has only so many sessions

        workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(jobs)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            await self.close()


class ScriptedPlayer(OneByOnePlayer):
    def __init__(self, name: str) -> None:
        self.name = name

    async def play_one(self, episode: Episode, seed: int) -> Game:
        return Game(await POLICIES[self.name](episode, random.Random(seed)))


async def play_random(episode: Episode, rng: random.Random) -> Outcome:
    """Made-up calls, until the world ends the game or it has had enough."""
    guesser = Guesser(episode.tools, rng)
    observation = await episode.opened
    guesser.read(f"{episode.task.messages[-1]['content']}\n{observation}")
    for _ in range((episode.task.max_calls or _RANDOM_CALLS) if episode.tools else 0):
        if episode.over:
            break
        guesser.read(await episode.call(*guesser.call(rng.choice(list(episode.tools)))))
    return await episode.end(Ending.REPLY, guesser.reply())


POLICIES: dict[str, Callable[[Episode, random.Random], Awaitable[Outcome]]] = {
    "expert": play_expert,
    "random": play_random,
}
