"""Async agents share an event loop. One that blocks it must cost the others no loss, and gain nothing itself."""

import asyncio
import contextlib
import gc
import itertools
import threading
import time
import weakref

import openai
import pytest

from agentenv_trl import AgentEnv, evaluate
from agentenv_trl.rollout.agent.running import AgentRun, _Period
from tests.agents.support import TASKS, ask, train_agent
from tests.support.chat_server import chat_server


@pytest.fixture
def spend(monkeypatch):
    """Moves the clock on by so many seconds. On the agents' loop, that is a block."""
    clock, skipped = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    return skipped.append


def results_of(run, rollouts=2, answer=lambda request: "5", **options):
    with chat_server(answer) as server, AgentEnv.agent(run, TASKS, max_fault_rate=None, **options) as env:
        results = evaluate(env, **server.options, rollouts=rollouts, progress=False).results
    return {(each.reward, each.fault) for each in results}


def test_a_run_that_blocks_the_loop_loses_alone_and_the_next_step_goes_on():
    release, replied = threading.Event(), []

    async def blocking_tool():
        release.wait()

    async def run(task, endpoint):
        replied.append(await asyncio.to_thread(ask, endpoint))
        if len(replied) == 1:
            await asyncio.Event().wait()
        if len(replied) == 2:
            await asyncio.create_task(blocking_tool())
        return 1

    try:
        trained = train_agent(run, ["5"], {"run_timeout": 5}, steps=2)
    finally:
        release.set()
    assert set(trained.run.rewards[:2]) == {0, None} and trained.run.rewards[2:] == [1, 1]
    assert trained.env.counts["unscored/loop_blocked"] == trained.env.counts["crashes/DeadlineError"] == 1


@pytest.mark.parametrize(
    ("others", "own", "result"),
    [(400, 300, (1, None)), (400, 700, (0, None)), (5000, 0, (None, "loop_blocked")), (5000, 100, (0, None))],
)
def test_another_runs_block_is_no_loss_unless_this_run_blocks_too(others, own, result, spend):
    arrived, both_replied, block_ended = itertools.count(), asyncio.Barrier(2), asyncio.Event()

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        is_blocker = next(arrived) == 0
        await both_replied.wait()
        if is_blocker:
            spend(others)
            block_ended.set()
            return 2
        await block_ended.wait()
        spend(own)
        return bool(await asyncio.to_thread(ask, endpoint))

    assert results_of(run) == {(2, None), result}


@pytest.mark.parametrize("steps", [1, 400])
def test_a_run_that_many_short_blocks_delay_is_no_loss(steps, spend):
    arrived, ended = itertools.count(), itertools.count(1)
    all_replied, blocks_ended = asyncio.Barrier(8), asyncio.Event()

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        is_blocker = next(arrived) > 0
        await all_replied.wait()
        for _ in range(steps):
            spend((4 if is_blocker else 0.5) / steps)
            await asyncio.sleep(0)
        if not is_blocker:
            await blocks_ended.wait()
            return bool(await asyncio.to_thread(ask, endpoint))
        if next(ended) == 7:
            blocks_ended.set()
        return 2

    assert results_of(run, 8, run_timeout=10) == {(2, None), (None, "loop_blocked")}


@pytest.mark.parametrize("blocks", [1, 60])
def test_a_run_that_a_finished_runs_task_delays_is_no_loss(blocks, spend):
    runs, left_running = itertools.count(), []
    waiting, blocks_ended = asyncio.Event(), asyncio.Event()

    async def upload():
        await waiting.wait()
        for _ in range(blocks):
            spend(30 / blocks)
            await asyncio.sleep(0)
        blocks_ended.set()

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        if next(runs) == 0:
            left_running.append(asyncio.create_task(upload()))
            return 2
        spend(0.5)
        waiting.set()
        await blocks_ended.wait()
        return bool(await asyncio.to_thread(ask, endpoint))

    assert results_of(run, 1) == {(2, None)}
    assert results_of(run, 1, run_timeout=10) == {(None, "loop_blocked")}


def test_a_worker_that_an_earlier_run_started_excuses_no_runaway(spend):
    jobs, left_running = asyncio.Queue(), []
    arrived, both_replied = itertools.count(), asyncio.Barrier(2)

    async def worker():
        for _ in range(3000):
            await jobs.get()
            spend(0.01)
            jobs.task_done()

    async def earlier_run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        left_running.append(asyncio.create_task(worker()))
        return 1

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        is_runaway = next(arrived) == 0
        await both_replied.wait()
        if not is_runaway:
            spend(4)
            return 2
        for _ in range(3000):
            jobs.put_nowait(None)
            await jobs.join()
        return bool(await asyncio.to_thread(ask, endpoint))

    assert results_of(earlier_run, 1) == {(1, None)}
    assert results_of(run, run_timeout=10) == {(2, None), (0, None)}


@pytest.mark.parametrize("earlier_block", [0, 40])
def test_many_runaway_runs_do_not_excuse_one_another(earlier_block, spend):
    all_replied, beats, left_running = asyncio.Barrier(8), asyncio.Queue(), []

    async def heartbeat():
        await beats.get()

    async def earlier_run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        spend(earlier_block)
        left_running.append(asyncio.create_task(heartbeat()))
        return 1

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        await all_replied.wait()
        beats.put_nowait(None)
        for _ in range(300):
            spend(0.01)
            await asyncio.sleep(0)
        await asyncio.to_thread(ask, endpoint)
        await asyncio.Event().wait()

    assert results_of(earlier_run, 1) == {(1, None)}
    assert results_of(run, 8, run_timeout=10) == {(0, None)}


def test_a_run_that_still_blocks_the_loop_has_no_excuse(spend):
    arrived, both_replied, block_ended = itertools.count(), asyncio.Barrier(2), asyncio.Event()
    release = threading.Event()

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        is_first = next(arrived) == 0
        await both_replied.wait()
        if is_first:
            spend(5000)
            block_ended.set()
            return 2
        await block_ended.wait()
        await asyncio.to_thread(int)  # The first run's result gets out before the loop is blocked again.
        spend(100)
        with contextlib.suppress(openai.AuthenticationError):
            ask(endpoint)
        return release.wait()

    try:
        assert results_of(run) == {(2, None), (0, None)}
    finally:
        release.set()


def test_a_run_that_hangs_is_not_excused_by_a_block_that_has_ended(spend):
    arrived, waiting, block_ended = itertools.count(), asyncio.Event(), threading.Event()

    def wake_the_deadline(endpoint):
        block_ended.wait()
        with contextlib.suppress(openai.AuthenticationError):
            ask(endpoint)

    async def run(task, endpoint):
        await asyncio.to_thread(ask, endpoint)
        if next(arrived) == 0:
            await waiting.wait()
            spend(5000)
            asyncio.get_running_loop().call_soon(block_ended.set)
            return 2
        threading.Thread(target=wake_the_deadline, args=[endpoint]).start()
        waiting.set()
        return await asyncio.Event().wait()

    assert results_of(run) == {(2, None), (0, None)}


def test_a_block_while_the_policy_answered_excuses_no_delay(spend):
    loops, blocking, answered = [], threading.Event(), threading.Event()

    async def block_until_after_the_answer():
        spend(5000)
        blocking.set()
        answered.wait()

    def answer(request):
        asyncio.run_coroutine_threadsafe(block_until_after_the_answer(), loops[0])
        blocking.wait()
        return "5"

    def ask_and_tell(endpoint):
        ask(endpoint)
        answered.set()

    async def run(task, endpoint):
        loops.append(asyncio.get_running_loop())
        await asyncio.to_thread(ask_and_tell, endpoint)
        await asyncio.to_thread(spend, 700)
        return bool(await asyncio.to_thread(ask, endpoint))

    assert results_of(run, 1, answer) == {(0, None)}


def test_the_loop_keeps_no_crashed_runs_objects():
    class History:
        pass

    alive, all_replied = weakref.WeakSet(), asyncio.Barrier(8)

    async def run(task, endpoint):
        alive.add(history := History())
        await asyncio.to_thread(ask, endpoint)
        await all_replied.wait()
        raise ValueError(history)

    assert results_of(run, 8) == {(0, None)}
    gc.collect()
    assert len(alive) <= 1  # The first crash is logged, and pytest keeps the record.


def test_a_task_that_outlives_its_run_keeps_no_record_of_later_runs():
    left_running = []

    async def leave_a_task():
        left_running.append(asyncio.create_task(asyncio.Event().wait()))

    async def periods_after(runs):
        for _ in range(runs):
            await AgentRun(leave_a_task if not left_running else lambda: asyncio.sleep(0)).returned
        gc.collect()
        return sum(type(each) is _Period for each in gc.get_objects())

    before = asyncio.run(periods_after(2))
    assert asyncio.run(periods_after(100)) < before + 10
    left_running[0].get_loop().call_soon_threadsafe(left_running[0].cancel)
