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
_T_FOR_FEW = (12.706, 4.303, 3.182, 2.776, 2.571)
"""Student's 97.5% points, from one degree of freedom."""


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval, which a lone game outside 0 to 1 lacks."""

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


def solve_of(result: Played) -> float:
    """Some games speak only at their end. An episode of theirs that said nothing was not solved."""
    return float(bool(result.solved))


def solves_by_task(results: Iterable[Played]) -> dict[str, list[float]]:
    worlds = solvable_worlds(results := list(results))
    return by_task((each for each in results if each.world in worlds), solve_of)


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
    """The mean of all games. Its interval adds two games at each extreme, as Agresti and Coull's does."""
    values = [value for task in tasks for value in task]
    mean, extremes = fmean(values), _extremes(values)
    if len(values) == 1 and is_flat(extremes):
        return Estimate(mean, None, None)
    # A lone task has no others to vary against, so its interval is about that task, and counts its games.
    units = tasks if len(tasks) > 1 else [[value] for value in values]
    spread = _spread(list(map(fmean, units)), list(map(len, units)), extremes * 2, one_game=1)
    return _interval(mean, spread, *_bounds(values))


def paired(a: Mapping[str, Sequence[float]], b: Mapping[str, Sequence[float]]) -> Paired:
    """The values are by task, and each shared task counts once.

    The interval adds a game with the largest change as a gain, and one with it as a loss, as Bonett and Price's does.
    Without them, three wins in three games would look certain.
    """
    pairs = [(a[task], b[task]) for task in a.keys() & b.keys()]
    values = [value for pair in pairs for games in pair for value in games]
    floor, ceiling = _bounds(values)
    gains = [fmean(after) - fmean(before) for before, after in pairs]
    if len(pairs) > 1:
        changes = (max(max(after) - min(before), max(before) - min(after)) for before, after in pairs)
        largest = max(changes) or ceiling - floor
        one_game = fmean(1 / len(games) for pair in pairs for games in pair)
        spread = _spread(gains, [1] * len(gains), (largest, -largest), one_game)
    else:  # The games of a lone task are not paired, so each side gets its own extremes, as in Agresti and Caffo's.
        first, last = (_spread(games, [1] * len(games), _extremes(values), one_game=1) for games in pairs[0])
        spread = _Spread(last.centre - first.centre, last.variance + first.variance, min(last.units, first.units))
    mean_a, mean_b = (fmean(map(fmean, side)) for side in zip(*pairs, strict=True))
    return Paired(mean_a, mean_b, _interval(fmean(gains), spread, floor - ceiling, ceiling - floor))


def _bounds(values: Sequence[float]) -> tuple[float, float]:
    """A figure's range: 0 to 1 if every value lies there, and else as far as it was seen."""
    least, most = min(values), max(values)
    return (0.0, 1.0) if least >= 0 and most <= 1 else (least, most)


def _extremes(values: Sequence[float]) -> tuple[float, float]:
    """Where the added games lie. They follow the values, so that shifting or scaling those changes no verdict."""
    seen = min(values), max(values)
    return _bounds(values) if is_flat(seen) else seen


class _Spread(NamedTuple):
    """A weighted mean and its variance."""

    centre: float
    variance: float
    units: float
    """How many units of equal weight would say as much as the real ones. This is Kish's number."""


def _spread(values: Sequence[float], weights: Sequence[float], added: Sequence[float], one_game: float) -> _Spread:
    """The `added` values weigh one game each, and never make the variance smaller.

    A few tasks may agree by chance, however often they are played. So among n tasks, an added value weighs at least
    an nth of a task.
    """
    weights_added = [max(one_game, fmean(weights) / len(weights))] * len(added)
    with_added = [*values, *added], [*weights, *weights_added]
    variance = max(_variance(*with_added), _variance(values, weights))
    return _Spread(fmean(*with_added), variance, sum(weights) ** 2 / sum(weight**2 for weight in weights))


def _variance(values: Sequence[float], weights: Sequence[float]) -> float:
    """That of a weighted mean. With equal weights, it is the sample's variance over their number."""
    mean, total = fmean(values, weights), sum(weights)
    units = zip(values, weights, strict=True) if len(values) > 1 else ()
    return math.fsum((weight * (value - mean)) ** 2 / (total - weight) for value, weight in units) / total


def _interval(value: float, spread: _Spread, floor: float, ceiling: float) -> Estimate:
    """Student's interval, within the range."""
    margin = _t_quantile(max(1, round(spread.units) - 1)) * math.sqrt(spread.variance)
    low, high = max(floor, spread.centre - margin), min(ceiling, spread.centre + margin)
    return Estimate(value, min(value, low), max(value, high))


def _t_quantile(freedom: int) -> float:
    """The 97.5% point. Beyond the table, its series is good to a thousandth."""
    if freedom <= len(_T_FOR_FEW):
        return _T_FOR_FEW[freedom - 1]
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
