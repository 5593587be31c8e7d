"""Plays the rollouts of an evaluation or of a teacher, a fixed number at once, and records them."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from agentenv_trl.core.task import Task
from agentenv_trl.inspect.evaluation.players import Player
from agentenv_trl.rollout.health import MIN_WINDOW, FaultMonitor, Health, raise_if_fatal
from agentenv_trl.rollout.loop import Trajectory, play, together
from agentenv_trl.rollout.results import Result
from agentenv_trl.rollout.suite import Suite


class Job(NamedTuple):
    suite: Suite
    task: Task
    seed: int


def seed_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:4]) >> 2


def play_jobs(
    player: Player, jobs: Sequence[Job], concurrency: int, resumed: int, shown: bool, in_order: bool = True
) -> list[Result]:
    """Rollouts are recorded `in_order`, so that a seed repeats the file, or as they end, so that a kill loses none."""
    from tqdm.auto import tqdm

    if not jobs:
        return []
    pace = 0.1 if os.isatty(2) else 5  # A terminal gets a moving bar, and a log file a line now and then.
    bar = tqdm(total=resumed + len(jobs), initial=resumed, unit=" rollouts", disable=not shown, mininterval=pace)
    results, waiting = _Results(bar, player.tokens, in_order), enumerate(jobs)

    async def work() -> None:
        for place, (suite, task, seed) in waiting:
            episode = suite.start(task, can_wait=True)
            try:
                trajectory = await play(episode, make_policy(episode, seed))
                await driver.call(partial(results.add, place, suite, trajectory))
            finally:
                episode.abort()
            await episode.closed

    with bar, player.start() as (driver, make_policy):
        try:
            driver.run(together(work() for _ in range(min(concurrency, len(jobs)))))
        finally:
            results.record_the_rest()
    return results.all


class _Results:
    def __init__(self, bar: Any, tokens: Counter[str], in_order: bool) -> None:
        self._tokens, self._in_order = tokens, in_order
        self.all: list[Result] = []
        self._unrecorded: dict[int, tuple[Suite, Trajectory]] = {}
        self._bar, self._tally = bar, Counter[str]()
        self._monitor, self._window = FaultMonitor(), list[Health]()

    def add(self, place: int, suite: Suite, trajectory: Trajectory) -> None:
        outcome = trajectory.outcome
        raise_if_fatal([outcome.fault])
        self._unrecorded[place if self._in_order else len(self.all)] = suite, trajectory
        while len(self.all) in self._unrecorded:
            self._record(len(self.all))
        self._tally["unscored"] += outcome.fault is not None
        if outcome.solved is not None:
            self._tally["solved"] += outcome.solved
        tokens = {f"tokens {how}": f"{count:,}" for how, count in dict(self._tokens).items()}
        self._bar.set_postfix({**self._tally, **tokens}, refresh=False)
        self._bar.update()
        self._window.append(suite.health(outcome))
        if len(self._window) == MIN_WINDOW:
            self._monitor.check(self._window)
            self._window = []

    def record_the_rest(self) -> None:
        """After an error or Ctrl-C, this keeps the rollouts that ended behind one that never did."""
        for place in sorted(self._unrecorded):
            self._record(place)

    def _record(self, place: int) -> None:
        suite, played = self._unrecorded.pop(place)
        task_id = suite.task_id(played.outcome.task)
        suite.record(played.outcome, phase="eval", group=task_id, prompt=played.prompt, completion=played.completion)
        self.all.append(suite.result(played.outcome, task_id))
