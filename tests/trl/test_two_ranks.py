import json

import pytest

from tests.support.ranks import run_two_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks("tests.trl.two_ranks", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", ["ours", "trl", "evaluated", "evaluated_bf16", "server", "server_auto"])
def test_faults_on_one_rank_neither_hang_nor_diverge(ranks, case):
    healthy, broken = (rank[case] for rank in ranks)
    assert healthy["weights"] == broken["weights"]
    assert None not in healthy["rewards"]
    assert set(broken["rewards"]) == {None}
    if "server" not in case:
        assert healthy["log"]["grad_norm"] == broken["log"]["grad_norm"] > 0
    if case != "trl":
        assert healthy["log"]["unscored_rate/tool_error"] == broken["log"]["unscored_rate/tool_error"] == 0.5


@pytest.mark.parametrize("case", ["lasting", "setup"])
def test_every_rank_stops_with_the_cause(ranks, case):
    assert all("only on rank 1" in rank[case]["stopped"] for rank in ranks)


def test_ranks_whose_rollouts_have_different_numbers_of_turns_stay_together(ranks):
    short, long = (rank["uneven"] for rank in ranks)
    assert max(short["messages"]) < min(long["messages"])
    assert short["weights"] == long["weights"]
    assert ranks[0]["sampled"]["weights"] == ranks[1]["sampled"]["weights"] != short["weights"]


@pytest.mark.parametrize("case", ["dapo", "bnpo", "grpo", "all_equal"])
def test_rollouts_that_move_between_ranks_give_trls_own_gradient(ranks, case):
    for rank in ranks:
        assert rank[case]["error"] < 1e-4
        assert (rank[case]["grad_norm"] == 0) == (case == "all_equal")


def test_ranks_refill_together(ranks):
    first, second = (rank["refill"] for rank in ranks)
    assert (first["weights"], first["state"]) == (second["weights"], second["state"])
    assert first["played"] == second["played"] > 18
    for mine, theirs in zip(first["advantages"], second["advantages"], strict=True):
        groups = [(mine + theirs)[at : at + 3] for at in range(0, 12, 3)]
        assert [sum(group) for group in groups] == pytest.approx([0] * 4, abs=1e-3)


def test_a_group_that_spans_ranks_is_ranked_whole(ranks):
    first, second = (rank["ranking"] for rank in ranks)
    assert (first["asked"], second["asked"]) == ([3, 4], [4])  # Two rollouts of the middle group are equal.
    tasks, rewards = zip(*first["played"], *second["played"], strict=True)
    assert tasks == tuple(f"stream-{row // 4}" for row in range(12))
    assert rewards == tuple(count / 10 for count in (*range(6), *range(3, 9)))
    assert first["weights"] == second["weights"]


def test_an_agents_crash_earns_the_worst_of_a_group_that_spans_the_ranks(ranks):
    crashing, losing = (rank["agent"] for rank in ranks)
    assert (crashing["rewards"], losing["rewards"]) == ([-2, -2] * 2, [-1, -2] * 2)
    assert crashing["weights"] == losing["weights"] and crashing["log"]["grad_norm"] > 0
    assert crashing["log"]["crash_rate/ZeroDivisionError"] == 0.5


@pytest.mark.parametrize("case", ["no_images", "images_on_one_rank"])
@pytest.mark.parametrize("family", ["gemma", "smolvlm"])
def test_a_vision_tower_that_sees_no_image_neither_stops_nor_parts_the_ranks(ranks, family, case):
    first, second = (rank[family][case] for rank in ranks)
    assert first == second
    assert first["moved"] == {"language": True, "vision": case == "images_on_one_rank"}
