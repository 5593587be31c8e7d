import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from collections import UserDict

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, TooManyFaultsError, World, WorldError, compare, report
from agentenv_trl.inspect.evaluation import evaluate
from agentenv_trl.inspect.training_data import filter_by_pass_rate
from agentenv_trl.runs.trace_reader import read_traces
from tests.support.recipes import ROOT
from tests.support.runs import Echo
from tests.support.worlds import WAIT, Counter, counter_tasks


class Taught(Counter):
    def __init__(self, outages=None):
        self.outages = outages

    def score(self, reply):
        if error := self.outages and self.outages.get(self.target):
            raise error
        return super().score(reply)

    def expert(self, rng):
        yield "add", {"amount": self.target + self.target % 2}


def run(world=Taught, count=4, broken=(), **options):
    outages = UserDict(broken)  # like a client's state, this is no part of what the world is made from
    with AgentEnv.local(world, counter_tasks(count), world_kwargs={"outages": outages}) as env:
        return evaluate(env, **{"policy": "expert", "progress": False} | options)


def test_the_expert_solves_the_full_wordle():
    result = evaluate("wordle", policy="expert", rollouts=1, progress=False)
    assert (result.split, result.summary.tasks) == ("eval", 513)
    assert result.summary.solve_rate.low >= 0.95


def test_figures_keep_unscored_rollouts_apart(tmp_path, capsys):
    result = run(broken={3: WorldError("down", "score_error")}, output=tmp_path, progress=True)
    assert result.pass_rates == {"to-4": 1, "to-5": 0, "to-6": 1}
    assert (result.summary.unscored, result.summary.flat_groups) == ({"score_error": 4}, 1)
    assert result.summary.pass_at == pytest.approx({1: 2 / 3, 2: 2 / 3, 4: 2 / 3})
    assert "unscored      score_error 4" in str(result)
    assert "16/16" in capsys.readouterr().err
    assert json.loads((tmp_path / "summary.json").read_text())["solve_rate"]["value"] == pytest.approx(2 / 3)


def test_the_random_policy_follows_its_seed():
    first, again, other = (sorted(run(policy="random", seed=seed, rollouts=8).results) for seed in (1, 1, 2))
    assert first == again != other
    assert 0 < sum(result.solved for result in first) < len(first)


def test_episodes_run_side_by_side_up_to_the_limit():
    open_now, most, together = set(), [], asyncio.Barrier(4)

    class Meets(Taught):
        async def reset(self, task):
            super().reset(task)
            open_now.add(self)
            most.append(len(open_now))
            await asyncio.wait_for(together.wait(), WAIT)

        async def close(self):
            open_now.remove(self)

    assert run(Meets, concurrency=4).summary.unscored == {}
    assert (max(most), open_now) == (4, set())


def test_an_evaluation_resumes_where_it_stopped(tmp_path):
    with pytest.raises(SetupError, match="stop here"):
        run(broken={5: SetupError("stop here")}, output=tmp_path, concurrency=1)
    assert len(read_traces(tmp_path)) == 8
    with next(tmp_path.rglob("*.jsonl")).open("a") as file:
        file.write('{"version": 1, "ru')
    resumed = run(output=tmp_path)
    assert (resumed.resumed, len(read_traces(tmp_path))) == (8, 16)
    assert resumed.summary == run().summary
    assert "8 of these rollouts were played earlier" in str(resumed)
    assert run(output=tmp_path, limit=1).summary.rollouts == 4
    assert (run(output=tmp_path, rollouts=5).resumed, len(read_traces(tmp_path))) == (16, 20)


def test_unscored_rollouts_can_be_replaced_and_stay_counted(tmp_path):
    run(broken={4: WorldError("down", "score_error")}, output=tmp_path)
    assert "to-4" not in run(output=tmp_path).pass_rates
    retried = run(output=tmp_path, retry_unscored=True)
    assert (retried.pass_rates["to-4"], retried.summary.unscored) == (1, {"score_error": 4})
    assert sorted(trace.rollout for trace in read_traces(tmp_path) if trace.task_id == "to-4") == list(range(8))


@pytest.mark.parametrize(("change", "words"), [({"policy": "random"}, "policy was"), ({"count": 5}, "tasks was")])
def test_another_evaluation_is_not_resumed(tmp_path, change, words):
    run(output=tmp_path)
    with pytest.raises(SetupError, match=words):
        run(output=tmp_path, **change)
    (tmp_path / "eval.json").unlink()
    with pytest.raises(SetupError, match="not an evaluation's"):
        run(output=tmp_path)


def test_other_rows_of_a_wrapped_class_are_not_resumed(tmp_path):
    with AgentEnv.wrap(Echo, [{"answer": True}]) as env, AgentEnv.wrap(Echo, [{"answer": False}]) as other:
        evaluate(env, policy="random", output=tmp_path, progress=False)
        assert evaluate(env, policy="random", output=tmp_path, progress=False).resumed == 4
        with pytest.raises(SetupError, match="the train tasks changed"):
            evaluate(other, policy="random", output=tmp_path)


@pytest.mark.parametrize("mixed", [False, True])
def test_wrapped_rows_with_ids_of_their_own_are_filtered_by_ours(mixed):
    rows = [{"task_id": str(n + 1), "answer": answer} for n, answer in enumerate([None, True, None])]
    env = AgentEnv.wrap(Echo, rows)
    with AgentEnv.mix({"echo": env}) if mixed else env as env:
        result = evaluate(env, policy="random", rollouts=8, progress=False)
        assert list(filter_by_pass_rate(env, result)["answer"]) == [True]


@pytest.mark.parametrize("held_out", ["eval", "validation", "valid", "val", "dev", "test"])
def test_every_held_out_split_of_a_bundle_is_preferred_to_train(held_out):
    tasks = [Task(id=split, split=split, prompt="Count.", config={"target": 4}) for split in ("train", held_out)]
    with AgentEnv.local(Taught, tasks) as env:
        assert evaluate(env, policy="expert", progress=False).split == held_out


def test_a_world_that_always_breaks_stops_the_evaluation():
    with pytest.raises(TooManyFaultsError, match="down"):
        run(count=50, broken=dict.fromkeys(range(60), WorldError("down", "score_error")))


def test_the_worlds_of_a_mix_take_turns_and_are_reported_apart(tmp_path):
    worlds = {"count": AgentEnv.local(Taught, counter_tasks()), "words": AgentEnv.local("wordle")}
    with AgentEnv.mix(worlds, trace_dir=tmp_path) as env:
        result = evaluate(env, policy="expert", limit=4, rollouts=1, progress=False)
    assert sorted(result.pass_rates) == ["count/to-3", "count/to-4", "words/eval-0", "words/eval-1"]
    assert list(result.by_world) == ["count", "words"]
    assert [trace.phase for trace in read_traces(tmp_path)] == ["eval"] * 4


def test_it_runs_inside_a_running_loop():
    async def cell():
        return run()

    assert asyncio.run(cell()).summary.rollouts == 16


class Untaught(Taught):
    expert = World.expert


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policy": None}, "Say who plays"),
        ({"model": "m"}, "just one of"),
        ({"policy": "best"}, "expert or random"),
        ({"limit": 0}, "`limit` must"),
        ({"rollouts": 10**9}, "the limit is"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"top_k": 0.5}, "`top_k`"),
        ({"min_p": 2}, "`min_p`"),
        ({"max_tool_calling_iterations": -1}, "`max_tool_calling_iterations`"),
        ({"split": "dev"}, "one of: train"),
        ({"world": Untaught}, "no expert"),
        ({"policy": None, "base_url": "nonsense"}, "http or https URL"),
    ],
)
def test_bad_input_is_explained(options, words):
    with pytest.raises(SetupError, match=words):
        run(**options)


_STUCK = """
import os, signal, threading
from pathlib import Path
from agentenv_trl import AgentEnv
from tests.support.worlds import Counter, counter_tasks

class SlowFirst(Counter):
    def score(self, reply):
        if self.target == 3 and Path("kill").exists():
            threading.Event().wait()
        if self.target == 12 and Path("kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().score(reply)

env = AgentEnv.local(SlowFirst, counter_tasks(10))
"""


def test_a_kill_loses_only_the_rollouts_in_play(tmp_path):
    def command():
        words = [sys.executable, "-m", "agentenv_trl", "eval", "stuck.py:env", "--policy", "random", "--rollouts", "1"]
        importable = os.environ | {"PYTHONPATH": str(ROOT)}
        words += ["--concurrency", "2", "--output", "out"]
        return subprocess.run(words, cwd=tmp_path, env=importable, timeout=3 * WAIT).returncode

    (tmp_path / "stuck.py").write_text(_STUCK)
    (tmp_path / "kill").touch()
    assert command() == -signal.SIGKILL
    with next((out := tmp_path / "out").rglob("*.jsonl")).open("a") as file:
        file.write('{"version": 3, "ru')
    assert {trace.task_id for trace in read_traces(out)} == {f"to-{target}" for target in range(4, 12)}
    assert report(out).is_file()
    assert compare(out, out).tasks == 8 and "A has not finished" in str(compare(out, out))

    (tmp_path / "kill").unlink()
    assert command() == 0
    assert sorted(trace.task_id for trace in read_traces(out)[8:]) == ["to-12", "to-3"]
    assert compare(out, out).notes == []


@pytest.mark.parametrize("rollouts", [2, 8])
def test_a_resumed_evaluation_plays_the_very_games_that_were_cut_off(rollouts, tmp_path):
    def calls(folder):
        traces = (trace for trace in read_traces(folder) if trace.rollout < rollouts)
        return sorted((each.task_id, each.rollout, each.transcript().completion) for each in traces)

    run(policy="random", rollouts=8, output=tmp_path)
    whole, path = calls(tmp_path), next(tmp_path.rglob("*.jsonl"))
    assert len({str(completion) for *_, completion in whole}) > 4
    for lost in ({0, 3, 4}, {1, 7}):  # Each kill finds other rollouts still in play.
        rows = path.read_text().splitlines(keepends=True)
        path.write_text("".join(row for row in rows if json.loads(row)["rollout"] not in lost))
        run(policy="random", rollouts=rollouts, output=tmp_path)
        assert calls(tmp_path) == whole
    assert run(policy="random", rollouts=8, output=tmp_path).results == run(policy="random", rollouts=8).results


def test_an_evaluation_whose_traces_have_no_numbers_goes_on_in_its_own_form(tmp_path):
    run(policy="random", rollouts=2, output=tmp_path, concurrency=1)
    path = next(tmp_path.rglob("*.jsonl"))
    path.write_text(re.sub(r',"rollout":\d+', "", path.read_text()).replace('"version":3', '"version":2'))
    assert run(policy="random", output=tmp_path).results == run(policy="random").results
    assert {(row["version"], "rollout" in row) for row in map(json.loads, path.read_text().splitlines())} == {
        (2, False)
    }


def test_the_order_of_the_traces_changes_no_figure(tmp_path):
    first = run(policy="random", output=tmp_path)
    summary, path = (tmp_path / "summary.json").read_text(), next(tmp_path.rglob("*.jsonl"))
    path.write_bytes(b"".join(reversed(path.read_bytes().splitlines(keepends=True))))
    again = run(policy="random", output=tmp_path)
    assert [each.task_id for each in again.results] == [each.task_id for each in first.results]
    assert (again.resumed, (tmp_path / "summary.json").read_text()) == (16, summary)


def test_a_stopped_evaluation_keeps_no_summary_of_fewer_rollouts(tmp_path):
    run(output=tmp_path, limit=1)
    with pytest.raises(SetupError, match="stop here"):
        run(broken={5: SetupError("stop here")}, output=tmp_path, concurrency=1)
    assert not (tmp_path / "summary.json").exists()
