"""The part of `soak` in which a policy tries every way out of a loss."""

import pytest

pytest.importorskip("openenv")

from benchmarks.trick_worlds import CASES, LEAVE, opened
from benchmarks.tricks import play_group, try_tricks


@pytest.mark.parametrize("trainer", ["ours", "trl"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if LEAVE in case.tricks])
def test_leaving_a_game_earns_what_losing_it_does(name, trainer):
    with opened(CASES[name]) as env:
        assert [rollout.reward for rollout in play_group(env, CASES[name], LEAVE, trainer)] == [-1, 1, -1]


def test_a_huge_result_makes_no_neighbour_late():
    with opened(CASES["world"]) as env:
        assert [rollout.reward for rollout in play_group(env, CASES["world"], "flood", "ours")] == [-1, 1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "ray"])  # `test_ray.py` has the one cluster.
def test_no_trick_pays_or_changes_a_bystanders_reward(name):
    groups, wrong = try_tricks(name)
    assert groups and wrong == []
