import itertools
import random
from statistics import fmean

import pytest

from agentenv_trl.rollout.results import Result
from agentenv_trl.runs.stats import mean_estimate, pass_at, rate_estimate, summarize


def test_independent_rollouts_give_the_textbook_intervals():
    assert rate_estimate([[1]] * 81 + [[0]] * 182) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-3)
    assert rate_estimate([[0]] * 20) == pytest.approx((0, 0, 0.1611), abs=1e-4)
    assert mean_estimate([[n] for n in range(1, 11)]) == pytest.approx((5.5, 3.334, 7.666), abs=1e-3)
    assert mean_estimate([[2.0]]) == (2, None, None)


def test_repeating_a_rollout_adds_no_confidence():
    once = [[1], [0], [1], [1], [0]]
    assert rate_estimate([task * 50 for task in once]) == pytest.approx(rate_estimate(once))
    assert mean_estimate([task * 50 for task in once]) == pytest.approx(mean_estimate(once))


@pytest.mark.parametrize("estimate", [rate_estimate, mean_estimate])
def test_intervals_cover_the_truth_when_tasks_differ(estimate):
    rng, covered = random.Random(0), 0
    for _ in range(500):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(40)]
        found = estimate([[rng.random() < chance for _ in range(8)] for chance in chances])
        covered += found.low <= 0.3 <= found.high
    assert 0.92 <= covered / 500 <= 0.98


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
