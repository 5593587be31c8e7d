"""`compare`, and the world's metrics in an evaluation."""

import json
import math
import re

import pytest

import agentenv_trl
from agentenv_trl import AgentEnv, Score, SetupError, Task, World, WorldError, cli, evaluate
from agentenv_trl.rollout.results import Result
from agentenv_trl.runs import summaries
from agentenv_trl.runs.games import write_games
from agentenv_trl.runs.identity import Identity, describe_worlds
from agentenv_trl.runs.stats import paired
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
    assert (result.tasks, result.won, result.lost) == (5, ["0", "1"], ["2"])
    assert result.reward[:2] == pytest.approx((0.5, 0.75))
    sides = ({task: [mark] * 2 for task, mark in enumerate(marks[:5])} for marks in (a, b))
    assert result.reward.difference == pytest.approx((0.25, *paired(*sides).difference[1:]))
    assert result.metrics["tens"].difference == pytest.approx([10 * each for each in result.reward.difference])
    assert (*result.solve_rate[:2], result.solve_rate.difference.value) == pytest.approx((0.4, 0.6, 0.2))
    assert result.metrics["if solved"].difference.value == 0

    text = " ".join(printed(capsys, "compare", tmp_path / "a", tmp_path / "b").split())
    for part in (
        "A B difference 95% interval solve rate 40.0% 60.0% +20.0% -",
        "unscored 0.0% 16.7% +16.7%",
        "B won 2: 0, 1",
        "the solve rate went from 40.0% to 60.0% on 5 tasks paired only by id, whose content may differ",
        ": +20.0 points (95% interval: -",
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
        "rose from 0.0% to 100.0% on the same 12 tasks: +100.0 points (95% interval: +75.0 to +100.0)."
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


def games(world, count, reward, solved):
    return [Result(world, f"{world}/{task}", None, "finished", reward, solved, None) for task in range(count)]


def finished_run(folder, before, after, worlds, **settings):
    identity = Identity({"model_name_or_path": "model", **settings}, worlds=worlds)
    summaries.write_summary(folder, {"before": {}, "after": {}, **summaries.as_stored(identity)})
    write_games(folder, "before", before)
    write_games(folder, "after", after)
    return folder


def test_the_sentence_takes_the_reward_unless_every_task_has_a_solve_rate(tmp_path):
    before, after = (
        games("a", 8, 0, False) + games("b", 200, 0.9, None),
        games("a", 8, 1, True) + games("b", 200, 0.1, None),
    )
    result = agentenv_trl.compare(finished_run(tmp_path, before, after, {"a": {}, "b": {}}))
    assert result.sentence.startswith(
        "With GRPO, the reward fell from 0.865 to 0.135 on the same 208 tasks: -0.731 (95%"
    )
    assert "solve rate in a 0.0% 100.0%" in " ".join(result.table.split())


@pytest.mark.parametrize(("before", "after", "solved"), [(0.1, 0.9, False), (5, 80, True)])
def test_the_sentence_takes_the_reward_if_no_game_or_every_game_is_solved(before, after, solved, tmp_path):
    run = finished_run(tmp_path, games("a", 30, before, solved), games("a", 30, after, solved), {"a": {}})
    assert agentenv_trl.compare(run).sentence.startswith(f"With GRPO, the reward rose from {before:.3f} to {after:.3f}")


def test_a_world_that_gave_a_verdict_on_one_side_has_a_solve_rate_on_both(tmp_path):
    always = games("b", 50, 1, True)
    run = finished_run(tmp_path, games("a", 50, 0, None) + always, games("a", 50, 1, True) + always, {"a": {}, "b": {}})
    assert "the solve rate rose from 50.0% to 100.0% on the same 100 tasks" in agentenv_trl.compare(run).sentence


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_against_an_evaluation_notes_what_differs_and_nothing_else(order, tmp_path):
    def counting(split="eval", prompt="Count.", **settings):
        tasks = [Task(id=f"Counter/{number}", prompt=prompt, split=split, config={"target": 1}) for number in range(3)]
        return AgentEnv.local(Counter, [*tasks, Task(id="lesson", prompt="Learn.", config={"target": 1})], **settings)

    def compared(name, env):
        play(env, tmp_path / name)
        return agentenv_trl.compare(*[run, tmp_path / name][::order])

    with counting() as env:
        worlds = describe_worlds(env.suites)
    worlds["Counter"]["the dataset"] = "1 rows of train"
    trls_defaults = {"seed": 42, "min_p": None, "top_k": 0, "temperature": 1.0, "chat_template_kwargs": None}
    run = finished_run(tmp_path / "run", [], games("Counter", 3, 0, False), worlds, **trls_defaults)
    alike = compared("alike", counting())
    assert alike.notes == [] and "on the same 3 tasks" in alike.sentence
    limited = compared("limited", counting(max_turns=1))
    assert limited.notes == [f"From A to B: max_turns is {'new' if order == 1 else 'gone'}."] and limited.has_same_tasks
    for split in ("eval", "test"):
        other = compared(split, counting(split, "Count again."))
        assert f"the {split} tasks" in other.notes[0] and "the same" not in other.sentence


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
