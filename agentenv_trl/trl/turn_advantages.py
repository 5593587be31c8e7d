"""Gives each turn's tokens the advantage of the reward from that turn on.

A turn's return is its rollout's total reward, less what the world gave before that turn. Its baseline is the group's
mean return at the same turn. Where no world gives rewards on the way, every turn gets TRL's own advantage.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from trl.trainer.utils import nanstd

from agentenv_trl.core.ranking import Standing
from agentenv_trl.trl.ranking import rank_rewards
from agentenv_trl.trl.rollouts import Rollout
from agentenv_trl.trl.task_sampling import Round, equal_groups

_EPSILON = 1e-4  # as in TRL


class Turns(NamedTuple):
    loss_mask: list[int]
    lengths: list[int]
    """How many of the tokens with loss belong to each turn."""
    earned_before: list[float]
    """For each turn, and then once more for the end."""

    @classmethod
    def of(cls, rollout: Rollout, loss_mask: list[int]) -> "Turns":
        lengths = [length for segment in rollout.played.segments for length in segment.turn_lengths]
        earned = [*rollout.episode.earned_before, sum(rollout.episode.rewards)]
        # Without the world's score, what it gave on the way is no part of the total either.
        is_scored = rollout.played.outcome.fault is None and rollout.played.outcome.solved is not None
        return cls(loss_mask, lengths, earned if is_scored else [0.0] * len(earned))


def by_turn(played: Round, turns: Sequence[Turns], standings: Mapping[int, Standing], trainer: Any) -> Round:
    """`turns` are this rank's. Every rank must call this."""
    earned = gather_object([each.earned_before for each in turns])
    most, size = max(map(len, earned)), trainer.num_generations
    before = torch.tensor([each + each[-1:] * (most - len(each)) for each in earned], dtype=torch.float32)
    # The column for the end is left out, unless it is the only one.
    returns = (torch.tensor(played.rewards)[:, None] - trainer.world_weight * before)[:, : max(1, most - 1)]
    returns = rank_rewards(returns, [1.0] * returns.size(1), standings, size)
    is_equal = equal_groups(returns, size)
    advantages = _normalised(returns.view(-1, size, returns.size(1)), trainer.scale_rewards)
    advantages[torch.tensor([bool(each) for each in is_equal])] = 0
    mine = advantages.flatten(0, 1).chunk(trainer.accelerator.num_processes)[trainer.accelerator.process_index]
    per_token = torch.zeros(played.batch["completion_ids"].shape)
    for row, own, (loss_mask, lengths, _) in zip(per_token, mine, turns, strict=True):
        places = torch.tensor(loss_mask).nonzero()[:, 0]
        row[places] = own[: len(lengths)].repeat_interleave(torch.tensor(lengths, dtype=torch.long))[: len(places)]
    return played._replace(
        batch=played.batch | {"advantages": per_token.to(trainer.accelerator.device)}, is_equal=is_equal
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
