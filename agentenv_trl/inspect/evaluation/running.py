"""Plays an evaluation's rollouts, a fixed number at once, and records each one as it ends."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from agentenv_trl.core.task import Task
from agentenv_trl.inspect.evaluation.players import MakePolicy, Player
from agentenv_trl.rollout.driver import Driver
from agentenv_trl.rollout.health import MIN_WINDOW, FaultMonitor, Health, raise_if_fatal
from agentenv_trl.rollout.policy import Trajectory, play, together
from agentenv_trl.rollout.source import Source
from agentenv_trl.rollout.traces import Result


class Job(NamedTuple):
    source: Source
    task: Task
    seed: int


def play_jobs(player: Player, jobs: Sequence[Job], concurrency: int, resumed: int, shown: bool) -> list[Result]:
    from tqdm.auto import tqdm

    if not jobs:
        return []
    pace = 0.1 if os.isatty(2) else 5  # A terminal gets a moving bar, and a log file a line now and then.
    bar = tqdm(total=resumed + len(jobs), initial=resumed, unit=" rollouts", disable=not shown, mininterval=pace)
    with bar, player.start() as (driver, make_policy):
        results, waiting = _Results(bar), iter(jobs)
        driver.run(together(_work(waiting, driver, make_policy, results) for _ in range(min(concurrency, len(jobs)))))
    return results.all


async def _work(jobs: Iterator[Job], driver: Driver, make_policy: MakePolicy, results: "_Results") -> None:
    for source, task, seed in jobs:
        episode = source.start(task, can_wait=True)
        try:
            trajectory = await play(episode, make_policy(episode, seed))
            await driver.call(partial(results.add, source, trajectory))
        finally:
            episode.abort()
        await episode.closed


class _Results:
    def __init__(self, bar: Any) -> None:
        self.all: list[Result] = []
        self._bar, self._tally = bar, Counter({"solved": 0, "unscored": 0})
        self._monitor, self._window = FaultMonitor(), list[Health]()

    def add(self, source: Source, trajectory: Trajectory) -> None:
        outcome = trajectory.outcome
        raise_if_fatal([outcome.fault])
        task_id = source.task_id(outcome.task)
        source.record(outcome, phase="eval", group=task_id, prompt=trajectory.prompt, completion=trajectory.completion)
        self.all.append(result := source.result(outcome, task_id))
        self._tally.update(solved=bool(result.solved), unscored=result.fault is not None)
        self._bar.set_postfix(self._tally, refresh=False)
        self._bar.update()
        self._window.append(source.health(outcome))
        if len(self._window) == MIN_WINDOW:
            self._monitor.check(self._window)
            self._window = []
