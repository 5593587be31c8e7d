"""A game that does not say what is solved has no solve rate, wherever figures are shown."""

import json

import gymnasium
import pytest

from agentenv_trl import (
    AgentEnv,
    SetupError,
    Task,
    compare,
    evaluate,
    filter_by_pass_rate,
    good_episodes,
    read_traces,
    report,
    serving,
)
from tests.support.training import call, train


class Points(gymnasium.Env):
    """Action 1 earns a point and ends the game, and action 0 breaks it. Only that last step has an `info`."""

    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(1)

    def __init__(self, info):
        self.info = info

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1 / action, True, False, self.info


def game(name="points", info=None, **options):
    tasks = [Task(id=str(number), prompt=f"Play {name}.") for number in range(2)]
    return AgentEnv.gymnasium(lambda: Points(info or {}), tasks, name=name, **options)


def goal(**options):
    return game("goal", {"is_success": True}, **options)


def three_endings(env):
    """A finished game, a crashed one, and one that is given up."""
    outcomes = []
    for actions in ([1], [0], []):
        episode = env.episode("0")
        for action in actions:
            episode.call("step", action=action)
        outcomes.append(episode.result())
    assert [bool(outcome.crash) for outcome in outcomes] == [False, True, False]
    return outcomes


def test_neither_an_end_nor_a_crash_is_a_verdict_here_or_on_a_server(tmp_path):
    with game(trace_dir=tmp_path) as env, serving(env) as url, AgentEnv(url) as remote:
        assert {outcome.solved for each in (env, remote) for outcome in three_endings(each)} == {None}
    assert {(trace.solved, trace.fault) for trace in read_traces(tmp_path)} == {(None, None)}
    for line in next(tmp_path.glob("*.jsonl")).read_text().splitlines():
        assert None not in json.loads(line).values()
    assert "<h3>Solve rate" not in report(tmp_path).read_text()
    with pytest.raises(SetupError, match="Set `min_reward`"):
        good_episodes(tmp_path)
    assert len(good_episodes(tmp_path, min_reward=1)) == 1


def test_where_a_game_speaks_only_at_its_end_other_episodes_are_not_solved(tmp_path):
    with goal(trace_dir=tmp_path) as env:
        three_endings(env)
    assert "<b>33.3%</b>" in report(tmp_path).read_text()


@pytest.mark.parametrize("name", [name for name in gymnasium.registry if name.startswith(("Taxi", "CliffWalking-"))])
def test_eval_and_compare_show_rewards_alone(name, tmp_path):
    with AgentEnv.gymnasium(name, unfinished_reward=-50) as env:
        for seed in (0, 1):
            result = evaluate(env, policy="random", limit=2, seed=seed, output=tmp_path / str(seed), progress=False)
        with pytest.raises(SetupError, match="Leave out `low` and `high`"):
            filter_by_pass_rate(env, result, low=0.1)
    compared = compare(tmp_path / "0", tmp_path / "1")
    assert (result.summary.solve_rate, result.pass_rates, compared.solve_rate, compared.tasks) == (None, {}, None, 2)
    for text in map(repr, (result, compared)):
        assert ("  reward" in text, "solve rate" in text, "pass@" in text) == (True, False, False)


def test_a_mix_has_the_solve_rate_of_the_worlds_that_define_one(tmp_path, caplog):
    with AgentEnv.mix({"points": game(trace_dir=tmp_path), "goal": goal(trace_dir=tmp_path)}) as env:
        log = train(env, [call("step", action=1)], rollouts=8).log
        assert "solve rate in goal " in repr(evaluate(env, policy="random", split="train", rollouts=4, progress=False))
    assert {name: log[name] for name in log if "solve_rate" in name} == {"solve_rate": 1, "solve_rate/goal": 1}
    assert log["reward/points"] == 1
    assert {episode["messages"][0]["content"][:9] for episode in good_episodes(tmp_path)} == {"Play goal"}
    assert "No episode of points says" in caplog.text
