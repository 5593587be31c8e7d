"""The rewards that depend on a whole group, which may be spread over several ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.core import runtime
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.ranking import Standing, ranked
from agentenv_trl.rollout import judging
from agentenv_trl.rollout.loop import together
from agentenv_trl.trl.rollouts import Rollout


def defer_judging(rollouts: Sequence[Rollout]) -> None:
    for rollout in rollouts:
        if (suite := rollout.suite) and suite.settings.judge and suite.settings.judge.compare:
            suite.supervisor.judged_in_groups.add(rollout.episode)


def judge_groups(rollouts: Sequence[Rollout], size: int) -> None:
    """Every rank must call this."""
    waiting = [
        (each.row, judging.transcript(each.episode, each.played.outcome))
        for each in rollouts
        if each.suite and each.episode in each.suite.supervisor.awaiting_verdicts
    ]
    if transcripts := gather_object(waiting):
        _rank_groups({each.row: each for each in rollouts}, transcripts, size)


def rank_rewards(rewards: Any, weights: Sequence[float], standings: Mapping[int, Standing], size: int) -> Any:
    """Apply `ranked` to each column of all ranks' rewards, since TRL may normalise each by itself.

    `standings` lacks the rows of plain TRL classes, whose rewards stay as they are.
    """
    rows = rewards.tolist()
    for start in range(0, len(rows), size):
        if start not in standings:
            continue
        group = rows[start : start + size]
        its_standings = _with_missing_parts(group, [standings[row] for row in range(start, start + len(group))])
        for column, weight in enumerate(weights):
            sign = math.copysign(1, weight)
            for row, reward in zip(group, ranked([sign * row[column] for row in group], its_standings), strict=True):
                row[column] = math.nan if reward is None else sign * reward
    return rewards.new_tensor(rows)


def _with_missing_parts(group: list[list[float]], standings: list[Standing]) -> list[Standing]:
    """A rollout is incomplete if it lacks a reward that another of its group has."""
    given = [{column for column, reward in enumerate(row) if math.isfinite(reward)} for row in group]
    scored = [columns for columns, standing in zip(given, standings, strict=True) if standing is not Standing.UNSCORED]
    expected = set[int]().union(*scored)
    return [
        Standing.INCOMPLETE if columns != expected and standing in (Standing.COMPLETE, Standing.CUT_OFF) else standing
        for columns, standing in zip(given, standings, strict=True)
    ]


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
            supervisor.log.failed(rollout.played.outcome)


def _rescore(rollout: Rollout, outcome: Outcome) -> None:
    rollout.played = replace(rollout.played, outcome=outcome)
    rollout.episode.outcome = runtime.AwaitableFuture()  # `get_reward` and reward functions read it from here.
    rollout.episode.outcome.set_result(outcome)
