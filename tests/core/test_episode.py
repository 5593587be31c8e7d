import asyncio
import contextlib
import json
import sqlite3
import subprocess
import sys
import threading

import pytest

from agentenv_trl import AgentEnv, Ending, Score, SetupError, Task, World, WorldError, tool
from agentenv_trl.core.content import defuse
from agentenv_trl.core.episode import OVER
from tests.support.worlds import ONE_TASK, WAIT, Counter, counter_tasks, happened, probe_env


def test_a_game_by_hand():
    with AgentEnv.local(Counter, counter_tasks()) as env:
        episode = env.episode("to-3")
        turn = episode.next_turn()
        assert turn.prompt == "Count to 3."
        assert [turn.call("add", amount=n) for n in (0, 1, 2, 5)] == [
            "Error: amount must be positive",
            "count = 1",
            "count = 3",
            OVER,
        ]
        turn.end("done")
        assert episode.next_turn() is None
        outcome = episode.result()
    assert (outcome.reward, outcome.solved, outcome.ending) == (1, True, Ending.FINISHED)
    assert [call.mistake for call in outcome.calls] == [True, False, False]


def test_playing_inside_a_running_loop_as_in_jupyter():
    async def cell():
        with AgentEnv.local(Counter, counter_tasks()) as env:
            episode = env.episode("to-3")
            episode.call("add", amount=3)
            return episode.result().reward

    assert asyncio.run(cell()) == 1


@pytest.mark.parametrize("error", [SystemExit(1), KeyboardInterrupt(), StopIteration(), asyncio.CancelledError()])
@pytest.mark.parametrize("name", ["blocking", "awaited"])
def test_no_exception_reaches_the_loop(error, name):
    class Wild(World):
        @tool
        def blocking(self) -> str:
            raise error

        @tool
        async def awaited(self) -> str:
            raise error

        def score(self, reply):
            return 1

    with AgentEnv.local(Wild, ONE_TASK) as env:
        episode = env.episode("only")
        assert episode.call(name) == OVER
        assert episode.result().crash is not None
        assert env.episode("only").result().reward == 1


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), None, "1", Score(1, metrics={"a": "b"})])
def test_a_score_that_is_no_number_is_a_crash(value):
    world = type("Odd", (World,), {"score": lambda self, reply: value})
    with AgentEnv.local(world, ONE_TASK, crash_reward=-2) as env:
        outcome = env.episode("only").result()
    assert (outcome.reward, outcome.solved, outcome.crash.cause) == (-2, False, "invalid_score")


@pytest.mark.parametrize("value", [-1e39, -(10**400)])
def test_a_huge_loss_is_still_a_loss(value):
    with AgentEnv.local(type("Huge", (World,), {"score": lambda self, reply: value}), ONE_TASK) as env:
        assert env.episode("only").result().reward == -1e15


@pytest.mark.parametrize("returns", [True, False])
def test_a_runaway_call_that_is_a_mistake_never_leaves_the_model_unscored(returns, monkeypatch):
    monkeypatch.setattr("agentenv_trl.core.episode.GRACE_SECONDS", 0.01)
    release = threading.Event()

    class Bound(World):
        def reset(self, task):
            self.database = sqlite3.connect(":memory:")

        @tool(timeout=0.01, mistakes=TimeoutError)
        def runaway(self) -> bool:
            return release.wait(WAIT)

        @tool(mistakes=sqlite3.Error)
        def query(self) -> float:
            return self.database.execute("select 0.5").fetchone()[0]

        def score(self, reply):
            return self.query()

    with AgentEnv.local(Bound, ONE_TASK) as env:
        episode = env.episode("only")
        episode.call("runaway")
        assert episode.call("query").startswith("Error")
        if returns:
            release.set()
            assert any(episode.call("query") == "0.5" for _ in range(10_000))  # back on its own thread
        assert episode.result().reward == (0.5 if returns else 0)
        release.set()


def test_deadlines_are_crashes_unless_declared_mistakes(monkeypatch):
    monkeypatch.setattr("agentenv_trl.core.episode.GRACE_SECONDS", 0.01)

    class Slow(World):
        def reset(self, task):
            self.release = threading.Event()

        @tool(mistakes=TimeoutError)
        def runaway(self) -> str:
            return self.release.wait(WAIT)

        @tool
        async def deaf(self) -> str:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                await asyncio.to_thread(self.release.wait, WAIT)

        @tool(timeout=WAIT)
        def quick(self) -> str:
            return "here"

        def score(self, reply):
            return 0.5

        def close(self):
            self.release.set()

    with AgentEnv.local(Slow, ONE_TASK) as env:
        assert env.episode("only").call("quick") == "here"
    with AgentEnv.local(Slow, ONE_TASK, tool_timeout=0.02) as env:
        episode = env.episode("only")
        assert episode.call("runaway") == "Error: no answer within 0.02 s"
        assert episode.call("quick") == "here"
        assert episode.result().reward == 0.5
        episode = env.episode("only")
        episode.call("deaf")
        assert (episode.result().crash.cause, episode.result().crash.tool) == ("DeadlineError", "deaf")


def test_max_calls_counts_mistakes_too():
    with probe_env([Task(id="t", prompt="", max_calls=2)]) as env:
        episode = env.episode("t")
        episode.call("nothing")
        assert [episode.call("echo", text=text) for text in "ab"] == ["a", OVER]
        assert (episode.result().ending, episode.result().reward) == (Ending.MAX_CALLS, 0.1)
        assert len(happened(env, "score")) == 1


def test_long_results_are_cut_with_a_marker():
    with probe_env(max_result_chars=5) as env:
        assert env.episode("task-0").call("echo", text="abcdefgh") == "abcde\n[cut: 3 more characters]"


@pytest.mark.parametrize(
    "token",
    [
        "<|im_start|>",
        "<|eot_id|>",
        "<\uff5cUser\uff5c>",
        "</tool_response>",
        "<think>",
        "[INST]",
        "<start_of_turn>",
        "</s>",
    ],
)
def test_control_tokens_are_broken_up(token):
    text = defuse(f"a<{token}b")
    assert token not in text
    assert text.replace("\u200b", "") == f"a<{token}b"
    assert defuse(text) == text


def test_ordinary_text_is_left_alone():
    assert defuse("if a < b | c > d: <b>[1]</b> <done> é") == "if a < b | c > d: <b>[1]</b> <done> é"
    assert defuse("half \ud800").encode() == b"half ?"


def test_a_world_keeps_its_thread_and_its_own_copy_of_the_task():
    class Ledger(World):
        def reset(self, task):
            self.database = sqlite3.connect(self.workspace / "db")
            task.config["items"].append(self.rng.random())

        @tool
        def items(self) -> list:
            return [*self.task.config["items"], *self.database.execute("select 1").fetchone(), str(self.workspace)]

        def score(self, reply):
            return len(self.calls)

        def close(self):
            self.database.close()

    with AgentEnv.local(Ledger, [Task(id="t", prompt="", config={"items": []})]) as env:
        episodes = [env.episode("t") for _ in range(8)]
        results = [episode.call("items") for episode in episodes]
        assert [episode.result().reward for episode in episodes] == [1] * 8
        assert len({result.split(", ")[0] for result in results}) == 1
        assert len(set(results)) == 8
        assert not env.counts["failed_teardowns"]


def test_a_failed_reset_is_retried_on_a_fresh_world_and_each_is_closed(caplog):
    opened, closed = [], []

    class Flaky(World):
        def reset(self, task):
            opened.append(self)
            if len(opened) < 3 or task.id == "never":
                raise OSError("not yet")

        def score(self, reply):
            return 1

        def close(self):
            closed.append(self)

    with AgentEnv.local(Flaky, [*ONE_TASK, Task(id="never", prompt="")]) as env:
        assert env.episode("only").result().reward == 1
        assert len(set(opened)) == len(closed) == 3
        episode = env.episode("never")
        assert episode.next_turn() is None
        assert (episode.result().reward, episode.result().fault.cause) == (None, "reset_error")
    assert set(opened) == set(closed)
    assert "OSError: not yet" in caplog.text
    assert "Traceback" in caplog.text


def test_a_set_up_error_is_raised_and_never_retried():
    with AgentEnv.local("wordle", [Task(id="t", prompt="", config={"secret": "no"})]) as env:
        with pytest.raises(SetupError, match=r"config\.secret"):
            env.episode("t").result()
        assert not env.counts["reset_retries"]


def test_finish_from_outside_a_call_starts_the_scoring():
    scored, worlds = threading.Event(), []

    class Pushed(World):
        def reset(self, task):
            worlds.append(self)

        def score(self, reply):
            scored.set()
            return 1

    with AgentEnv.local(Pushed, ONE_TASK) as env:
        episode = env.episode("only")
        episode.next_turn()
        worlds[0].finish()
        assert scored.wait(WAIT)
        assert episode.result().ending is Ending.FINISHED


def test_the_core_works_without_the_training_stack():

    code = (
        "import sys; from agentenv_trl import AgentEnv\n"
        "with AgentEnv.local('wordle') as env: env.factory, env.episode('train-0').result()\n"
        "print(sorted({'torch', 'trl', 'transformers', 'datasets', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("then", ["score", "tool"])
@pytest.mark.parametrize("kind", ["blocking", "waiting"])
def test_after_a_missed_deadline_that_is_a_mistake_a_broken_world_is_still_scored(kind, then, monkeypatch):
    monkeypatch.setattr("agentenv_trl.core.episode.GRACE_SECONDS", 0)
    release = threading.Event()

    class HalfDone(World):
        @tool(timeout=0.01, mistakes=(TimeoutError,))
        def blocking(self) -> bool:
            return release.wait(30)

        @tool(timeout=0.01, mistakes=(TimeoutError,))
        async def waiting(self) -> None:
            await asyncio.Event().wait()

        @tool
        def read(self) -> str:
            return self.result

        def score(self, reply):
            return self.result

    with AgentEnv.local(HalfDone, [Task(id="t", prompt="")]) as env, env.episode("t") as episode:
        for name in (kind, "read")[: 1 + (then == "tool")]:
            episode.call(name)
        outcome = episode.result(teardown=False)
        release.set()
    assert (outcome.reward, outcome.fault, outcome.crash.cause) == (0, None, "AttributeError")
    assert outcome.calls[0].mistake


class Verbose(World):
    def observe(self):
        return self.task.config.get("view", "")

    def on_reply(self, reply):
        return self.task.config["view"]

    @tool
    def crash(self, how: str) -> str:
        error = {"setup": SetupError, "named": WorldError}.get(how, KeyError)("x" * 10_000_000)
        if how == "group":
            raise ExceptionGroup("many", [KeyError("y" * 100_000) for _ in range(15)])
        raise error from OSError("z" * 1_000_000)

    def score(self, reply):
        return 1


@pytest.mark.parametrize("how", ["plain", "named", "setup", "group"])
def test_a_huge_exception_makes_a_short_trace_and_a_short_log(how, tmp_path, caplog):
    with AgentEnv.local(Verbose, ONE_TASK, trace_dir=tmp_path) as env, contextlib.suppress(SetupError):
        (episode := env.episode("only")).call("crash", how=how)
        episode.result()
    [line] = [path.read_text() for path in tmp_path.iterdir()]
    assert max(len(line), len(caplog.text)) < 50_000
    trace = json.loads(line)
    text = trace["reason"] if trace["crash"] else trace["fault_traceback"]
    assert how == "group" or ("more characters]" in text and "in crash" in text)


def test_a_huge_observation_or_later_prompt_is_cut_with_a_warning(caplog):
    tasks = [Task(id="t", prompt="", config={"view": "x" * 1_000_000})]
    with AgentEnv.local(Verbose, tasks) as env, env.episode("t") as episode:
        (first := episode.next_turn()).end("More.")
        assert first.prompt == episode.next_turn().prompt == "x" * 100_000 + "\n[cut: 900000 more characters]"
        assert (episode.result().reward, env.counts["cut_observations"]) == (1, 2)
    assert "raise `max_observation_chars`" in caplog.text
    with AgentEnv.local(Verbose, tasks, max_observation_chars=None) as env, env.episode("t") as episode:
        assert len(episode.next_turn().prompt) == 1_000_000


def test_a_job_for_the_executor_that_is_no_function_fails_at_once():
    class Slip(Counter):
        @tool
        async def slip(self) -> str:
            return await asyncio.get_running_loop().run_in_executor(None, "a result, by mistake")

    with AgentEnv.local(Slip, counter_tasks()) as env:
        episode = env.episode("to-3")
        episode.call("slip")
        assert episode.result().crash.cause == "TypeError"
