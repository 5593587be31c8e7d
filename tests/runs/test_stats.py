import itertools
import math
import random
from statistics import fmean, stdev

import pytest

from agentenv_trl.rollout.results import Result
from agentenv_trl.runs.stats import mean_estimate, paired, pass_at, summarize


def difference(pairs):
    """Each pair has a task's values before and after."""
    return paired(*({str(task): pair[side] for task, pair in enumerate(pairs)} for side in (0, 1))).difference


def test_one_game_a_task_gives_the_textbook_intervals():
    # Agresti and Coull: 81 wins in 263 become 83 in 267.
    margin = 1.96 * (83 * 184 / 267**3) ** 0.5
    expected = 81 / 263, 83 / 267 - margin, 83 / 267 + margin
    assert mean_estimate([[1]] * 81 + [[0]] * 182) == pytest.approx(expected, abs=1e-3)
    # Bonett and Price: with 30 wins and 10 losses in 200, the shares are 31/202 and 11/202.
    pairs = [([0], [1])] * 30 + [([1], [0])] * 10 + [([1], [1])] * 160
    margin = 1.96 * ((42 / 202 - (20 / 202) ** 2) / 202) ** 0.5
    assert difference(pairs) == pytest.approx((0.1, 20 / 202 - margin, 20 / 202 + margin), abs=1e-3)


def test_a_few_wins_are_not_certain():
    assert difference([([0], [1])] * 3).low < 0 < difference([([0], [0])] * 50).high
    assert difference([([0] * 512, [1] * 512)] * 2).low < 0


def test_many_games_of_few_tasks_show_a_sure_gain():
    assert difference([([1] * 19 + [0] * 45, [1] * 29 + [0] * 35)] * 16).low > 0.1
    assert difference([([0] * 512, [1] * 512)]).low > 0.95


def test_each_task_counts_once_in_a_difference():
    a, b, gain = paired({"often": [0] * 9, "once": [1]}, {"often": [1] * 7, "once": [0, 1]})
    assert (a, b, gain.value) == (0.5, 0.75, 0.25)


@pytest.mark.parametrize(("scale", "shift"), [(10, 0), (0.01, 0.015), (1, -1), (3, 1e4)])
@pytest.mark.parametrize(("tasks", "games"), [(1, 16), (2, 64), (5, 4), (100, 1)])
def test_shifting_or_scaling_the_rewards_changes_no_verdict(tasks, games, scale, shift):
    rng = random.Random(0)
    for _ in range(20):
        gain = 0.7 * rng.random()
        pairs = [[wins(rng, chance, games) for chance in (0.3, 0.3 + gain)] for _ in range(tasks)]
        moved = [[[scale * value + shift for value in side] for side in pair] for pair in pairs]
        (value, low, high), other = difference(pairs), difference(moved)
        assert (other.value, other.low > 0, other.high < 0) == (
            pytest.approx(scale * value, abs=1e-9),
            low > 0,
            high < 0,
        )


def test_a_small_gain_in_every_task_shows_however_much_the_tasks_differ():
    assert difference([([level], [level + 0.01]) for level in range(100)]).low > 0.009


@pytest.mark.parametrize("values", [(0, 1), (0, 0.25, 1), (0.5,), (-1, 1), (0, 10), (7,), (1e4, 1e4 + 4)])
def test_no_interval_leaves_the_range_and_all_but_a_lone_game_have_one(values):
    rng = random.Random(0)
    is_unit = all(0 <= value <= 1 for value in values)
    least, most = (0, 1) if is_unit else (min(values), max(values))
    for count, _ in itertools.product((1, 2, 3, 6, 12), range(40)):
        weights = [rng.random() ** 4 for _ in values]
        pairs = [[rng.choices(values, weights, k=rng.randint(1, 4)) for _ in "ab"] for _ in range(count)]
        mean, gain = mean_estimate([after for _, after in pairs]), difference(pairs)
        if mean.low is None:
            assert (count, len(pairs[0][1]), is_unit) == (1, 1, False)
            continue
        for (value, low, high), floor, ceiling in ((mean, least, most), (gain, least - most, most - least)):
            assert floor <= low <= value <= high <= ceiling
            assert low < high or not is_unit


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


MANY_GAMES = {
    "tasks are alike": (mean_estimate, 0.4, lambda rng: wins(rng, 0.4, 64)),
    "tasks differ": (mean_estimate, 0.4, lambda rng: wins(rng, rng.uniform(0.1, 0.7), 64)),
    "each task always ends alike": (mean_estimate, 0.3, lambda rng: wins(rng, 0.3, 1) * 64),
    "tasks gain alike": (difference, 0.1, lambda rng: gaining(rng, 0.1)),
    "tasks gain unequally": (difference, 0.2, lambda rng: gaining(rng, rng.uniform(0, 0.4))),
    "no gain, and each task always ends alike": (difference, 0, lambda rng: [wins(rng, 0.5, 1) * 64 for _ in "ab"]),
}


def gaining(rng, gain):
    chance = rng.uniform(0.2, 0.6)
    return wins(rng, chance, 64), wins(rng, chance + gain, 64)


@pytest.mark.parametrize(
    ("name", "tasks"), [*itertools.product(MANY_GAMES, (2, 4, 16)), ("tasks are alike", 1), ("tasks gain alike", 1)]
)
def test_intervals_of_few_tasks_with_many_games_cover_the_truth(name, tasks):
    """The truth of a lone task is its own, so it is simulated only where all tasks have the same."""
    (estimate, truth, draw), rng = MANY_GAMES[name], random.Random(0)
    found = [estimate([draw(rng) for _ in range(tasks)]) for _ in range(500)]
    assert fmean(each.low <= truth <= each.high for each in found) >= 0.92
    if tasks in (1, 16):
        assert fmean(each.high - each.low for each in found) < 1.3 * 2 * 1.96 * stdev(each.value for each in found)


@pytest.mark.parametrize("gain", [0.05, 0.1])
def test_sixteen_tasks_of_64_games_have_the_power_of_a_t_test(gain):
    rng, ours, plain = random.Random(0), [], []
    for _ in range(500):
        pairs = [gaining(rng, gain) for _ in range(16)]
        gains = [fmean(after) - fmean(before) for before, after in pairs]
        ours.append(difference(pairs).low > 0)
        plain.append(fmean(gains) > 2.131 * stdev(gains) / math.sqrt(16))
    assert fmean(ours) >= fmean(plain) - 0.05 > 0.5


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
    assert width < (1.3 if tasks == 60 else 2) * 2 * 1.96 * stdev(each.value for each in found)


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
