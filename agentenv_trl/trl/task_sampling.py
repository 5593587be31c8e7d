"""Spends rollouts on tasks that teach something: adaptive sampling, and the refill of groups with equal rewards.

Every rank sees all rewards and has the same random numbers, so all of them choose the same tasks.
"""

import copy
import math
import random
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from datasets.fingerprint import Hasher

from agentenv_trl.backends.wrap.backend import ROUTE
from agentenv_trl.core.errors import SetupError
from agentenv_trl.trl.metrics import Metrics
from agentenv_trl.trl.rows import GROUP, Batch, Collator, loss_tokens, split_rows

STATE_KEY, STATE_VERSION = "agentenv_trl.adaptive_sampling", 1
_DECAY, _LEAST_CHANCE = 0.25, 0.05
_MAX_TRIES = 200
# TRL logs one value of these for each round, where the others have one for each rollout.
_PER_ROUND = re.compile(
    r"reward(_std)?|frac_reward_zero_std|(rewards|completions|tools)/.*|(generation|world_wait)_sec.*"
)

Example = dict[str, Any]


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
        return cls(batch, totals.tolist(), equal_groups(totals[:, None] if is_summed else rewards, group_size))


def equal_groups(rewards: torch.Tensor, group_size: int) -> list[bool | None]:
    groups = rewards.view(-1, group_size, rewards.size(1))
    missing = groups.isnan()
    differs = groups.masked_fill(missing, -math.inf).amax(dim=1) > groups.masked_fill(missing, math.inf).amin(dim=1)
    scored = (~missing.all(dim=2)).sum(dim=1).tolist()
    return [None if count < 2 else not any(row) for count, row in zip(scored, differs.tolist(), strict=True)]


def check_settings(args: Any, dataset: Any, adaptive: bool, refill: float) -> None:
    if not (isinstance(refill, int | float) and 0 <= refill < math.inf):
        raise SetupError(f"`refill` is the most extra rollouts, as a multiple of a batch, such as 1. Got {refill!r}.")
    if (adaptive or refill) and not isinstance(dataset, Dataset):
        raise SetupError("`adaptive_sampling` and `refill` draw tasks by index, so they need a `datasets.Dataset`.")
    if refill and args and (args.scale_rewards == "batch" or args.multi_objective_aggregation != "sum_then_normalize"):
        raise SetupError(
            "`refill` plays a batch in rounds, so an advantage must depend on its own group alone. "
            'Use scale_rewards="group" or "none", and multi_objective_aggregation="sum_then_normalize".'
        )


class TaskSampler:
    """Chooses and plays the tasks of one batch. What it learns goes into the trainer's state and checkpoints."""

    def __init__(self, trainer: Any, seed: str, play: Callable[[list[Example]], Round], collate: Collator) -> None:
        self._dataset, self._args, self._refill = trainer.train_dataset, trainer.args, trainer.refill
        self._rng, self._play, self._collate = random.Random(seed), play, collate
        self._taken: set[str] = set()
        self._streaks: dict[str, int] = {}
        """For each task, how many of its latest groups in a row had equal rewards."""
        if trainer.adaptive_sampling:
            state = trainer.state.stateful_callbacks.setdefault(STATE_KEY, {"version": STATE_VERSION, "streaks": {}})
            if state["version"] != STATE_VERSION:
                raise SetupError("A later release of agentenv_trl wrote this checkpoint. Resume it with that release.")
            self._streaks = state["streaks"]

    def fill(self, examples: list[Example], metrics: Metrics) -> Batch:
        """`examples` are this rank's share of the rows that TRL chose."""
        proposed = gather_object(examples)[:: self._args.num_generations]
        self._columns = list(proposed[0])
        accepted = [self._accepts(example) for example in proposed]
        self._taken.update(_key(example) for example, is_in in zip(proposed, accepted, strict=True) if is_in)
        tasks = [example if is_in else self._draw() for example, is_in in zip(proposed, accepted, strict=True)]
        logged = {name: len(values) for name, values in metrics.items()}
        rounds = [self._play_groups(tasks)]
        result, budget = rounds[0], int(self._refill * len(tasks))
        # Each rank must play as many rollouts, so groups come in multiples of this.
        unit = self._args.world_size // math.gcd(self._args.world_size, self._args.num_generations)
        while count := min(math.ceil(len(_teaching_nothing(result)) / unit), budget // unit) * unit:
            if GROUP not in result.batch:  # Images are not kept row by row.
                break
            rounds.append(self._play_groups([self._draw() for _ in range(count)]))
            result, budget = self._refilled(result, rounds[-1]), budget - count
        _merge_logs(metrics, logged, rounds)
        if self._refill:
            metrics["refill_rollouts"].append(sum(len(each.rewards) for each in rounds[1:]))
        return result.batch

    def _accepts(self, example: Example) -> bool:
        return bool(self._rng.random() < max(_LEAST_CHANCE, _DECAY ** self._streaks.get(_key(example), 0)))

    def _draw(self) -> Example:
        """A task that this batch has not played. A small dataset may have none left, and then any task will do."""
        for _ in range(_MAX_TRIES):
            row = self._dataset[self._rng.randrange(len(self._dataset))]
            example = {name: row[name] for name in self._columns}
            if _key(example) not in self._taken and self._accepts(example):
                break
        self._taken.add(_key(example))
        return example

    def _play_groups(self, tasks: Sequence[Example]) -> Round:
        everyone = [task for task in tasks for _ in range(self._args.num_generations)]
        played = self._play([copy.deepcopy(everyone[at]) for at in self._own_rows(len(everyone))])
        for key, is_equal in zip(map(_key, tasks), played.is_equal, strict=True):
            if is_equal:
                self._streaks[key] = self._streaks.get(key, 0) + 1
            elif is_equal is not None:
                self._streaks.pop(key, None)
        return played

    def _own_rows(self, total: int) -> range:
        share = total // self._args.world_size
        return range(self._args.process_index * share, (self._args.process_index + 1) * share)

    def _refilled(self, old: Round, new: Round) -> Round:
        """Put the new groups that teach something in the places of old ones that do not."""
        if GROUP not in new.batch:
            return old
        size, own = self._args.num_generations, self._own_rows(len(old.rewards))
        rows, new_rows = dict(zip(own, split_rows(old.batch), strict=True)), gather_object(split_rows(new.batch))
        is_equal = list(old.is_equal)
        useful = [group for group, equal in enumerate(new.is_equal) if equal is False]
        for place, group in zip(_teaching_nothing(old), useful, strict=False):
            is_equal[place] = False
            for target, suite in ((place * size + at, group * size + at) for at in range(size)):
                if target in own:
                    rows[target] = new_rows[suite] | {GROUP: torch.tensor(place)}
        batch = self._collate(list(rows.values()))
        batch["num_items_in_batch"] = old.batch["num_items_in_batch"].new_tensor(
            sum(gather_object([loss_tokens(batch)]))
        )
        return old._replace(batch=batch, is_equal=is_equal)


def _teaching_nothing(played: Round) -> list[int]:
    """An unscored group is not among them, since more rollouts would not mend a broken world."""
    return [group for group, is_equal in enumerate(played.is_equal) if is_equal]


def _key(example: Example) -> str:
    name = example.get(ROUTE, example.get("task_id"))
    return str(Hasher.hash(example) if name is None else name)


def _merge_logs(metrics: Metrics, logged: dict[str, int], rounds: Sequence[Round]) -> None:
    """Leave one value for the whole batch. TRL would give a small round as much weight as a large one."""
    played = [len(each.rewards) for each in rounds]
    scored = [sum(not math.isnan(reward) for reward in each.rewards) for each in rounds]
    for name in filter(_PER_ROUND.fullmatch, metrics):
        values = metrics[name][logged.get(name, 0) :]
        weights = scored if name.startswith("reward") else played
        known = [(value, weight) for value, weight in zip(values, weights, strict=False) if not math.isnan(value)]
        if len(values) < 2 or not known:
            continue
        merge = sum if "_seconds" in name else min if "/min_" in name else max if "/max_" in name else None
        mean = sum(value * weight for value, weight in known) / max(1, sum(weight for _, weight in known))
        metrics[name][logged.get(name, 0) :] = [merge(values) if merge else mean]
