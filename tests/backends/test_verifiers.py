"""These need the extra `verifiers`, which cannot share an environment with `serve`: make test-verifiers."""

import itertools
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest

from agentenv_trl import AgentEnv, SetupError, evaluate, read_traces
from tests.support.chat_server import chat_server

pytest.importorskip("verifiers")
needs_uv = pytest.mark.skipif(not shutil.which("uv"), reason="verifiers would download uv, to install its harness")
ONE_BY_ONE = {"rollouts": 1, "concurrency": 1, "progress": False}


@pytest.fixture(autouse=True)
def _our_taskset(monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[1] / "support/tasksets")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)  # A tool server is a process of its own.


def played(env, replies, episodes=None):
    """The policy gives these replies in order. By default, each is a whole episode."""
    waiting = iter(replies)
    with chat_server(lambda request: next(waiting)) as server:
        evaluation = evaluate(env, **server.options, limit=episodes or len(replies), **ONE_BY_ONE)
    return evaluation.results, server.requests


@needs_uv
def test_rewards_are_the_tasksets_weighted_sum_and_one_worker_plays_them_all():
    with AgentEnv.open("verifiers:sums-taskset") as env:
        results, requests = played(env, ["1!", "7!", "3"])
    assert [(each.reward, each.solved) for each in results] == [(1.25, True), (0.25, False), (1, True)]
    metrics = [dict(each.metrics) for each in results]
    assert [(each["right"], each["keen"]) for each in metrics] == [(1, 1), (0, 1), (1, 0)]
    assert len({each["worker"] for each in metrics}) == 1
    assert [message["content"] for message in requests[0]["messages"]] == ["Be brief.", "What is 0 + 1?"]
    assert not requests[0].get("tools")


@needs_uv
@pytest.mark.parametrize(
    ("reply", "seconds", "crash"), [("no number!", 200, "TaskError"), ("hang", 1, "scoring_timeout")]
)
def test_a_reward_that_raises_or_comes_too_late_is_a_crash(reply, seconds, crash):
    with AgentEnv.verifiers("sums-taskset", env_config={"agent": {"timeout": {"scoring": seconds}}}) as env:
        (result,), _ = played(env, [reply])
    assert (result.crash, result.reward) == (crash, 0)


@needs_uv
def test_a_shared_tool_server_starts_once_and_ends_with_the_environment():
    call = '<tool_call>{"name": "server_process", "arguments": {}}</tool_call>'
    with AgentEnv.verifiers("sums-taskset", {"has_tools": True}) as env:
        results, requests = played(env, [call, "1", call, "2"], episodes=2)
    assert [each.reward for each in results] == [1, 1]
    first, second = (int(request["messages"][-1]["content"]) for request in requests[1::2])
    assert first == second and not psutil.pid_exists(first)


@needs_uv
def test_an_agent_trains_on_it(tmp_path):
    from tests.agent.support import train_env

    env = AgentEnv.verifiers("sums-taskset", {"size": 1}, trace_dir=tmp_path)
    train_env(env, lambda rollout: [["1!"], ["2"]][rollout]).assert_loss_is_on_the_sampled_tokens()
    assert sorted(trace.reward for trace in read_traces(tmp_path)) == [0, 1.25]


def test_held_out_tasks_come_from_other_settings():
    with AgentEnv.verifiers("sums-taskset", {"size": 2}, eval_config={"first": 10}) as env:
        prompts = {task.id: task.prompt for task in env.tasks.values()}
        assert pickle.loads(pickle.dumps(env.suites[0].backend.run)).env.taskset.config.size == 2
    assert prompts == {
        "train-0": "What is 0 + 1?",
        "train-1": "What is 1 + 1?",
        "eval-0": "What is 10 + 1?",
        "eval-1": "What is 11 + 1?",
    }


def test_an_endless_taskset_never_trains_on_its_first_tasks():
    with AgentEnv.verifiers("sums-taskset", {"size": None}) as env:
        assert env.is_endless and len(env.dataset_for("eval")) == 200
        rows = list(itertools.islice(env.dataset, 150))
    assert [row["prompt"][0]["content"] for row in rows] == [f"What is {n} + 1?" for n in range(200, 350)]


@pytest.mark.parametrize(
    ("keywords", "runtime", "harness"),
    [({}, "subprocess", "null"), ({"runtime": "docker"}, "docker", "bash")],
)
def test_no_cloud_and_no_shell_unless_a_runtime_is_named(keywords, runtime, harness):
    with AgentEnv.verifiers("sums-taskset", **keywords) as env:
        config = env.suites[0].backend.run.env.config
    assert (config.agent.runtime.type, config.agent_harnesses()["agent"].id) == (runtime, harness)


@pytest.mark.parametrize(
    ("taskset", "keywords", "words"),
    [
        ("no-such-taskset", {}, "must already be installed"),
        ("sums-taskset", {"config": {"sise": 1}}, "sise"),
        ("sums-taskset", {"config": "size=1"}, "config='size=1': .* dictionary"),
        ("sums-taskset", {"harness": 3}, "harness=3: "),
        ("", {}, "taskset='': "),
        ("sums-taskset", {"harness": "bash"}, "runs the model's code"),
        ("sums-taskset", {"runtime": "dokker"}, "dokker"),
        ("sums-taskset", {"env_config": {"id": "user-sim"}}, "exactly one agent"),
    ],
)
def test_what_cannot_work_is_refused_by_name(taskset, keywords, words):
    with pytest.raises(SetupError, match=words):
        AgentEnv.verifiers(taskset, **keywords)
