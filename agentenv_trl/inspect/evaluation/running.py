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
    number: int | None = None
    """Which of its task's rollouts this is."""


def seed_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:4]) >> 2


def play_jobs(player: Player, jobs: Sequence[Job], concurrency: int, resumed: int, shown: bool) -> list[Result]:
    """Each rollout is recorded as it ends, so a kill loses only those in play. Results are in the order of `jobs`."""
    from tqdm.auto import tqdm

    if not jobs:
        return []
    pace = 0.1 if os.isatty(2) else 5  # A terminal gets a moving bar, and a log file a line now and then.
    bar = tqdm(total=resumed + len(jobs), initial=resumed, unit=" rollouts", disable=not shown, mininterval=pace)
    results, waiting = _Results(bar, player.tokens), enumerate(jobs)

    async def work() -> None:
        for place, job in waiting:
            episode = job.suite.start(job.task, can_wait=True)
            try:
                trajectory = await play(episode, make_policy(episode, job.seed))
                await driver.call(partial(results.add, place, job, trajectory))
            finally:
                episode.abort()
            await episode.closed

    with bar, player.start() as (driver, make_policy):
        driver.run(together(work() for _ in range(min(concurrency, len(jobs)))))
    return [results.by_place[place] for place in range(len(jobs))]


class _Results:
    def __init__(self, bar: Any, tokens: Counter[str]) -> None:
        self._tokens = tokens
        self.by_place: dict[int, Result] = {}
        self._bar, self._tally = bar, Counter[str]()
        self._monitor, self._window = FaultMonitor(), list[Health]()

    def add(self, place: int, job: Job, trajectory: Trajectory) -> None:
        suite, outcome = job.suite, trajectory.outcome
        raise_if_fatal([outcome.fault])
        task_id = suite.task_id(outcome.task)
        messages = {"prompt": trajectory.prompt, "completion": trajectory.completion}
        suite.record(outcome, phase="eval", group=task_id, rollout=job.number, **messages)
        self.by_place[place] = suite.result(outcome, task_id)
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
