"""`compare`, and the world's metrics in an evaluation."""

import json
import math
import re
from statistics import fmean, stdev

import pytest

import agentenv_trl
from agentenv_trl import AgentEnv, Score, SetupError, Task, World, WorldError, cli, evaluate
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
    with_extremes = [*gains, 1, -1]
    centre, margin = fmean(with_extremes), 1.959964 * stdev(with_extremes) / math.sqrt(7)
    assert (result.tasks, result.won, result.lost) == (5, ["0", "1"], ["2"])
    assert result.reward[:2] == pytest.approx((0.5, 0.75))
    assert result.reward.difference == pytest.approx((0.25, centre - margin, centre + margin))
    assert (*result.solve_rate[:2], result.solve_rate.difference.value) == pytest.approx((0.4, 0.6, 0.2))
    assert result.metrics["tens"].difference.value == pytest.approx(2.5)
    assert result.metrics["if solved"].difference.value == 0

    text = " ".join(printed(capsys, "compare", tmp_path / "a", tmp_path / "b").split())
    for part in (
        "A B difference 95% interval solve rate 40.0% 60.0% +20.0% -",
        "unscored 0.0% 16.7% +16.7%",
        "B won 2: 0, 1",
        "the solve rate went from 40.0% to 60.0% on the same 5 tasks: +20.0 points (95% interval: -",
        "which may be chance.",
        "world_kwargs.marks changed",
        "Left out of B: 1 of 6 tasks, and 2 unscored rollouts.",
    ):
        assert part in text
    as_json = json.loads(printed(capsys, "compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert (as_json["lost"], as_json["reward"]["difference"]["value"]) == (["2"], 0.25)


def test_the_last_line_says_whether_it_is_a_gain_and_what_did_not_happen_is_left_out(tmp_path):
    play(marked([0] * 12), tmp_path / "a")
    assert not re.search("unscored|crash", str(play(marked([1] * 12), tmp_path / "b")))
    gain, loss = (str(agentenv_trl.compare(tmp_path / a, tmp_path / b)) for a, b in ("ab", "ba"))
    assert gain.endswith(
        "rose from 0.0% to 100.0% on the same 12 tasks: +100.0 points (95% interval: +57.7 to +100.0)."
    )
    assert "the solve rate fell from 100.0% to 0.0%" in loss
    assert not re.search("unscored|crash|malformed|out of tokens|B lost", gain)
    with pytest.raises(SetupError, match="holds no run"):
        agentenv_trl.compare(tmp_path / "a")


def test_each_world_of_a_mix_has_its_own_rows(tmp_path):
    for name, mark in (("a", 0), ("b", 1)):
        play(AgentEnv.mix({"[red]moves": marked([mark] * 2), "stays": marked([0] * 2)}), tmp_path / name)
    table = " ".join(agentenv_trl.compare(tmp_path / "a", tmp_path / "b").table.split())
    assert re.search(r"solve rate 0.0% 50.0% .* \[red\]moves 0.0% 100.0% .* stays 0.0% 0.0% .* reward", table)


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
        assert "tens 5.000" in " ".join(str(result).split())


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
