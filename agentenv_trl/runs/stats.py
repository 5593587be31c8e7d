"""What a set of rollouts says, and how surely. Rollouts of one task are alike, so intervals count tasks."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

from agentenv_trl.rollout.results import Result
from agentenv_trl.runs.trace_reader import Trace

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Played = Result | Trace

_Z = 1.959964
_TASKS_FOR_A_RANGE = 6
"""The values of fewer tasks say too little about the range of a figure whose range is not known."""


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval, which a figure of unknown range may lack."""

    value: float
    low: float | None
    high: float | None

    def __format__(self, spec: str) -> str:
        interval = "" if self.low is None else f" (95% interval: {self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


class Paired(NamedTuple):
    """The means over the shared tasks, and B's less A's."""

    a: float
    b: float
    difference: Estimate


class Mishap(NamedTuple):
    label: str
    happened: Callable[[Played], bool]


MISHAPS = {
    "unscored_rate": Mishap("unscored", lambda result: result.fault is not None),
    "crash_rate": Mishap("crashed", lambda result: result.crash is not None),
    "malformed_call_rate": Mishap("malformed call", lambda result: result.ending == "malformed"),
    "out_of_tokens_rate": Mishap("out of tokens", lambda result: result.ending == "token_budget"),
}
"""By the name of the trainer's metric."""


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


def rewards_by_task(results: Iterable[Played]) -> dict[str, list[float]]:
    return by_task(results, lambda result: result.reward or 0.0)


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
    return {task_id: fmean(its) for task_id, its in sorted(solves_by_task(results).items())}


def summarize(results: Sequence[Played]) -> Summary:
    solves = list(solves_by_task(results).values())
    rewards = list(rewards_by_task(results).values())
    return Summary(
        tasks=len({result.task_id for result in results}),
        rollouts=len(results),
        solve_rate=mean_estimate(solves) if solves else None,
        reward=mean_estimate(rewards) if rewards else None,
        pass_at=pass_at(solves),
        flat_groups=flat_share(results),
        endings=_commonest_first(result.ending for result in results if result.fault is None),
        unscored=_commonest_first(result.fault for result in results if result.fault is not None),
        crashes=_commonest_first(result.crash for result in results if result.crash is not None),
        metrics={name: mean_estimate(list(its.values())) for name, its in metrics_by_task(results).items()},
    )


def _commonest_first(names: Iterable[str]) -> dict[str, int]:
    """Ties go by name, so that the order in which rollouts ended does not show."""
    return dict(Counter(sorted(names)).most_common())


def mishaps_by_task(results: Sequence[Played]) -> dict[str, dict[str, list[float]]]:
    """Whether each of `MISHAPS` happened in each rollout. All but the unscored rate count only scored rollouts."""
    tasks: dict[str, dict[str, list[float]]] = {name: {} for name in MISHAPS}
    for result in results:
        for name in MISHAPS if result.fault is None else ["unscored_rate"]:
            tasks[name].setdefault(result.task_id, []).append(float(MISHAPS[name].happened(result)))
    return tasks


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
    """The mean of all rollouts, with Wilson's interval over the figure's range and the variance clustered by task.

    For one value of 0 or 1 from each task, it is Wilson's own. Its term for the range stands for the extremes that a
    sample may have missed, so values that are all equal still give it a width.
    """
    least, most, z = _scale([value for task in tasks for value in task], len(tasks))
    mean, squares, n = _clustered(tasks)
    if z is None:
        return Estimate(mean, None, None)
    centre = (n * mean + z**2 * (least + most) / 2) / (n + z**2)
    margin = z * math.sqrt(squares + (z * (most - least) / 2) ** 2) / (n + z**2)
    return _within(least, most, mean, centre, margin)


def paired(a: Mapping[str, Sequence[float]], b: Mapping[str, Sequence[float]]) -> Paired:
    """The values are by task, and each shared task counts as often as both sides played it.

    The interval is Bonett and Price's, which adds one task with the largest gain and one with the largest loss.
    Without them, three wins in three tasks would look certain.
    """
    weights = {task: min(len(a[task]), len(b[task])) for task in a.keys() & b.keys()}
    before, after = ({task: fmean(side[task]) for task in weights} for side in (a, b))
    mean_a, mean_b = (fmean(list(side.values()), list(weights.values())) for side in (before, after))
    least, most, z = _scale([value for side in (a, b) for task in weights for value in side[task]], len(weights))
    gain, squares, n = _clustered([[after[task] - before[task]] * weight for task, weight in weights.items()])
    if z is None:
        return Paired(mean_a, mean_b, Estimate(gain, None, None))
    largest, centre = most - least, gain * n / (n + 2)
    squares += n * (gain - centre) ** 2 + (largest - centre) ** 2 + (largest + centre) ** 2
    margin = z * math.sqrt(squares / (n + 2) / (n + 1))
    return Paired(mean_a, mean_b, _within(-largest, largest, gain, centre, margin))


def _scale(values: Sequence[float], tasks: int) -> tuple[float, float, float | None]:
    """A figure's range, and the quantile of its interval, or `None` if it can have none.

    The range is 0 to 1 if every value lies there. Any other is known only as far as it was seen, hence Student's t.
    """
    least, most = min(values), max(values)
    if least >= 0 and most <= 1:
        return 0.0, 1.0, _Z
    return least, most, None if tasks < _TASKS_FOR_A_RANGE or is_flat((least, most)) else _t_quantile(tasks - 1)


def _clustered(tasks: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The mean, the tasks' sum of squares about it, and their number, which is Kish's where their sizes differ."""
    count = sum(map(len, tasks))
    mean, n = math.fsum(map(math.fsum, tasks)) / count, count**2 / sum(len(task) ** 2 for task in tasks)
    residuals = [(math.fsum(task) - mean * len(task)) * n / count for task in tasks]
    return mean, math.fsum(each * each for each in residuals), n


def _within(least: float, most: float, value: float, centre: float, margin: float) -> Estimate:
    return Estimate(value, min(value, max(least, centre - margin)), max(value, min(most, centre + margin)))


def _t_quantile(freedom: int) -> float:
    """The 97.5% point. From five degrees of freedom, its series is good to three thousandths."""
    terms = ((_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96, 2.556)
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def pass_at(solves: Sequence[Sequence[float]]) -> dict[int, float]:
    """The unbiased chance that one of k rollouts solves a task, over the tasks that have k scored rollouts."""
    counts = [(len(task), len(task) - int(sum(task))) for task in solves]
    most = max((n for n, _ in counts), default=0)
    return {
        k: fmean(1 - math.comb(failures, k) / math.comb(n, k) for n, failures in counts if n >= k)
        for k in sorted({2**power for power in range(most.bit_length())} | {most} - {0})
    }
