import asyncio
import json
import threading
from collections import UserDict

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, TooManyFaultsError, World, WorldError
from agentenv_trl.inspect.evaluation import evaluate
from agentenv_trl.inspect.training_data import filter_by_pass_rate
from agentenv_trl.runs.trace_reader import read_traces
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
        ({"split": "dev"}, "one of: train"),
        ({"world": Untaught}, "no expert"),
        ({"policy": None, "base_url": "nonsense"}, "http or https URL"),
    ],
)
def test_bad_input_is_explained(options, words):
    with pytest.raises(SetupError, match=words):
        run(**options)


def test_rollouts_are_recorded_in_order_however_they_end(tmp_path):
    second_closed = threading.Event()

    class SlowFirst(Counter):
        def score(self, reply):
            assert self.target != 3 or second_closed.wait(WAIT)
            return 0

        def close(self):
            second_closed.set()

    with AgentEnv.local(SlowFirst, counter_tasks(2), trace_dir=tmp_path) as env:
        evaluate(env, policy="random", rollouts=1, progress=False)
    assert [(trace.task_id, trace.fault) for trace in read_traces(tmp_path)] == [("to-3", None), ("to-4", None)]
