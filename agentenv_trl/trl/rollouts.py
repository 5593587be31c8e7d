"""Plays the batch that TRL has reset. TRL's environments, tools and prompts go in, and trajectories come out."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.chat.tokens import Tools
from agentenv_trl.core.content import Messages, defuse
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.score import NO_SCORE
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.env.factory import BoundTool, playing_in
from agentenv_trl.rollout.loop import Trajectory, play, together
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.sampling.base import Sampler
from agentenv_trl.sampling.driver import Driver


class _NoWorld(World):
    """Gives an episode to a plain TRL class, or to a rollout with no environment. TRL itself scores those."""

    async def score(self, reply: str) -> Any:
        return NO_SCORE


@functools.cache
def _no_world() -> Suite:
    return Suite(ClassBackend(_NoWorld), [Task(id="row", prompt="")], Settings())


@dataclass
class Rollout:
    """One row of TRL's batch. `suite` is `None` unless its environment comes from `env.factory`."""

    suite: Suite | None
    episode: Episode
    policy: ModelPolicy
    prompt: Messages
    tools: Tools
    row: int
    """Its place in the batch of all ranks."""
    failed_calls: int = 0
    played: Trajectory = field(init=False)

    @classmethod
    def of(cls, environment: object, policy: ModelPolicy, prompt: Messages, tools: Tools, row: int) -> "Rollout":
        suite, episode = playing_in(environment) or (None, _no_world().start(_no_world().task("row")))
        return cls(suite, episode, policy, prompt, tools, row)

    def add_tools(self, tools: Mapping[str, Callable[..., Any]], driver: Driver, loop: Any) -> None:
        """Tools that are not the world's run where TRL runs them: on the trainer's thread, or on TRL's `loop`."""

        async def call(tool: Callable[..., Any], arguments: Any) -> Any:
            try:
                if inspect.iscoroutinefunction(tool):
                    result = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(tool(**arguments), loop))
                else:
                    result = await driver.call(lambda: tool(**arguments))
            except Exception as error:
                self.failed_calls += 1
                result = {"error": str(error)}
            return result if isinstance(result, list) else defuse(str(result))  # TRL takes a list as content blocks.

        others = {name: tool for name, tool in tools.items() if not isinstance(tool, BoundTool)}
        self.episode.other_tools = {name: functools.partial(call, tool) for name, tool in others.items()}


def play_batch(rollouts: Sequence[Rollout], sampler: Sampler) -> None:
    async def play_one(rollout: Rollout) -> None:
        rollout.played = await play(rollout.episode, rollout.policy, rollout.prompt, rollout.tools)

    async def watch_resets() -> None:
        for rollout in rollouts:
            await rollout.episode.opened
        sampler.resets_finished()

    try:
        sampler.run(together([*map(play_one, rollouts), watch_resets()]))
    except BaseException:
        for rollout in rollouts:
            rollout.episode.abort()
        raise


def group_size(trainer: Any) -> int:
    return int(trainer.num_generations if trainer.model.training else trainer.num_generations_eval)
