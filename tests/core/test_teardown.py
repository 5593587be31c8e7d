import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentenv_trl import AgentEnv, World, tool
from agentenv_trl.core import world_runner
from tests.support.worlds import ONE_TASK, WAIT


@pytest.fixture
def slow_close():
    """An environment whose teardowns wait for `release`."""
    events, release = [], threading.Event()

    class SlowClose(World):
        def reset(self, task):
            events.append("reset")

        def score(self, reply):
            return 1

        def close(self):
            release.wait(WAIT)
            events.append("closed")

    with AgentEnv.local(SlowClose, ONE_TASK) as env:
        yield env, events, release
        release.set()


def test_the_reward_does_not_wait_for_the_teardown_but_the_next_reset_does(slow_close):
    env, events, release = slow_close
    rollout = env.factory()
    rollout.reset(task_id="only")
    assert rollout.get_reward() == 1
    rollout.reset(task_id="only")
    assert env.episode("only").result(teardown=False).reward == 1  # the loop has had time to start that reset
    assert events == ["reset", "reset"]
    release.set()
    assert rollout.get_reward() == 1
    assert events.count("reset") == 3
    assert "closed" in events[: max(at for at, event in enumerate(events) if event == "reset")]


def test_close_waits_for_teardowns_and_ends_open_episodes(slow_close):
    env, events, release = slow_close
    env.episode("only").result(teardown=False)
    unfinished = env.episode("only")
    unfinished.next_turn()
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(env.close)
        assert not closing.done()
        release.set()
        closing.result(WAIT)
    assert events.count("closed") == 2
    assert unfinished.result().fault.cause == "aborted"
    env.close()
    assert events.count("closed") == 2


def test_a_failed_teardown_is_logged_and_the_reward_stands(caplog):
    folders = []

    class Messy(World):
        def score(self, reply):
            folders.append(self.workspace)
            return 1

        def close(self):
            raise OSError("busy")

    with AgentEnv.local(Messy, ONE_TASK) as env:
        assert env.episode("only").result().reward == 1
        assert env.counts["failed_teardowns"] == 1
    assert "OSError: busy" in caplog.text
    assert not folders[0].exists()


def test_what_a_late_reset_takes_is_still_freed(monkeypatch):
    monkeypatch.setattr(world_runner, "GRACE_SECONDS", 0.01)
    release, freed = threading.Event(), threading.Event()

    class Late(World):
        taken = False

        def reset(self, task):
            release.wait(WAIT)
            self.taken = True

        def score(self, reply):
            return 1

        def close(self):
            if self.taken:
                freed.set()

    with AgentEnv.local(Late, ONE_TASK, reset_timeout=0.3, reset_retries=0) as env:
        assert env.episode("only").result().fault.cause == "reset_timeout"
        release.set()
        assert freed.wait(WAIT)


def test_resets_queue_without_using_up_their_deadline():
    running = []

    class Queued(World):
        async def reset(self, task):
            running.append(self)
            assert len(running) <= 2
            await asyncio.sleep(0.05)  # the work of a reset: the queue as a whole takes longer than the deadline
            running.remove(self)

        async def score(self, reply):
            return 1

    with AgentEnv.local(Queued, ONE_TASK, max_concurrent_resets=2, reset_timeout=1, reset_retries=0) as env:
        episodes = [env.episode("only") for _ in range(50)]
        assert [episode.result().reward for episode in episodes] == [1] * 50


def test_hung_tools_starve_nobody_and_threads_go_at_close():
    release = threading.Event()
    everyone = threading.Barrier(40)

    class Stuck(World):
        @tool(timeout=0.01)
        def hang(self) -> bool:
            return release.wait(WAIT)

        async def score(self, reply):
            return await asyncio.to_thread(everyone.wait, WAIT) >= 0

    with AgentEnv.local(Stuck, ONE_TASK) as env:
        for _ in range(40):
            env.episode("only").call("hang")
        episodes = [env.episode("only") for _ in range(40)]
        for episode in episodes:
            episode.next_turn().end()
        assert [episode.result().reward for episode in episodes] == [1] * 40
        release.set()
    with AgentEnv.local(Stuck, ONE_TASK) as env:
        before = threading.active_count()
        for _ in range(20):
            with env.episode("only") as episode:
                episode.call("hang")
    assert threading.active_count() <= before


PROGRAM = """
import asyncio, os, sys, threading
from agentenv_trl import AgentEnv, Task, World, tool
from agentenv_trl.core import runtime

class Stuck(World):
    @tool
    def hang(self) -> str:
        os.write(1, b"hanging\\n")
        threading.Event().wait()

    def score(self, reply):
        return 0

    async def close(self):
        await asyncio.to_thread(os.write, 1, b"closed\\n")

env = AgentEnv.local(Stuck, [Task(id="t", prompt="")])
episodes = [env.episode("t") for _ in range(3)]
for episode in episodes:
    episode.next_turn()
if sys.argv[1] == "hang":
    episodes[0].call("hang")
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_exit_and_signals_tear_every_episode_down(ending):
    command = [sys.executable, "-c", PROGRAM, "hang" if ending else "exit"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background shell ignores it)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        if ending:
            assert process.stdout.readline() == "hanging\n"
            process.send_signal(ending)
        assert process.communicate(timeout=WAIT)[0] == "closed\n" * 3
    assert (process.returncode != 0) == bool(ending)
