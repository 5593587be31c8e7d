"""The rewards that depend on a whole group, which may be spread over several ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.core import runtime
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.rollout import judging
from agentenv_trl.rollout.policy import Trajectory, together
from agentenv_trl.trl.rollouts import Rollout


def defer_judging(rollouts: Sequence[Rollout]) -> None:
    for rollout in rollouts:
        if (source := rollout.source) and source.settings.judge and source.settings.judge.compare:
            source.supervisor.judged_in_groups.add(rollout.episode)


def rank_groups(rollouts: Sequence[Rollout], played: Sequence[Trajectory], size: int, rank: int) -> list[Trajectory]:
    """Have a judge that compares rank each group. Every rank must call this.

    The rank that has a group's first unjudged rollout asks the judge for all.
    """
    mine = dict(enumerate(zip(rollouts, played, strict=True), rank * len(rollouts)))
    waiting = [
        (row, judging.transcript(own.episode, each.outcome))
        for row, (own, each) in mine.items()
        if own.source and own.episode in own.source.supervisor.awaiting_verdicts
    ]
    groups: dict[int, dict[int, Any]] = {}
    for row, transcript in gather_object(waiting):
        groups.setdefault(row // size, {})[row] = transcript
    if not groups:
        return list(played)

    async def ask(group: dict[int, Any]) -> list[tuple[int, Any]]:
        episode = mine[min(group)][0].episode
        verdicts = await judging.verdicts(episode.supervisor.settings, episode.task, list(group.values()))
        return list(zip(group, verdicts, strict=True))

    answers = runtime.run(together(ask(group) for group in groups.values() if min(group) in mine))
    verdicts = dict(gather_object([pair for answer in answers for pair in answer]))
    return [_judged(own, each, verdicts[row]) if row in verdicts else each for row, (own, each) in mine.items()]


def _judged(rollout: Rollout, played: Trajectory, verdict: Any) -> Trajectory:
    episode = rollout.episode
    outcome = judging.with_verdict(episode.supervisor.settings, played.outcome, verdict)
    episode.supervisor.log.unscored(outcome)
    return _with_outcome(rollout, played, outcome)


def put_crashes_last(
    rollouts: Sequence[Rollout], played: Sequence[Trajectory], size: int, rank: int
) -> list[Trajectory]:
    """An agent's crash earns no more than the worst of its group. Every rank must call this."""
    rewards = gather_object([None if each.outcome.fault else each.outcome.reward for each in played])
    result = list(played)
    for at, (rollout, each) in enumerate(zip(rollouts, played, strict=True)):
        if each.outcome.crash is not None:
            start = (rank * len(played) + at) // size * size
            worst = min(reward for reward in rewards[start : start + size] if reward is not None)
            result[at] = _with_outcome(rollout, each, replace(each.outcome, reward=worst))
    return result


def _with_outcome(rollout: Rollout, played: Trajectory, outcome: Outcome) -> Trajectory:
    rollout.episode.outcome = runtime.AwaitableFuture()  # `get_reward` and reward functions read it from here.
    rollout.episode.outcome.set_result(outcome)
    return replace(played, outcome=outcome)
