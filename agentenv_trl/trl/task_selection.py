"""Spends rollouts on tasks that teach something: adaptive sampling, and the refill of groups with equal rewards.

Every rank sees all rewards and has the same random numbers, so all of them choose the same tasks.
"""

import copy
import math
import random
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets.fingerprint import Hasher

from agentenv_trl.backends.wrap.backend import ROUTE
from agentenv_trl.core.errors import SetupError
from agentenv_trl.trl.adapter import Batch, Collator, Example, Metrics
from agentenv_trl.trl.advantages import Round
from agentenv_trl.trl.distributed import own_rows

STATE_KEY, STATE_VERSION = "agentenv_trl.adaptive_sampling", 1
_DECAY, _LEAST_CHANCE = 0.25, 0.05
_MAX_TRIES = 200
# TRL logs one value of these for each round, where the others have one for each rollout.
_PER_ROUND = re.compile(
    r"reward(_std)?|frac_reward_zero_std|(rewards|completions|tools)/.*|(generation|world_wait)_sec.*"
)


class TaskSelector:
    """Chooses and plays the tasks of one batch. What it learns goes into the trainer's state and checkpoints."""

    def __init__(self, trainer: Any, seed: str, play: Callable[[list[Example]], Round], collate: Collator) -> None:
        self._dataset, self._args, self._refill = trainer.train_dataset, trainer.args, trainer.refill
        self._rng, self._play, self._collate = random.Random(seed), play, collate
        self._columns: list[str] = []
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
            if not result.batch.can_split:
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
        share = len(everyone) // self._args.world_size
        played = self._play([copy.deepcopy(everyone[at]) for at in own_rows(self._args, share)])
        for key, is_equal in zip(map(_key, tasks), played.is_equal, strict=True):
            if is_equal:
                self._streaks[key] = self._streaks.get(key, 0) + 1
            elif is_equal is not None:
                self._streaks.pop(key, None)
        return played

    def _refilled(self, old: Round, new: Round) -> Round:
        """Put the new groups that teach something in the places of old ones that do not."""
        if not new.batch.can_split:
            return old
        size, own = self._args.num_generations, own_rows(self._args, len(old.batch))
        rows, new_rows = dict(zip(own, old.batch.rows(), strict=True)), gather_object(new.batch.rows())
        is_equal = list(old.is_equal)
        useful = [group for group, equal in enumerate(new.is_equal) if equal is False]
        for place, group in zip(_teaching_nothing(old), useful, strict=False):
            is_equal[place] = False
            for target, source in ((place * size + at, group * size + at) for at in range(size)):
                if target in own:
                    rows[target] = new_rows[source].with_own("group", torch.tensor(place))
        batch = self._collate(list(rows.values()))
        total = old.batch.total_loss_tokens.new_tensor(sum(gather_object([batch.loss_tokens])))
        return old._replace(batch=batch.with_total_loss_tokens(total), is_equal=is_equal)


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
