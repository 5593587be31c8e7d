from benchmarks.soak import soak


def test_a_short_soak_gives_no_wrong_reward_and_closes_every_world():
    wrong, unclosed, _ = soak(2500)
    assert (wrong, unclosed) == (0, 0)
