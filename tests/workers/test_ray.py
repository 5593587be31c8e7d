"""`runner="ray"`, on one small cluster that the runner itself starts on loopback."""

import importlib
import os
import pickle
import random
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from pydantic import BaseModel

from agentenv_trl import AgentEnv, Ending, Score, SetupError, Task, ToolError, World, check, evaluate, tool
from agentenv_trl.core import runtime
from agentenv_trl.rollout.expert_policy import play_expert
from tests.support.killed import has_ended, wait_for_janitors, workspace_of_a_killed_process
from tests.support.mine import MINE_TASKS, Mine, assert_rewards_add_up

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")
WAIT = 60


class Point(BaseModel):
    x: int


class SlowToUnpickle:
    def __reduce__(self):
        return time.sleep, (3,)


class Lab(World):
    """Everything that a world has, and every way that it can go wrong."""

    def __init__(self, closed=None, ballast=None):
        self.closed = closed
        self.db = sqlite3.connect(":memory:")  # works on one thread alone

    def reset(self, task):
        self.count = 0

    def observe(self):
        files = sorted((path.name, path.read_text()) for path in self.workspace.iterdir())
        return f"luck {self.rng.random()}, files {files}"

    @tool(mistakes=KeyError)
    def add(self, point: Point) -> dict:
        """Add."""
        if point.x < 0:
            raise {-1: ToolError("too small"), -2: KeyError("x"), -3: RuntimeError("broken")}[point.x]
        self.count += self.db.execute("select ?", (point.x,)).fetchone()[0]
        if self.count >= 10:
            self.finish()
        return {"count": self.count}

    @tool
    def where(self) -> str:
        """Where this runs."""
        return f"{os.getpid()} {self.workspace}"

    @tool
    def crash(self) -> str:
        """Die."""
        os._exit(1)

    @tool(timeout=0.2)
    def spin(self) -> str:
        """Hold the interpreter's lock for good."""
        return str(re.match(r"(a+)+$", "a" * 64 + "b"))

    @tool(timeout=0.2, mistakes=TimeoutError)
    def dawdle(self) -> str:
        """Take too long, which is the model's doing."""
        threading.Event().wait()

    @tool
    def block(self, port: int) -> str:
        """Tell the test that this call is running, and wait for its word."""
        with socket.create_connection(("127.0.0.1", port)) as line:
            return line.recv(16).decode()

    @tool(timeout=1)
    def quick(self) -> str:
        """Answer at once."""
        return "done"

    @tool
    def finish_later(self, port: int) -> str:
        """Finish between calls."""
        threading.Thread(target=lambda: (self.block(port), self.finish()), daemon=True).start()
        return "soon"

    def on_reply(self, reply):
        return f"again after {len(self.calls)} calls" if len(self.replies) < 2 else None

    def score(self, reply):
        history = {"calls": len(self.calls), "mistakes": sum(call.mistake for call in self.calls)}
        return Score(self.count / 10, metrics={**history, "said": len("".join(self.replies) + reply)})

    def expert(self, rng):
        while True:
            result = yield "add", {"point": {"x": rng.randint(1, 3)}}
            assert "count" in result

    def close(self):
        if self.closed:
            Path(self.closed, f"{os.getpid()}-{time.monotonic_ns()}").touch()
        self.db.close()


TASKS = [Task(id="a", prompt="Go.")]


def on_ray(world=Lab, tasks=TASKS, *, actors=1, runner_kwargs=None, **options):
    return AgentEnv.local(
        world, tasks, runner="ray", runner_kwargs={"actors": actors, **(runner_kwargs or {})}, **options
    )


@pytest.fixture(scope="module")
def shared():
    """One actor, which also keeps the module's cluster up. Closing it must leave no process behind."""
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch, on_ray() as env:
        patch.delenv("RAY_ADDRESS", raising=False)
        assert env.episode("a").result().reward == 0
        yield env
        started = set(psutil.Process().children(recursive=True)) - before
    assert not ray.is_initialized()
    assert all(map(has_ended, started))


@pytest.fixture
def line():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(WAIT)
        yield server


def start(env):
    """An episode whose calls do not block the test."""
    return env.episode("a")._episode


def whereabouts(episode):
    pid, folder = episode.call("where").split(" ", 1)
    return psutil.Process(int(pid)), Path(folder)


def test_the_private_cluster_stays_on_loopback_and_starts_no_dashboard(shared):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert any("gcs_server" in command for command in commands)
    assert not any("UsageStatsHead" in command for command in commands)


def test_a_world_plays_in_an_actor_as_it_does_here(shared, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "old.txt").write_text("old")
    (tmp_path / "new.txt").write_text("new")

    class Furnished(Lab):  # a local class travels as those of `__main__` and notebooks do
        baseline = tmp_path / "base"

    def play(env):
        episode = env.episode("a")
        for x in (2, -1, -2, "two"):
            episode.call("add", point={"x": x})
        episode.call("nothing")
        episode.call("end_turn", response="first")
        episode.next_turn().end("second")
        broken = env.episode("a")
        broken.call("add", point={"x": -3})
        crash, rng = broken.result().crash, random.Random(0)
        assert "raise {-1" in crash.traceback
        final = start(env).end(Ending.REPLY, "last").result(WAIT)
        by_expert = [runtime.run(play_expert(start(env), rng)) for _ in range(2)]
        return episode.result(), str(crash), by_expert, final

    tasks = [Task(id="a", prompt="Go.", files=[{"src": tmp_path / "new.txt"}])]
    with AgentEnv.local(Furnished, tasks) as here, on_ray(Furnished, tasks) as there:
        outcome, crash, by_expert, _ = played = play(there)
        assert played == play(here)
    assert "[('new.txt', 'new'), ('old.txt', 'old')]" in outcome.observation
    assert (outcome.reward, outcome.metrics["calls"], outcome.metrics["mistakes"]) == (0.2, 6, 4)
    assert crash == "RuntimeError: broken (in add)"
    assert [each.ending for each in by_expert] == ["finished"] * 2


class Fussy(World):
    def on_reply(self, reply):
        if reply == "bad":
            raise ToolError("Say it nicely.")
        return "More?" if len(self.replies) < 2 else None

    def score(self, reply):
        return Score(len(self.replies) / 2, reason=" ".join(self.replies))


def test_a_reply_that_the_world_refuses_is_the_models_mistake_and_is_not_kept(shared):
    def play(env):
        retried, plain = env.episode("a"), env.episode("a")
        seen = [retried.call("end_turn", response=reply) for reply in ("bad", "one", "bad", "two")]
        plain.next_turn().end("bad")
        return seen, [(each.result().reward, each.result().reason) for each in (retried, plain)]

    with AgentEnv.local(Fussy, TASKS) as here, on_ray(Fussy) as there:
        seen, scores = play(there)
        assert (seen, scores) == play(here)
    assert (seen[0], scores) == ("Error: Say it nicely.", [(1, "one two"), (0, "")])


def test_an_actors_rewards_go_to_their_calls(shared):
    with on_ray(Mine, MINE_TASKS) as env:
        assert_rewards_add_up(env)


def test_finish_between_calls_ends_the_episode(shared, line):
    episode = start(shared)
    assert episode.call("finish_later", {"port": line.getsockname()[1]}).result(WAIT) == "soon"
    line.accept()[0].close()
    assert episode.outcome.result(WAIT).ending == "finished"
    episode.closed.result(WAIT)


def test_time_behind_another_episode_is_not_a_missed_deadline(shared, line):
    slow, waiting = start(shared), start(shared)
    waiting.opened.result(WAIT)
    blocked = slow.call("block", {"port": line.getsockname()[1]})
    with line.accept()[0] as held:
        queued = waiting.call("quick", {})
        with pytest.raises(TimeoutError):
            queued.result(1.5)  # past the tool's deadline
        held.sendall(b"go")
    assert (blocked.result(WAIT), queued.result(WAIT)) == ("go", "done")
    assert [episode.end().result(WAIT).fault for episode in (slow, waiting)] == [None, None]


def test_a_dead_actor_costs_only_its_own_rollouts_and_is_replaced(shared, tmp_path):
    # Starting an actor takes longer than this reset may.
    slow_to_start = {"closed": tmp_path, "ballast": SlowToUnpickle()}
    with on_ray(actors=2, world_kwargs=slow_to_start, reset_timeout=3, reset_retries=0) as env:
        episodes = [env.episode("a") for _ in range(6)]
        places = [whereabouts(episode) for episode in episodes]
        doomed = [process == places[0][0] for process, _ in places]
        episodes[0].call("crash")
        outcomes = [episode.result() for episode in episodes]
        assert sum(doomed) == 3
        assert [outcome.failure is not None for outcome in outcomes] == doomed
        assert outcomes[0].crash.cause == "worker_died"
        assert (env.counts["unscored/actor_died"], env.counts["failed_teardowns"]) == (2, 3)
        processes = {whereabouts(episode)[0] for episode in [env.episode("a"), env.episode("a")]}
        assert len(processes) == 2 and places[0][0] not in processes
    assert len(list(tmp_path.iterdir())) == 5  # with the two that were still open
    assert all(map(has_ended, processes))
    for _, folder in places:
        wait_for_janitors(folder)
        assert not folder.parent.exists()


def test_a_call_past_its_deadline_kills_the_actor(shared):
    episode = shared.episode("a")
    process, _ = whereabouts(episode)
    assert episode.call("spin") == "The episode is over."
    assert episode.result().crash.cause == "DeadlineError"
    assert has_ended(process)
    assert shared.episode("a").result().reward == 0


def test_a_deadline_that_is_the_models_mistake_is_scored_and_then_the_actor_goes(shared):
    episode = shared.episode("a")
    process, _ = whereabouts(episode)
    assert episode.call("dawdle") == "Error: no answer within 0.2 s"
    assert episode.result().metrics["mistakes"] == 1
    assert has_ended(process)


def test_closing_in_mid_call_tears_every_world_down(shared, line, tmp_path):
    with on_ray(world_kwargs={"closed": tmp_path}, runner_kwargs={"concurrency": 2}) as env:
        for episode in [start(env), start(env)]:
            episode.call("block", {"port": line.getsockname()[1]})
        held = [line.accept()[0], line.accept()[0]]  # both calls run at once
    assert len(list(tmp_path.iterdir())) == 2
    for connection in held:
        with connection:
            assert connection.recv(1) == b""  # the actor has gone


class Brittle(World):
    def observe(self):
        return f"You are in {self.workspace}."

    @tool
    def push(self, force: int) -> str:
        """Push."""
        return os._exit(1) if force == -1 else "Pushed."

    def score(self, reply):
        return float([call.arguments for call in self.calls] == [{"force": 7}])

    def expert(self, rng):
        yield "push", {"force": 7}

    def close(self):
        return None


def test_checks_and_evaluations_reach_a_world_in_an_actor(shared):
    with on_ray(Brittle) as env:
        assert evaluate(env, policy="expert", progress=False).pass_rates == {"a": 1}
        finding = check(env)["arguments"]
    assert 'push({"force": -1}) gave worker_died' in finding.cause


SOURCE = """
from agentenv_trl import World
HALF = 0.5
class Small(World):
    def score(self, reply):
        return HALF
"""


def test_a_world_from_a_file_reaches_a_host_that_lacks_the_file(shared, tmp_path):
    (tmp_path / "world.py").write_text(SOURCE)
    with on_ray(f"{tmp_path / 'world.py'}:Small") as env:
        (tmp_path / "world.py").unlink()
        assert env.episode("a").result().reward == 0.5


def test_a_world_that_an_actor_cannot_import_stops_the_run(shared, tmp_path, monkeypatch):
    module = tmp_path / "vanishing_world.py"
    module.write_text(f"{SOURCE}\nimport threading\nHALF = threading.Lock()")
    monkeypatch.syspath_prepend(tmp_path)
    with on_ray(importlib.import_module("vanishing_world").Small) as env:
        module.unlink()
        with pytest.raises(SetupError, match=r"(?s)cannot load the world.*vanishing_world"):
            env.episode("a").result()


def test_a_cluster_without_room_never_hangs_a_batch(shared):
    cpus = ray.cluster_resources()["CPU"]
    no_room = {"actor_options": {"num_cpus": cpus + 1}, "start_timeout": 0.3}
    with on_ray(runner_kwargs=no_room) as env, pytest.raises(SetupError, match="has room"):
        env.episode("a").result()
    with on_ray(actors=2, runner_kwargs={"actor_options": {"num_cpus": cpus}}) as env:
        first = env.episode("a")
        process, _ = whereabouts(first)
        pool = first._episode.supervisor.backend._pool
        pool._options = pool._options.model_copy(update={"start_timeout": 0.1})  # now that one has started
        assert whereabouts(env.episode("a"))[0] == process


SCRIPT = """
import os, pathlib, signal, sys, threading
from agentenv_trl import AgentEnv, Task, World

class Main(World):
    def score(self, reply):
        return 0.25
    def close(self):
        pathlib.Path(self.task.id).touch()

tasks = [Task(id=name, prompt="") for name in ("scored", "left-open")]
env = AgentEnv.local(Main, tasks, runner="ray", runner_kwargs={"actors": 1, "address": sys.argv[1]})
assert env.episode("scored").result().reward == 0.25
env.episode("left-open").next_turn()
os.kill(os.getpid(), signal.SIGTERM)
threading.Event().wait()
"""


def test_a_script_joins_a_cluster_by_address_and_tears_down_at_sigterm(shared, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", ray.get_runtime_context().gcs_address]
    loopback = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=loopback, stderr=subprocess.PIPE, text=True, timeout=WAIT)
    assert done.returncode == 143 and "SIGTERM received" not in done.stderr  # as Ray's crash handler would say
    assert (tmp_path / "scored").exists() and (tmp_path / "left-open").exists()


@pytest.mark.parametrize("cluster", ["joined", "private"])
def test_a_killed_drivers_workspaces_are_removed(shared, tmp_path, cluster):
    address = ray.get_runtime_context().gcs_address if cluster == "joined" else None
    workspace = workspace_of_a_killed_process(tmp_path, runner="ray", runner_kwargs={"actors": 1, "address": address})
    assert not workspace.parent.exists()


def test_a_grpo_step_trains_on_more_rollouts_than_actors(shared):
    from tests.support.training import call, train

    backend = shared.suites[0].backend
    assert pickle.loads(pickle.dumps(backend))._pool._options == backend._pool._options
    run = train(
        shared, lambda view: call("add", point={"x": 5}), rollouts=4, num_generations=4, max_completion_length=400
    )
    assert run.rewards == [1.0] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner_kwargs": {"actor": 2}}, "Did you mean 'actors'"),
        ({"actors": 0}, "actors=0"),
        ({"runner_kwargs": {"actor_options": {"max_restarts": 1}}}, "sets max_restarts itself"),
        ({"runner_kwargs": {"actor_options": {"cpus": 1}}}, "Ray refuses"),
        ({"world_kwargs": {"closed": threading.Lock()}}, "must pickle"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, message):
    with pytest.raises(SetupError, match=message):
        on_ray(**options)
