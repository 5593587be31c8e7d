"""What a set of rollouts says, and how surely. Rollouts of one task are alike, so intervals count tasks."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

from agentenv_trl.rollout.results import Result
from agentenv_trl.runs.trace_reader import Trace

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Played = Result | Trace

_Z = 1.959964
_T_FOR_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval, which a single rollout does not give."""

    value: float
    low: float | None
    high: float | None

    def __format__(self, spec: str) -> str:
        interval = "" if self.low is None else f" (95% interval: {self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


@dataclass(frozen=True)
class Summary:
    """Rates and means are of scored rollouts, and `None` if there are none."""

    tasks: int
    rollouts: int
    solve_rate: Estimate | None
    """Like `pass_at`, it leaves out the worlds that do not say what is solved."""
    reward: Estimate | None
    pass_at: dict[int, float]
    flat_groups: float | None
    """The share of groups whose rewards are all equal, among those with at least two."""
    endings: dict[str, int]
    unscored: dict[str, int]
    """By cause."""
    crashes: dict[str, int]
    """By type. They are among the scored rollouts."""
    metrics: dict[str, Estimate]
    """The world's own, each over the rollouts that have it."""


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def by_task(results: Iterable[Played], value: Callable[[Played], T]) -> dict[str, list[T]]:
    """A value of each scored rollout, by its task."""
    tasks = grouped((result for result in results if result.fault is None), lambda result: result.task_id)
    return {task_id: list(map(value, its)) for task_id, its in tasks.items()}


def solvable_worlds(results: Iterable[Played]) -> set[str]:
    """A world has a solve rate once one of its episodes says whether it was solved."""
    return {result.world for result in results if result.solved is not None}


def solves_by_task(results: Iterable[Played]) -> dict[str, list[float]]:
    """Some games speak only at their end. An episode of theirs that said nothing was not solved."""
    worlds = solvable_worlds(results := list(results))
    return by_task((each for each in results if each.world in worlds), lambda result: float(bool(result.solved)))


def solved_share(results: Iterable[Played]) -> float | None:
    solves = [solve for its in solves_by_task(results).values() for solve in its]
    return fmean(solves) if solves else None


def pass_rates(results: Iterable[Played]) -> dict[str, float]:
    return {task_id: fmean(its) for task_id, its in solves_by_task(results).items()}


def summarize(results: Sequence[Played]) -> Summary:
    solves = list(solves_by_task(results).values())
    rewards = list(by_task(results, lambda result: result.reward or 0.0).values())
    return Summary(
        tasks=len({result.task_id for result in results}),
        rollouts=len(results),
        solve_rate=rate_estimate(solves) if solves else None,
        reward=mean_estimate(rewards) if rewards else None,
        pass_at=pass_at(solves),
        flat_groups=flat_share(results),
        endings=dict(Counter(result.ending for result in results if result.fault is None).most_common()),
        unscored=dict(Counter(result.fault for result in results if result.fault is not None).most_common()),
        crashes=dict(Counter(result.crash for result in results if result.crash is not None).most_common()),
        metrics={name: mean_estimate(list(its.values())) for name, its in metrics_by_task(results).items()},
    )


def metrics_by_task(results: Sequence[Played]) -> dict[str, dict[str, list[float]]]:
    """The values of each metric in scored rollouts. With several worlds, a metric is called `world/name`."""
    several = len({result.world for result in results}) > 1
    metrics: dict[str, dict[str, list[float]]] = {}
    for result in results:
        for name, value in dict(() if result.fault else result.metrics).items():
            tasks = metrics.setdefault(f"{result.world}/{name}" if several else name, {})
            tasks.setdefault(result.task_id, []).append(value)
    return dict(sorted(metrics.items()))


def is_flat(rewards: Iterable[float | None]) -> bool | None:
    """Whether GRPO would give all of a group no advantage. `None` for fewer than two rewards."""
    given = [reward for reward in rewards if reward is not None]
    return math.isclose(min(given), max(given), rel_tol=1e-7, abs_tol=1e-9) if len(given) > 1 else None


def flat_share(results: Iterable[Played]) -> float | None:
    groups = grouped((result for result in results if result.group), lambda result: (result.group, result.task_id))
    flags = [is_flat(result.reward for result in group) for group in groups.values()]
    judged = [flag for flag in flags if flag is not None]
    return fmean(judged) if judged else None


def mean_estimate(tasks: Sequence[Sequence[float]]) -> Estimate:
    """Student's interval, with a standard error clustered by task."""
    mean, variance, units = _clustered(tasks)
    if units < 2:
        return Estimate(mean, None, None)
    margin = _t_quantile(units - 1) * math.sqrt(variance)
    return Estimate(mean, mean - margin, mean + margin)


def rate_estimate(tasks: Sequence[Sequence[float]]) -> Estimate:
    """Wilson's interval, at the number of independent rollouts that would give the clustered variance."""
    rate, variance, units = _clustered(tasks)
    spread = rate * (1 - rate)
    worth = units if not spread else spread / variance if variance else math.inf
    n = min(max(worth, units), sum(map(len, tasks)))
    centre = (rate + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    margin = _Z * math.sqrt(spread / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Estimate(rate, max(0.0, min(rate, centre - margin)), min(1.0, max(rate, centre + margin)))


def rate_difference(gains: Sequence[float]) -> Estimate:
    """The mean gain in the tasks' pass rates. As in Bonett and Price's interval, one win and one loss are added.

    Without them, three wins in three tasks would look certain.
    """
    gain = fmean(gains)
    centre, variance, _ = _clustered([[each] for each in (*gains, 1, -1)])
    margin = _Z * math.sqrt(variance)
    return Estimate(gain, max(-1.0, min(gain, centre - margin)), min(1.0, max(gain, centre + margin)))


def _clustered(tasks: Sequence[Sequence[float]]) -> tuple[float, float, int]:
    """The mean, its variance, and the number of independent units: tasks, or the rollouts of a lone task."""
    if len(tasks) == 1:
        tasks = [[value] for value in tasks[0]]
    count, units = sum(map(len, tasks)), len(tasks)
    mean = math.fsum(map(math.fsum, tasks)) / count
    squares = math.fsum((math.fsum(task) - mean * len(task)) ** 2 for task in tasks)
    return mean, squares / count**2 * units / max(units - 1, 1), units


def _t_quantile(freedom: int) -> float:
    """The 97.5% point. From six degrees of freedom, its series is good to a thousandth."""
    terms = ((_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96, 2.556)
    return _T_FOR_FEW.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def pass_at(solves: Sequence[Sequence[float]]) -> dict[int, float]:
    """The unbiased chance that one of k rollouts solves a task, over the tasks that have k scored rollouts."""
    counts = [(len(task), len(task) - int(sum(task))) for task in solves]
    most = max((n for n, _ in counts), default=0)
    return {
        k: fmean(1 - math.comb(failures, k) / math.comb(n, k) for n, failures in counts if n >= k)
        for k in sorted({2**power for power in range(most.bit_length())} | {most} - {0})
    }
