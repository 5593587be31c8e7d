import itertools
import random
from statistics import fmean, stdev

import pytest

from agentenv_trl.rollout.results import Result
from agentenv_trl.runs.stats import mean_estimate, paired, pass_at, summarize


def difference(pairs):
    """Each pair has a task's values before and after."""
    return paired(*({str(task): pair[side] for task, pair in enumerate(pairs)} for side in (0, 1))).difference


def test_independent_rollouts_give_the_textbook_intervals():
    assert mean_estimate([[1]] * 81 + [[0]] * 182) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-3)
    assert mean_estimate([[0]] * 20) == pytest.approx((0, 0, 0.1611), abs=1e-4)
    # Bonett and Price: with 30 wins and 10 losses in 200, the shares are 31/202 and 11/202.
    pairs = [([0], [1])] * 30 + [([1], [0])] * 10 + [([1], [1])] * 160
    margin = 1.96 * ((42 / 202 - (20 / 202) ** 2) / 202) ** 0.5
    assert difference(pairs) == pytest.approx((0.1, 20 / 202 - margin, 20 / 202 + margin), abs=1e-3)


def test_repeating_a_rollout_adds_no_confidence():
    for once in ([[1], [0], [1], [1], [0]], [[1]]):
        often = [task * 50 for task in once]
        assert mean_estimate(often) == pytest.approx(mean_estimate(once))
        assert difference([([0] * 50, its) for its in often]) == pytest.approx(difference([([0], its) for its in once]))


def test_a_few_wins_are_not_certain():
    assert difference([([0], [1])] * 3).low < 0 < difference([([0], [0])] * 50).high
    assert difference([([0], [1])] * 12) == pytest.approx((1, 0.577, 1), abs=1e-3)


@pytest.mark.parametrize("values", [(0, 1), (0, 0.25, 1), (0.5,), (-1, 1), (0, 10), (7,), (1e4, 1e4 + 4)])
def test_no_interval_leaves_the_possible_range_or_has_no_width(values):
    rng = random.Random(0)
    least, most = (0, 1) if all(0 <= value <= 1 for value in values) else (min(values), max(values))
    for count, _ in itertools.product((1, 2, 3, 6, 12), range(40)):
        weights = [rng.random() ** 4 for _ in values]
        pairs = [[rng.choices(values, weights, k=rng.randint(1, 4)) for _ in "ab"] for _ in range(count)]
        mean, gain = mean_estimate([after for _, after in pairs]), difference(pairs)
        if (least, most) == (0, 1):
            assert None not in (*mean, *gain)
        for (value, low, high), floor, ceiling in ((mean, least, most), (gain, least - most, most - least)):
            assert low is high is None or (floor <= low <= value <= high <= ceiling and low < high)


def test_a_figure_of_unknown_range_has_an_interval_once_enough_tasks_differ():
    assert mean_estimate([[n] for n in range(5)]) == (2, None, None)
    assert mean_estimate([[7]] * 50) == (7, None, None)
    assert mean_estimate([[n] for n in range(1, 11)]) == pytest.approx((5.5, 3.46, 7.54), abs=0.01)


def wins(rng, chance, rollouts):
    return [float(rng.random() < chance) for _ in range(rollouts)]


MEANS = {
    "tasks differ": (0.3, lambda rng: wins(rng, rng.betavariate(0.3, 0.7), 8)),
    "unequal sizes": (0.3, lambda rng: wins(rng, rng.betavariate(0.3, 0.7), rng.randint(1, 8))),
    "nearly always won": (0.95, lambda rng: wins(rng, rng.betavariate(0.95, 0.05), 4)),
    "partial credit": (0.5, lambda rng: [rng.random()]),
    "far from 0 to 1": (100, lambda rng: [rng.gauss(100, 5)]),
    "skewed": (10, lambda rng: [rng.expovariate(0.1)]),
}
DIFFERENCES = {
    "no gain": (0, lambda rng: [wins(rng, chance, 4) for chance in [rng.betavariate(0.3, 0.7)] * 2]),
    "tasks gain unequally": (0.35, lambda rng: [wins(rng, 0.1, 4), wins(rng, rng.choice([0, 0.9]), 4)]),
    "nearly all won": (0.9, lambda rng: [[0], wins(rng, 0.9, 1)]),
    "far from 0 to 1": (2, lambda rng: [[level := rng.gauss(100, 5)], [level + rng.gauss(2, 5)]]),
}


@pytest.mark.parametrize("tasks", [12, 60])
@pytest.mark.parametrize(
    ("estimate", "truth", "draw"),
    [
        pytest.param(estimate, *case, id=f"{estimate.__name__}: {name}")
        for estimate, cases in ((mean_estimate, MEANS), (difference, DIFFERENCES))
        for name, case in cases.items()
    ],
)
def test_intervals_cover_the_truth(estimate, truth, draw, tasks):
    rng = random.Random(0)
    found = [estimate([draw(rng) for _ in range(tasks)]) for _ in range(500)]
    covered = fmean(each.low <= truth <= each.high for each in found)
    assert covered >= 0.91
    # An interval could also cover by being useless, so it must be near the spread of the estimates themselves.
    width = fmean(each.high - each.low for each in found)
    assert width < (2 if tasks == 60 else 3) * 2 * 1.96 * stdev(each.value for each in found)


def test_pass_at_k_is_the_mean_over_all_draws():
    tasks = [[1, 0, 0, 0, 0, 0], [0] * 6, [1, 1, 0, 1, 0, 0], [1, 0]]
    expected = {
        k: fmean(fmean(map(any, itertools.combinations(task, k))) for task in tasks if len(task) >= k)
        for k in (1, 2, 4, 6)
    }
    assert pass_at(tasks) == pytest.approx(expected)


def test_unscored_rollouts_are_kept_apart():
    rewards = {"flat": [1, 1, None], "mixed": [1, 0, None], "lone": [0, None, None]}
    summary = summarize(
        [
            Result("W", task, task, "finished", reward, reward == 1, "tool_error" if reward is None else None)
            for task in rewards
            for reward in rewards[task]
        ]
    )
    assert (summary.solve_rate.value, summary.reward.value, summary.flat_groups) == (0.6, 0.6, 0.5)
    assert (summary.rollouts, summary.unscored, summary.endings) == (9, {"tool_error": 4}, {"finished": 5})
