"""The one rule: which exceptions are mistakes, faults and crashes, and how a group is then ranked."""

import asyncio
import ctypes
import errno
import json
import math
import random
import sys
import threading
import time

import pytest

from agentenv_trl import AgentEnv, SetupError, ToolError, TooManyFaultsError, World, WorldError, evaluate, tool
from agentenv_trl import read_traces as read
from agentenv_trl.core.ranking import Standing, ranked
from tests.support.worlds import ONE_TASK, WAIT


def wrapped(inner, outer=None):
    outer = outer or RuntimeError("A framework's own words.")
    outer.__cause__ = inner
    return outer


def after_raising(error, phase="tool", mistakes=(), **settings):
    class Raising(World):
        def reset(self, task):
            self.raise_in("reset")

        def raise_in(self, now):
            if now == phase:
                raise error

        @tool(mistakes=mistakes)
        def act(self) -> str:
            """Act."""
            self.add_reward(task_reward)
            self.raise_in("tool")
            return "ok"

        def score(self, reply):
            self.raise_in("score")
            return 1

    task_reward = settings.pop("earned", 0)
    with AgentEnv.local(Raising, ONE_TASK, reset_retries=0, **settings) as env, env.episode("only") as episode:
        episode.call("act")
        return episode.result()


@pytest.mark.parametrize("phase", ["tool", "score"])
@pytest.mark.parametrize("error", [KeyError("a"), ConnectionError(), MemoryError(), SystemExit(1), TimeoutError()])
def test_any_exception_after_the_first_move_is_a_crash(error, phase):
    outcome = after_raising(error, phase)
    assert (outcome.reward, outcome.solved, outcome.ending, outcome.fault) == (0, False, "crashed", None)
    assert outcome.crash.cause == type(error).__name__ and "raise error" in outcome.reason


def test_the_same_exception_before_the_first_move_is_a_fault():
    outcome = after_raising(KeyError("a"), "reset")
    assert (outcome.reward, outcome.fault.cause, outcome.crash) == (None, "reset_error", None)


@pytest.mark.parametrize(
    ("error", "faults", "cause"),
    [
        (WorldError("It is down.", "database"), (), "database"),
        (wrapped(WorldError("It is down.", "database")), (), "database"),
        (OSError(errno.ENOSPC, "No space left on device"), (), "tool_error"),
        (OSError(errno.EMFILE, "Too many open files"), (), "tool_error"),
        (ConnectionResetError(), ConnectionError, "tool_error"),
        (ConnectionResetError(), "ConnectionError", "tool_error"),
        (ConnectionResetError(), "builtins.ConnectionError", "tool_error"),
        (ExceptionGroup("tasks", [ValueError(), wrapped(KeyError())]), [KeyError], "tool_error"),
    ],
)
@pytest.mark.parametrize("mistakes", [(), Exception])
def test_a_fault_is_known_by_where_it_came_from(error, faults, cause, mistakes):
    outcome = after_raising(error, faults=faults, mistakes=mistakes)
    assert (outcome.reward, outcome.solved, outcome.fault.cause, outcome.crash) == (None, None, cause, None)


def test_a_fault_is_never_known_by_its_words():
    assert after_raising(KeyError("ConnectionError"), faults="ConnectionError").crash.cause == "KeyError"
    assert after_raising(KeyError("rate limit"), faults=".*").crash.cause == "KeyError"


def test_a_tool_error_is_a_mistake_whatever_caused_it():
    outcome = after_raising(wrapped(ConnectionError(), ToolError("No such host.")), faults=ConnectionError)
    assert (outcome.reward, outcome.calls[0].mistake) == (1, True)


@pytest.mark.parametrize(("earned", "reward"), [(5, -1), (-3, -4)])
def test_a_crash_forfeits_its_gains_and_keeps_its_penalties(earned, reward):
    assert after_raising(KeyError(), earned=earned, crash_reward=-1).reward == reward


def test_the_first_crash_of_a_type_is_logged_with_the_line_that_makes_it_a_fault(caplog):
    after_raising(KeyError("a"))
    assert "`faults='KeyError'`" in caplog.text
    assert after_raising(KeyError("a"), faults="KeyError").fault is not None


@pytest.mark.parametrize("faults", [5, [KeyError()], "(", int])
def test_faults_must_be_types_or_patterns(faults):
    with pytest.raises(SetupError, match="faults="):
        after_raising(KeyError(), faults=faults)


def test_an_exit_in_a_task_ends_only_its_own_episode():
    class Exiting(World):
        @tool
        async def run(self, code: str) -> str:
            """Run."""

            async def execute():
                return sys.exit() if code == "exit()" else code

            return await asyncio.wait_for(execute(), WAIT)

        def score(self, reply):
            return 1

    with AgentEnv.local(Exiting, ONE_TASK) as env, env.episode("only") as first, env.episode("only") as second:
        first.call("run", code="exit()")
        assert second.call("run", code="1") == "1"
        assert (first.result().crash.cause, second.result().reward) == ("SystemExit", 1)


def hold_the_interpreter(seconds):
    """As `9**9**7` does, but for a known time: a `PyDLL` call does not let go of the interpreter."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@pytest.mark.parametrize("how", ["the process", "the loop"])
def test_a_neighbour_that_freezes_everything_costs_no_deadline(how):
    has_begun, has_thawed = threading.Event(), threading.Event()

    class Neighbours(World):
        @tool(timeout=1)
        def wait(self) -> str:
            """Answer as soon as it can run again."""
            has_begun.set()
            has_thawed.wait(WAIT)
            return "in time"

        @tool
        async def freeze(self) -> None:
            """Freeze."""
            (hold_the_interpreter if how == "the process" else time.sleep)(1.5)
            asyncio.get_running_loop().call_later(0.01, has_thawed.set)

        def score(self, reply):
            return 1

    with AgentEnv.local(Neighbours, ONE_TASK) as env, env.episode("only") as bystander, env.episode("only") as hog:
        freezing = threading.Thread(target=lambda: has_begun.wait(WAIT) and hog.call("freeze"))
        freezing.start()
        assert bystander.call("wait") == "in time"
        freezing.join()


ROWS = [{"question": f"Question {number}?", "answer": number} for number in range(8)]


def evaluated(reward, **options):
    with AgentEnv.from_dataset(ROWS, reward=reward) as env:
        return evaluate(env, policy="random", progress=False, **{"rollouts": 1} | options)


def test_a_reward_that_gives_none_counts_as_a_loss_in_the_figures(tmp_path):
    evaluation = evaluated(lambda reply, row: 1.0 if row["answer"] == 0 else None, output=tmp_path)
    summary = evaluation.summary
    assert (summary.solve_rate.value, summary.unscored, summary.crashes) == (0.125, {}, {"no_reward": 7})
    assert "no_reward 7" in repr(evaluation)
    assert json.loads((tmp_path / "summary.json").read_text())["crashes"] == {"no_reward": 7}
    traces = sorted(read(tmp_path), key=lambda trace: trace.task_id)
    assert [trace.crash for trace in traces] == [None, *["no_reward"] * 7]


def test_only_the_first_reward_says_what_is_solved():
    summary = evaluated([lambda reply, row: None, lambda reply, row: 1.0]).summary
    assert (summary.solve_rate.value, summary.reward.value, summary.crashes) == (0, 1, {})


def test_too_many_crashes_of_one_type_stop_a_run():
    with pytest.raises(TooManyFaultsError, match=r"(?s)KeyError.*max_fault_rate=None"):
        evaluated(lambda reply, row: row["missing"], rollouts=2)


def test_crashes_of_different_types_do_not_add_up():
    errors = [KeyError, ValueError, IndexError, TypeError]

    def reward(reply, row):
        raise errors[row["answer"] % 4]

    assert sum(evaluated(reward, rollouts=8).summary.crashes.values()) == 64


def test_a_folder_of_traces_that_was_begun_without_the_crash_column_goes_on_without_it(tmp_path):
    def play():
        settings = {"reward": lambda reply, row: None, "trace_dir": tmp_path}
        with AgentEnv.from_dataset(ROWS, **settings) as env, env.episode(next(iter(env.tasks))) as episode:
            episode.result()

    play()
    (path,) = tmp_path.glob("*.jsonl")
    path.write_text(path.read_text().replace(',"crash":"no_reward"', "").replace('"version":3', '"version":1'))
    play()
    assert len({tuple(json.loads(line)) for line in path.read_text().splitlines()}) == 1
    assert [trace.crash for trace in read(tmp_path)] == ["unknown"] * 2


def test_no_failure_outranks_honest_play_and_honest_rewards_never_change():
    rng = random.Random(0)
    for _ in range(2000):
        standings = rng.choices(list(Standing), k=rng.randint(1, 6))
        rewards = [rng.choice([None, math.inf, -2.0, 0.0, 0.5, 1.0, 1.0]) for _ in standings]
        rollouts = list(zip(rewards, ranked(rewards, standings), standings, strict=True))
        scored = [(new, standing) for _, new, standing in rollouts if standing is not Standing.UNSCORED]
        if all(new is None for new, _ in scored):
            continue
        complete = [new for new, standing in scored if standing is Standing.COMPLETE]
        for old, new, standing in rollouts:
            if standing is Standing.CRASHED:
                assert new == min(reward for reward, _ in scored)
            elif standing is Standing.INCOMPLETE:
                assert all(new <= reward for reward in complete)
            elif old is not None and math.isfinite(old):
                assert new == old
