"""The rewards that depend on a whole group, which may be spread over several ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.core import runtime
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.rollout import judging
from agentenv_trl.rollout.policy import together
from agentenv_trl.trl.rollouts import Rollout


def defer_judging(rollouts: Sequence[Rollout]) -> None:
    for rollout in rollouts:
        if (source := rollout.source) and source.settings.judge and source.settings.judge.compare:
            source.supervisor.judged_in_groups.add(rollout.episode)


def settle_groups(rollouts: Sequence[Rollout], size: int, is_training: bool) -> None:
    """Every rank must call this. One gather tells them all which of the further steps the batch needs."""
    waiting = [
        (each.row, judging.transcript(each.episode, each.played.outcome))
        for each in rollouts
        if each.source and each.episode in each.source.supervisor.awaiting_verdicts
    ]
    has_crash = is_training and any(each.played.outcome.crash for each in rollouts)
    waiting_by_rank, crash_by_rank = zip(*gather_object([(waiting, has_crash)]), strict=True)
    if any(waiting_by_rank):
        _rank_groups({each.row: each for each in rollouts}, chain(*waiting_by_rank), size)
    if any(crash_by_rank):
        _put_crashes_last(rollouts, size)


def _rank_groups(mine: dict[int, Rollout], transcripts: Iterable[tuple[int, Any]], size: int) -> None:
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
            supervisor.log.unscored(rollout.played.outcome)


def _put_crashes_last(rollouts: Sequence[Rollout], size: int) -> None:
    """An agent's crash earns no more than the worst of its group."""
    rewards = gather_object([None if each.played.outcome.fault else each.played.outcome.reward for each in rollouts])
    for rollout in rollouts:
        if rollout.played.outcome.crash is not None:
            start = rollout.row // size * size
            worst = min(reward for reward in rewards[start : start + size] if reward is not None)
            _rescore(rollout, replace(rollout.played.outcome, reward=worst))


def _rescore(rollout: Rollout, outcome: Outcome) -> None:
    rollout.played = replace(rollout.played, outcome=outcome)
    rollout.episode.outcome = runtime.AwaitableFuture()  # `get_reward` and reward functions read it from here.
    rollout.episode.outcome.set_result(outcome)
