"""Ranks failures last and watches for faults under TRL's own trainers, which ask for one reward at a time."""

import math
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import logger
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.ranking import Standing, ranked
from agentenv_trl.rollout.health import FaultMonitor, Health


class Ranker:
    """One for each world. Where a rollout's group is out of sight, the lowest rewards so far stand in for it."""

    def __init__(self) -> None:
        self._lowest: dict[Standing, float] = {}
        self._ranked = weakref.WeakKeyDictionary[Episode, float | None]()
        """The first failure of a batch ranks the whole batch, and the others find their rewards here."""

    def reward(self, episode: Episode, outcome: Outcome, batch: Callable[[], Sequence[Episode]]) -> float | None:
        """`batch` gives this process's episodes in this world, or none if they are out of sight."""
        self._see(outcome)
        if outcome.standing not in (Standing.CRASHED, Standing.INCOMPLETE):
            return outcome.reward
        if episode not in self._ranked:
            ending = {each: each.end() for each in batch()}  # All scores are asked for first, so that they overlap.
            self._rank({each: runtime.wait(future) for each, future in ending.items()})
        return self._ranked[episode] if episode in self._ranked else self._among_the_lowest(outcome)

    def _see(self, outcome: Outcome) -> None:
        if outcome.reward is not None:
            self._lowest[outcome.standing] = min(outcome.reward, self._lowest.get(outcome.standing, math.inf))

    def _rank(self, batch: Mapping[Episode, Outcome]) -> None:
        groups = defaultdict[str, dict[Episode, Outcome]](dict)
        for episode, outcome in batch.items():
            self._see(outcome)
            groups[outcome.task.id][episode] = outcome
        is_spread = os.environ.get("WORLD_SIZE", "1") != "1"  # Part of a group may then be on another rank.
        for group in groups.values():
            if is_spread:
                rewards = list(map(self._among_the_lowest, group.values()))
            else:
                rewards = ranked([each.reward for each in group.values()], [each.standing for each in group.values()])
            self._ranked.update(zip(group, rewards, strict=True))

    def _among_the_lowest(self, outcome: Outcome) -> float | None:
        return ranked([outcome.reward, *self._lowest.values()], [outcome.standing, *self._lowest])[0]


class BatchCounter:
    """Groups episodes into batches for the fault monitor, since TRL's own trainers do not say where a batch ends.

    A batch counts as complete once as many episodes have ended as were ever open together.
    """

    def __init__(self) -> None:
        self.batches = 0
        self.rankers: defaultdict[str, Ranker] = defaultdict(Ranker)
        """By the name of the world."""
        self._monitor = FaultMonitor()
        self._lock = threading.Lock()
        self._open = self._most_open = 0
        self._ended: list[Health] = []
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchCounter, ()

    def started(self) -> None:
        with self._lock:
            self._open += 1
            self._most_open = max(self._most_open, self._open)

    def ended(self, health: Health) -> None:
        with self._lock:
            self._open -= 1
            self._ended.append(health)
            if len(self._ended) >= self._most_open:
                batch, self._ended, self._most_open = self._ended, [], self._open
                self.batches += 1
                self._monitor.check(batch)

    def warn_of_distilled_fault(self, world: str) -> None:
        """The log calls a fault unscored, which would suggest that nothing is learned from it."""
        if world not in self._warned:
            self._warned.add(world)
            logger.warning(
                "%s: DistillationTrainer cannot leave a rollout out, so it also learns the teacher's tokens in those "
                'that a fault cut short. `env.counts["unscored"]` counts them, and `max_fault_rate` stops the run.',
                world,
            )
