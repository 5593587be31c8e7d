"""Worlds and tables with `runner="processes"`."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from mmap import mmap
from pathlib import Path

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, ToolError, World, WorldError, evaluate, tool
from agentenv_trl.core import deadline
from agentenv_trl.core.errors import DeadlineError
from tests.support.killed import has_ended
from tests.support.training import call, train
from tests.support.worlds import ONE_TASK, Counter, counter_tasks


class Machine(World):
    def __init__(self, closed):
        self.closed = closed

    @tool(timeout=1)
    def run(self, code: str) -> str:
        """Evaluate Python."""
        return str(eval(code, {**IN_REACH, "world": self}))

    def score(self, reply):
        return 1

    def close(self):
        self.closed.touch()


def throw(error):
    raise error


IN_REACH = {
    each.__name__: each
    for each in (ThreadPoolExecutor, mmap, os, signal, subprocess, threading, throw, ToolError, WorldError)
}


@pytest.fixture
def machines(tmp_path):
    options = {"world_kwargs": {"closed": tmp_path / "closed"}, "faults": ConnectionError}
    with AgentEnv.local(Machine, ONE_TASK, runner="processes", **options) as env:
        yield env


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_a_world_trains_as_it_does_on_threads(trainer):
    script = [call("add", amount=0), call("add", amount=3)]
    runs = []
    for runner in ("threads", "processes"):
        with AgentEnv.local(Counter, counter_tasks(), runner=runner) as env:
            runs.append([(each.reward, each.results) for each in train(env, script, trainer).rollouts])
    assert runs[0] == runs[1] and [reward for reward, _ in runs[0]] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("code", "kind", "cause"),
    [
        ("{}['a']", "crash", "KeyError"),
        ("os._exit(3)", "crash", "worker_died"),
        ("9**9**99", "crash", "DeadlineError"),
        ("threading.Event().wait()", "crash", "DeadlineError"),
        ("throw(OSError(24, 'Too many open files'))", "crash", "OSError"),
        ("throw(ConnectionResetError())", "fault", "tool_error"),
        ("throw(WorldError('It is down.', 'database'))", "fault", "database"),
    ],
)
def test_a_failure_follows_the_rule_and_spares_its_neighbours(machines, code, kind, cause):
    with machines.episode("only") as bystander, machines.episode("only") as episode:
        episode.call("run", code=code)
        assert getattr(episode.result(), kind).cause == cause
        assert (bystander.call("run", code="1 + 1"), bystander.result().reward) == ("2", 1)


@pytest.mark.parametrize(
    "code",
    [
        "1 / 0",
        "os.chdir('/')",
        "threading.Thread(target=threading.Event().wait).start()",
        "mmap(-1, 1 << 60)",
        "ThreadPoolExecutor().submit(threading.Event().wait)",
    ],
)
def test_a_worker_that_may_be_damaged_is_not_used_again(machines, code):
    with machines.episode("only") as episode:
        first = episode.call("run", code="os.getpid()")
        episode.call("run", code=code)
        assert episode.result().fault is None
    assert machines.episode("only").call("run", code="os.getpid()") != first


def test_a_graders_missed_deadline_is_not_taken_for_the_worlds(machines, monkeypatch):
    monkeypatch.setitem(IN_REACH, "DeadlineError", DeadlineError)
    with machines.episode("only") as episode:
        episode.call("run", code="throw(DeadlineError('no answer within 60 s'))")
        assert episode.result().crash.message == "no answer within 60 s"


def wait_in_a_queue():
    with deadline.paused():
        threading.Event().wait(3.5)


def test_a_deadline_that_is_paused_in_the_worker_does_not_get_it_killed(machines, monkeypatch):
    monkeypatch.setitem(IN_REACH, "wait_in_a_queue", wait_in_a_queue)
    assert machines.episode("only").call("run", code="wait_in_a_queue() or 'served'") == "served"


def test_a_mistake_is_read_and_the_world_can_set_signal_handlers(machines):
    with machines.episode("only") as episode:
        assert episode.call("run", code="throw(ToolError('No.'))") == "Error: No."
        assert episode.call("run", code="signal.signal(signal.SIGALRM, signal.SIG_DFL) and ''") == "0"
        assert episode.result().reward == 1


def test_a_missed_deadline_closes_the_world_and_ends_all_that_it_left(machines, tmp_path):
    with machines.episode("only") as episode:
        child = int(episode.call("run", code="subprocess.Popen(['sleep', '600']).pid"))
        episode.call("run", code="threading.Event().wait()")
    assert (tmp_path / "closed").exists() and has_ended(child)


def test_the_workspace_of_a_worker_that_died_is_removed(machines):
    with machines.episode("only") as episode:
        workspace = Path(episode.call("run", code="world.workspace"))
        assert workspace.is_dir()
        episode.call("run", code="os._exit(3)")
        assert "exited with status 3" in episode.result().crash.message
    assert not workspace.exists()


def test_a_world_that_finishes_between_calls_ends_its_episode_in_a_worker_that_was_used_before(machines):
    pids = set()
    for _ in range(2):
        with machines.episode("only") as episode:
            pids.add(episode.call("run", code="threading.Timer(0.2, world.finish).start() or os.getpid()"))
            assert episode._episode.outcome.result(30).ending == "finished"
    assert len(pids) == 1


def test_play_goes_on_after_the_fork_server_was_killed(machines):
    with machines.episode("only") as episode:
        server = int(episode.call("run", code="os.getppid()"))
        worker = int(episode.call("run", code="os.getpid()"))
    os.kill(server, signal.SIGKILL)
    assert has_ended(worker)
    with machines.episode("only") as episode:
        assert episode.call("run", code="1 + 1") == "2"


def test_a_table_runs_its_closures_in_workers():
    lock, trainer = threading.Lock(), os.getpid()

    def reward(reply, row):
        with lock:
            return None if row["answer"] else float(os.getpid() != trainer)

    rows = [{"question": "?", "answer": 0}, {"question": "!", "answer": 1}]
    with AgentEnv.from_dataset(rows, reward=reward, runner="processes") as env:
        played = evaluate(env, policy="random", rollouts=1, progress=False).results
    assert [(result.reward, result.crash) for result in played] == [(1, None), (0, "no_reward")]


def test_an_expert_plays_in_a_worker():
    with AgentEnv.local("wordle", runner="processes") as env:
        assert evaluate(env, policy="expert", limit=2, rollouts=1, progress=False).summary.solve_rate.value == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runner": "process"}, '"processes"'),
        ({"runner": "processes", "runner_kwargs": {"worker": 2}}, "Did you mean 'workers'"),
        ({"runner": "processes", "runner_kwargs": {"workers": 0}}, "workers=0"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(SetupError, match=words):
        AgentEnv.local(Counter, [Task(id="t", prompt="")], **options)
