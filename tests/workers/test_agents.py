"""An agent's runs each have a process of their own."""

import asyncio
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from agentenv_trl import AgentEnv, Score, Task, evaluate
from tests.agent.support import TASKS, ask, said, train_agent
from tests.support.killed import WAIT, has_ended
from tests.support.recipes import ROOT
from tests.support.training import train

CURRENT = {}


def results(run, tasks=TASKS, rollouts=1, concurrency=16, **options):
    with AgentEnv.agent(run, tasks, max_fault_rate=None, **options) as env:
        return evaluate(env, policy="random", rollouts=rollouts, concurrency=concurrency, progress=False).results


def metrics(played, name):
    return [dict(result.metrics)[name] for result in played]


def pid_after_a_reply(task, endpoint):
    ask(endpoint)
    return Score(1, metrics={"pid": os.getpid()})


def test_an_agent_that_keeps_its_key_in_a_global_gets_its_own_replies():
    everyone = multiprocessing.Barrier(4)

    def run(task, endpoint):
        CURRENT["endpoint"] = endpoint
        everyone.wait(WAIT)
        return float(said(ask(CURRENT["endpoint"]))["content"])

    trained = train_agent(run, lambda rollout: [str(rollout)], rollouts=4, num_generations=4)
    assert trained.run.rewards == [0, 1, 2, 3]


def test_closures_and_tasks_that_do_not_pickle_work():
    lock = threading.Lock()

    def run(task, endpoint):
        with lock:
            task.config["seen"].append(ask(endpoint))
            return task.config["grade"](len(task.config["seen"]))

    task = Task(id="t", prompt="", config={"grade": lambda count: count / 2, "seen": []})
    assert [result.reward for result in results(run, [task], rollouts=3, concurrency=1)] == [0.5] * 3


def test_a_function_that_was_defined_again_is_used_by_the_next_evaluation():
    notebook = {"ask": ask}
    exec("def run(task, endpoint): return ask(endpoint) and grade()", notebook)
    with AgentEnv.agent(notebook["run"], TASKS) as env:
        for reward in (1, 2):
            exec(f"def grade(): return {reward}", notebook)
            assert evaluate(env, policy="random", rollouts=1, progress=False).results[0].reward == reward


def test_a_worker_is_used_again_and_ends_with_its_environment():
    pids = metrics(results(pid_after_a_reply, rollouts=3, concurrency=1), "pid")
    assert len(set(pids)) == 1 and pids[0] != os.getpid() and not psutil.pid_exists(int(pids[0]))


def test_runs_wait_their_turn_for_the_workers_that_are_allowed():
    played = results(pid_after_a_reply, rollouts=8, runner_kwargs={"workers": 2})
    assert len(played) == 8 and len(set(metrics(played, "pid"))) == 2


def test_a_run_that_cannot_wait_for_a_worker_is_unscored():
    def run(task, endpoint):
        return bool(ask(endpoint))

    options = {"runner_kwargs": {"workers": 1}, "reset_retries": 0}
    with AgentEnv.agent(run, TASKS, **options) as env:
        assert train(env, ["5"], rollouts=2).rewards == [1, None]
        assert env.counts["unscored/full"] == 1


def test_a_task_that_a_run_leaves_behind_cannot_act_in_the_next():
    async def run(task, endpoint):
        CURRENT["task"] = asyncio.create_task(asyncio.Event().wait())
        return await asyncio.to_thread(pid_after_a_reply, task, endpoint)

    assert len(set(metrics(results(run, rollouts=2, concurrency=1), "pid"))) == 2


def test_a_worker_has_its_main_thread_its_own_luck_and_no_gpu():
    everyone = multiprocessing.Barrier(2)

    def run(task, endpoint):
        ask(endpoint)
        everyone.wait(WAIT)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        luck = {"numpy": np.random.random(), "torch": float(torch.rand(()))}
        return Score(float(os.environ["CUDA_VISIBLE_DEVICES"] == ""), metrics=luck)

    played = results(run, rollouts=2)
    assert [result.reward for result in played] == [1, 1]
    assert all(len(set(metrics(played, name))) == 2 for name in ("numpy", "torch"))


def test_a_worker_does_not_share_the_trainers_connections():
    ours, theirs = socket.socketpair()

    def run(task, endpoint):
        ask(endpoint)
        ours.send(b"mixed up")

    with ours, theirs:
        assert results(run)[0].crash == "BrokenPipeError"
        ours.send(b"still ours")
        assert theirs.recv(100) == b"still ours"


def test_each_worker_has_its_own_place_in_an_open_file_and_its_own_threads_in_a_pool(tmp_path):
    (tmp_path / "digits").write_text("0123456789")
    with open(tmp_path / "digits", "rb", buffering=0) as file, ThreadPoolExecutor(1) as pool:
        everyone = multiprocessing.Barrier(2)

        def run(task, endpoint):
            ask(endpoint)
            everyone.wait(WAIT)
            return int(pool.submit(file.read, 1).result(WAIT))

        assert pool.submit(file.read, 3).result() == b"012"
        assert [result.reward for result in results(run, rollouts=2)] == [3, 3]
        assert file.read(1) == b"3"


async def exit_in_a_task():
    async def execute():
        sys.exit()

    await asyncio.wait_for(execute(), WAIT)


WAYS = {
    "exit": (exit_in_a_task, "SystemExit"),
    "die": (lambda: os._exit(3), "worker_died"),
    "kill": (lambda: os.killpg(0, signal.SIGKILL), "worker_died"),
    "compute": (lambda: 9**9**99, "DeadlineError"),
}


@pytest.mark.parametrize(("runner", "way"), [*(("processes", way) for way in WAYS), ("threads", "exit")])
def test_a_run_that_breaks_its_process_loses_alone(runner, way):
    misbehave, crash = WAYS[way]

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        if task.id == "bad":
            await misbehave()
        return 1

    tasks = [Task(id=name, prompt="") for name in ("bad", "good", "later")]
    played = results(run, tasks, concurrency=2, runner=runner, run_timeout=4)
    assert [(result.reward, result.crash) for result in played] == [(0, crash), (1, None), (1, None)]


def test_on_threads_later_runs_get_a_new_loop_in_place_of_a_blocked_one():
    release = threading.Event()

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        return task.id == "later" or release.wait(WAIT)

    tasks = [Task(id=name, prompt="") for name in ("blocks", "later")]
    try:
        played = results(run, tasks, concurrency=1, runner="threads", run_timeout=3)
    finally:
        release.set()
    assert [(result.reward, result.crash) for result in played] == [(0, "DeadlineError"), (1, None)]


@pytest.mark.parametrize("hangs", [True, False])
def test_what_a_run_started_ends_with_it(hangs, tmp_path):
    def run(task, endpoint):
        ask(endpoint)
        daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True)
        (tmp_path / "pids").write_text(f"{subprocess.Popen(['sleep', '600']).pid} {int(daemon.stdout)}")
        return hangs and threading.Event().wait()

    with AgentEnv.agent(run, TASKS, run_timeout=3) as env:
        evaluate(env, policy="random", rollouts=1, progress=False)
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert len(pids) == 2 and all(map(has_ended, pids))


_CROWD = """
import http.client, json, resource, sys, urllib.parse
from agentenv_trl import AgentEnv, Task, evaluate

def run(task, endpoint):
    client = http.client.HTTPConnection(urllib.parse.urlsplit(endpoint.base_url).netloc)
    body = json.dumps({"model": endpoint.model, "messages": [{"role": "user", "content": "Hello."}]})
    client.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {endpoint.api_key}"})
    return client.getresponse().status == 200

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with AgentEnv.agent(run, [Task(id="t", prompt="")], runner=sys.argv[1]) as env:
    print(evaluate(env, policy="random", rollouts=512, concurrency=512, progress=False).summary.endings, env.counts)
"""


@pytest.mark.parametrize("runner", ["processes", "threads"])
def test_more_agents_than_the_limit_on_files_allows_wait_their_turn(runner):
    done = subprocess.run([sys.executable, "-c", _CROWD, runner], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "{'finished': 512} Counter({'episodes': 512})", done.stderr
    assert "ulimit -n" in done.stderr
