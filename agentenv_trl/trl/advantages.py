"""From rewards to advantages: failures rank last, equal rewards teach nothing, and each turn may get its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object

from agentenv_trl.core.ranking import Standing, ranked
from agentenv_trl.trl.adapter import Batch
from agentenv_trl.trl.rollouts import Rollout
from agentenv_trl.utils.trl_helpers import nanstd

_EPSILON = 1e-4  # This is TRL's own value.


class Round(NamedTuple):
    """One call of TRL's generation and scoring. `batch` is this rank's, and the other fields cover all ranks."""

    batch: Batch
    rewards: list[float]
    """Each rollout's total, which is NaN if it is unscored."""
    is_equal: list[bool | None]
    """For each group, whether its rewards are equal. It is `None` if fewer than two rollouts were scored."""

    @classmethod
    def of(cls, batch: Batch, rewards: Any, weights: Any, is_summed: bool, group_size: int) -> "Round":
        """`rewards` has a column for each function. Unless they are summed first, each is normalised by itself."""
        totals = (rewards * weights.to(rewards.device)).nansum(dim=1).masked_fill(rewards.isnan().all(dim=1), math.nan)
        return cls(batch, totals.tolist(), _equal_groups(totals[:, None] if is_summed else rewards, group_size))

    def without_rounding_noise(self) -> "Round":
        """TRL gives equal rewards an advantage of up to 1e-3, from rounding. This makes it 0."""
        groups = self.batch.own("group")
        return self._replace(batch=self.batch.scaled(groups.new_tensor([not each for each in self.is_equal])[groups]))


def _equal_groups(rewards: torch.Tensor, group_size: int) -> list[bool | None]:
    groups = rewards.view(-1, group_size, rewards.size(1))
    missing = groups.isnan()
    differs = groups.masked_fill(missing, -math.inf).amax(dim=1) > groups.masked_fill(missing, math.inf).amin(dim=1)
    scored = (~missing.all(dim=2)).sum(dim=1).tolist()
    return [None if count < 2 else not any(row) for count, row in zip(scored, differs.tolist(), strict=True)]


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


class TurnRewards(NamedTuple):
    loss_mask: list[int]
    lengths: list[int]
    """How many of the tokens with loss belong to each turn."""
    earned_before: list[float]
    """For each turn, and then once more for the end."""

    @classmethod
    def of(cls, rollout: Rollout, loss_mask: list[int]) -> "TurnRewards":
        lengths = [length for segment in rollout.played.segments for length in segment.turn_lengths]
        earned = [*rollout.episode.earned_before, sum(rollout.episode.rewards)]
        # Without the world's score, what it gave on the way is no part of the total either.
        is_scored = rollout.played.outcome.fault is None and rollout.played.outcome.reward is not None
        return cls(loss_mask, lengths, earned if is_scored else [0.0] * len(earned))


def by_turn(played: Round, turns: Sequence[TurnRewards], standings: Mapping[int, Standing], trainer: Any) -> Round:
    """Give each turn's tokens the advantage of the reward from that turn on. Every rank calls this with its `turns`.

    A turn's return is its rollout's total reward, less what the world gave before that turn. Its baseline is the
    group's mean return at the same turn. Where no world gives rewards on the way, every turn gets TRL's own advantage.
    """
    earned = gather_object([each.earned_before for each in turns])
    most, size = max(map(len, earned)), trainer.num_generations
    before = torch.tensor([each + each[-1:] * (most - len(each)) for each in earned], dtype=torch.float32)
    # The column for the end is left out, unless it is the only one.
    returns = (torch.tensor(played.rewards)[:, None] - trainer.world_weight * before)[:, : max(1, most - 1)]
    returns = rank_rewards(returns, [1.0] * returns.size(1), standings, size)
    is_equal = _equal_groups(returns, size)
    advantages = _normalised(returns.view(-1, size, returns.size(1)), trainer.scale_rewards)
    advantages[torch.tensor([bool(each) for each in is_equal])] = 0
    mine = advantages.flatten(0, 1).chunk(trainer.accelerator.num_processes)[trainer.accelerator.process_index]
    per_token = torch.zeros(len(played.batch), played.batch.width)
    for row, own, (loss_mask, lengths, _) in zip(per_token, mine, turns, strict=True):
        places = torch.tensor(loss_mask).nonzero()[:, 0]
        row[places] = own[: len(lengths)].repeat_interleave(torch.tensor(lengths, dtype=torch.long))[: len(places)]
    return played._replace(
        batch=played.batch.with_advantages(per_token.to(trainer.accelerator.device)), is_equal=is_equal
    )


def _normalised(returns: Any, scale_rewards: str) -> Any:
    """`returns` has the shape (groups, rollouts, turns).

    The scale is the widest spread of any turn. A scale for each turn would make the least difference count in full.
    """
    advantages = returns - returns.nanmean(dim=1, keepdim=True)
    if scale_rewards != "none":
        pooled = returns if scale_rewards == "group" else returns.flatten(0, 1)[None]
        advantages /= nanstd(pooled, dim=1, keepdim=True).nan_to_num().amax(dim=2, keepdim=True) + _EPSILON
    return advantages.nan_to_num()
