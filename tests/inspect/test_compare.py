"""`compare`, and the world's metrics in an evaluation."""

import json
import math
import random
from statistics import fmean, stdev

import pytest

import agentenv_trl
from agentenv_trl import AgentEnv, Score, SetupError, Task, World, WorldError, cli, evaluate
from agentenv_trl.runs import stats
from tests.support.worlds import Counter, counter_tasks


class Marked(World):
    def __init__(self, marks):
        self.marks = marks

    def score(self, reply):
        if math.isnan(mark := self.marks[int(self.task.id)]):
            raise WorldError("The marks are lost.")
        return Score(mark, metrics={"tens": 10 * mark, "if solved": 1 if mark == 1 else math.nan})


def marked(marks, **settings):
    tasks = [Task(id=str(number), prompt="Go.") for number in range(len(marks))]
    return AgentEnv.local(Marked, tasks, world_kwargs={"marks": marks}, **settings)


def play(env, output=None):
    with env:
        return evaluate(env, policy="random", rollouts=2, output=output, progress=False)


def printed(capsys, *words):
    with pytest.raises(SystemExit) as caught:
        cli.main([str(word) for word in words])
    assert caught.value.code == 0
    return capsys.readouterr().out


def test_the_difference_is_paired_on_the_tasks_that_both_scored(tmp_path, capsys):
    a, b = [0, 0, 1, 1, 0.5, 1, 1], [1, 1, 0, 1, 0.75, math.nan]
    play(marked(a), tmp_path / "a")
    play(marked(b), tmp_path / "b")
    result = agentenv_trl.compare(tmp_path / "a", tmp_path / "b")
    gains = [after - before for before, after in zip(a[:5], b[:5], strict=True)]
    margin = 2.776 * stdev(gains) / math.sqrt(5)
    assert (result.tasks, result.won, result.lost) == (5, ["0", "1"], ["2"])
    assert result.reward[:2] == pytest.approx((0.5, 0.75))
    assert result.reward.difference == pytest.approx((0.25, 0.25 - margin, 0.25 + margin))
    assert (*result.solve_rate[:2], result.solve_rate.difference.value) == pytest.approx((0.4, 0.6, 0.2))
    assert result.metrics["tens"].difference.value == pytest.approx(2.5)
    assert result.metrics["if solved"].difference == (0, None, None)

    text = printed(capsys, "compare", tmp_path / "a", tmp_path / "b")
    for part in (
        "A 40.0%   B 60.0%   difference +20.0% (95% interval: -",
        "B won         2: 0, 1",
        "world_kwargs.marks changed",
        "Left out of B: 1 of 6 tasks, and 2 unscored rollouts.",
    ):
        assert part in text
    as_json = json.loads(printed(capsys, "compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert (as_json["lost"], as_json["reward"]["difference"]["value"]) == (["2"], 0.25)


def test_a_few_wins_are_not_certain():
    assert stats.rate_difference([1, 1, 1]).low < 0 < stats.rate_difference([0] * 50).high


@pytest.mark.parametrize(("tasks", "win", "loss"), [(5, 0.3, 0.3), (30, 0.1, 0.02), (200, 0.2, 0.1)])
def test_the_interval_holds_the_true_difference(tasks, win, loss):
    rng = random.Random(0)
    samples = [rng.choices([1, -1, 0], [win, loss, 1 - win - loss], k=tasks) for _ in range(1000)]
    covered = fmean(each.low <= win - loss <= each.high for each in map(stats.rate_difference, samples))
    assert 0.93 < covered < 0.999


def test_what_cannot_be_compared_is_explained(tmp_path):
    play(marked([1, 0]), tmp_path / "a")
    play(AgentEnv.local(Counter, counter_tasks()), tmp_path / "other tasks")
    play(AgentEnv.local(Counter, [Task(id="0", prompt="Count.", config={"target": 1})]), tmp_path / "same ids")
    for name, words in (("other tasks", "no scored task in"), ("same ids", "no scored task in"), ("none", "--output")):
        with pytest.raises(SetupError, match=words):
            agentenv_trl.compare(tmp_path / "a", tmp_path / name)


def test_an_evaluation_prints_and_stores_the_world_s_metrics_also_when_resumed(tmp_path):
    for _ in range(2):
        result = play(marked([1, 0.5, 0, math.nan]), tmp_path)
        stored = json.loads((tmp_path / "summary.json").read_text())
        assert {name: each["value"] for name, each in stored["metrics"].items()} == {"if solved": 1, "tens": 5}
        assert stored["worlds"]["Marked"]["metrics"] == stored["metrics"]
        assert "tens          5.000 (95% interval" in str(result)


def test_the_metrics_of_a_mix_s_worlds_stay_apart():
    result = play(AgentEnv.mix({"low": marked([0]), "high": marked([0.5])}))
    assert {name: each.value for name, each in result.summary.metrics.items()} == {"high/tens": 5, "low/tens": 0}
    assert result.by_world["high"].metrics["tens"].value == 5


def test_every_tasks_flag_counts(tmp_path, capsys):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"id,prompt,config.secret\n{name},Play.,crane\n")
    files = ["--tasks", tmp_path / "a.csv", "--tasks", tmp_path / "b.csv"]
    assert "8 rollouts of 2 tasks" in printed(capsys, "eval", "wordle", "--policy", "expert", *files)
    with pytest.raises(SetupError, match=r"Two tasks have the id 'a'; the first is at .*a\.csv"):
        AgentEnv.local("wordle", [tmp_path / "a.csv", str(tmp_path / "a.csv")])
