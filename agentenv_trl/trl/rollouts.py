"""Plays the batch that TRL has reset, and has a judge compare the rollouts of each group where the user asks for it."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.chat.tokens import Tools
from agentenv_trl.core import runtime
from agentenv_trl.core.content import Messages, defuse
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.score import NO_SCORE
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.env.factory import BoundTool, playing_in
from agentenv_trl.rollout import judging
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


def defer_judging(rollouts: Sequence[Rollout]) -> None:
    """A judge that compares rollouts must wait until their whole group has been played."""
    for rollout in rollouts:
        if (suite := rollout.suite) and suite.settings.judge and suite.settings.judge.compare:
            suite.supervisor.judged_in_groups.add(rollout.episode)


def judge_groups(rollouts: Sequence[Rollout], size: int) -> None:
    """A group may be spread over several ranks, so every rank must call this."""
    waiting = [
        (each.row, judging.transcript(each.episode, each.played.outcome))
        for each in rollouts
        if each.suite and each.episode in each.suite.supervisor.awaiting_verdicts
    ]
    if transcripts := gather_object(waiting):
        _compare_groups({each.row: each for each in rollouts}, transcripts, size)


def _compare_groups(mine: dict[int, Rollout], transcripts: Iterable[tuple[int, Any]], size: int) -> None:
    """The rank that has a group's first unjudged rollout asks the judge for all."""
    groups: dict[int, dict[int, Any]] = {}
    for row, transcript in transcripts:
        groups.setdefault(row // size, {})[row] = transcript

    async def ask(group: dict[int, Any]) -> list[tuple[int, Any]]:
        episode = mine[min(group)].episode
        verdicts = await judging.verdicts(episode.supervisor.settings, episode.task, list(group.values()))
        return list(zip(group, verdicts, strict=True))

    answers = runtime.run(together(ask(group) for group in groups.values() if min(group) in mine))
    for row, verdict in gather_object(list(chain(*answers))):
        if rollout := mine.get(row):
            supervisor = rollout.episode.supervisor
            _rescore(rollout, judging.with_verdict(supervisor.settings, rollout.played.outcome, verdict))
            supervisor.log.failed(rollout.played.outcome)


def _rescore(rollout: Rollout, outcome: Outcome) -> None:
    rollout.played = replace(rollout.played, outcome=outcome)
    rollout.episode.outcome = runtime.AwaitableFuture()  # `get_reward` and reward functions read it from here.
    rollout.episode.outcome.set_result(outcome)
