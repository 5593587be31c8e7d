"""Episodes that are started with `can_wait=True` wait for a place on a full server or fleet."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from agentenv_trl import AgentEnv, Fleet, FleetWorld, RemoteWorld, Simulator, tool
from agentenv_trl.backends.openenv import sessions
from agentenv_trl.core import runtime
from tests.support.openenv_servers import TASKS, Counting, plain

WAIT = 60


class Sums(Simulator):
    def reset(self, starts, mask):
        return [0] * self.slots

    def step(self, actions, mask):
        return actions


class Slot(FleetWorld):
    @tool
    async def step(self, amount: int) -> int:
        """Add."""
        return await self.step_slot(amount)

    async def score(self, reply):
        return self.state / 3


class BlockingSlot(Slot):
    def reset(self, task):
        self.lease.reset(task).result()


class DirectSlot(Slot):
    async def reset(self, task):
        await asyncio.wrap_future(self.lease.reset(task))


@contextlib.contextmanager
def server(places=1, **options):
    with plain(sessions=places) as running, AgentEnv(running.url, TASKS, reward="last", **options) as env:
        yield SimpleNamespace(env=env, places=places, running=running, used=lambda: running.server.active_sessions)


@contextlib.contextmanager
def fleet(world=Slot, **options):
    with Fleet(Sums, 2) as slots, AgentEnv.local(world, TASKS, world_kwargs={"fleet": slots}, **options) as env:
        yield SimpleNamespace(env=env, places=2, used=lambda: 2 - slots.free_slots)


def start(env):
    return env.suites[0].start(TASKS[0], can_wait=True)


def fill(full):
    holders = [start(full.env) for _ in range(full.places)]
    for holder in holders:
        holder.opened.result(WAIT)
    return holders


def win(episode):
    episode.call("step", {"amount": 3})
    return episode.end()


def rewards(episodes):
    return [outcome.result(WAIT).reward for outcome in [win(episode) for episode in episodes]]


def until(condition):
    async def turn_the_loop():
        while not condition():
            await asyncio.sleep(0)

    runtime.submit(turn_the_loop()).result(WAIT)


def waiting(env):
    episode = start(env)
    until(lambda: episode._runner.waits_for_a_place or episode.over)
    return episode


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the loop's clock forward. The loop has seen the new time when this returns."""

    async def running_loop():
        return asyncio.get_running_loop()

    loop, skipped = runtime.run(running_loop()), [0]
    clock = loop.time
    monkeypatch.setattr(loop, "time", lambda: clock() + skipped[0])

    def skip(seconds):
        for _ in range(500):  # One leap would pass for a frozen process, whose time does not count.
            skipped[0] += seconds / 500
            runtime.run(asyncio.sleep(0))

    return skip


@pytest.mark.parametrize(
    "place",
    [
        server,
        lambda: server(3),
        lambda: server(max_connection_age=600),
        lambda: server(max_concurrent_resets=2),
        fleet,
        lambda: fleet(BlockingSlot),
        lambda: fleet(DirectSlot),
    ],
)
def test_many_episodes_share_a_few_places_with_one_notice(place, caplog):
    with place() as full:
        for _ in range(2):
            holders = fill(full)
            late = [waiting(full.env), *(start(full.env) for _ in range(24))]
            assert set(rewards(holders + late)) == {1}
        assert full.env.counts["reset_retries"] == 0
    assert len([record for record in caplog.records if record.name == "agentenv_trl"]) == 1


@pytest.mark.parametrize("place", [server, fleet])
def test_the_first_to_come_is_the_first_to_play(place):
    with place() as full:
        holder, order = fill(full)[0], []
        episodes = [waiting(full.env) for _ in range(8)]
        for episode in episodes:
            episode.opened.add_done_callback(lambda _, episode=episode: order.append(episode))
        assert set(rewards([*episodes, holder])) == {1}
        assert order == episodes


def test_a_server_that_our_own_games_fill_is_not_polled_and_never_full_for_too_long():
    with server(full_timeout=0) as full:
        holders, first = fill(full), waiting(full.env)
        before = full.running.seen["websocket"]
        assert set(rewards([*(waiting(full.env) for _ in range(10)), first, *holders])) == {1}
        assert full.running.seen["websocket"] - before == 11


def test_a_slow_reset_of_our_own_is_no_reason_to_give_up():
    entered, gate = threading.Event(), threading.Event()

    class Slow(Counting):
        def reset(self, **arguments):
            if self.seen["resets"]:  # the first is the probe for tools
                entered.set()
                assert gate.wait(WAIT)
            return super().reset(**arguments)

    with plain(Slow, sessions=1) as running, AgentEnv(running.url, TASKS, full_timeout=0) as env:
        first = start(env)
        assert entered.wait(WAIT)
        second = waiting(env)
        gate.set()
        assert rewards([first, second]) == [1, 1]


@pytest.mark.parametrize("place", [server, fleet])
def test_the_wait_does_not_count_against_the_resets_deadline(place, skip_time):
    with place(reset_timeout=30, reset_retries=0) as full:
        holders, waiter = fill(full), waiting(full.env)
        skip_time(35)
        assert set(rewards([*holders, waiter])) == {1}


def test_the_resets_deadline_runs_on_after_the_wait(skip_time):
    class Hangs(Slot):
        async def reset(self, task):
            resets.append(await self.reset_slot(task))
            if len(resets) == 3:
                await asyncio.Event().wait()

    resets = []
    with fleet(Hangs, reset_timeout=30, reset_retries=0) as full:
        holders, waiter = fill(full), waiting(full.env)
        rewards(holders)
        until(lambda: len(resets) == 3)
        skip_time(35)
        assert waiter.outcome.result(WAIT).fault.cause == "reset_timeout"


@pytest.mark.parametrize("place", [server, fleet])
def test_an_aborted_waiter_leaves_the_line_and_takes_no_place(place):
    with place() as full:
        holders, aborted, behind = fill(full), waiting(full.env), waiting(full.env)
        aborted.abort().result(WAIT)
        assert aborted.outcome.result().fault.cause == "aborted"
        assert set(rewards([*holders, behind])) == {1}
        for episode in [*holders, behind]:
            episode.closed.result(WAIT)
        assert (full.used(), full.env.counts["reset_retries"]) == (0, 0)


def test_a_server_that_a_stranger_fills_is_waited_for_until_full_timeout():
    with server(full_timeout=0) as full, AgentEnv(full.running.url, TASKS) as patient:
        with AgentEnv(full.running.url, TASKS) as stranger:
            start(stranger).opened.result(WAIT)
            for episode in [start(full.env) for _ in range(4)]:
                assert "has been full" in episode.outcome.result(WAIT).fault.message
            waiter = waiting(patient)
        assert rewards([waiter]) == [1]


def test_ranks_share_a_server_that_is_too_small_for_one_of_them(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with server() as full, AgentEnv(full.running.url, TASKS) as other_rank:
        assert set(rewards([start(env) for _ in range(10) for env in (full.env, other_rank)])) == {1}


def test_another_ranks_games_each_get_the_full_timeout(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    now = [1.0]
    monkeypatch.setattr(sessions, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with server(full_timeout=100) as full, AgentEnv(full.running.url, TASKS) as other_rank:
        start(other_rank).opened.result(WAIT)
        waiters = [waiting(full.env) for _ in range(3)]
        now[0], before = 390, full.running.seen["websocket"]
        until(lambda: full.running.seen["websocket"] > before + 1 or waiters[0].over)
        assert not waiters[0].over
        now[0] = 410
        assert "has been full" in waiters[0].outcome.result(WAIT).fault.message


def test_a_world_that_resets_twice_does_not_wait_for_itself():
    class Twice(RemoteWorld):
        async def reset(self, task):
            await super().reset(task)
            await super().reset(task)

    with server(world=Twice) as full:
        assert rewards([start(full.env) for _ in range(3)]) == [1] * 3


def test_a_reset_may_choose_another_fleet():
    class Chooses(Slot):
        async def reset(self, task):
            self.fleet = other
            await super().reset(task)

    with Fleet(Sums, 1) as other, fleet(Chooses) as full:
        assert rewards([start(full.env) for _ in range(8)]) == [1] * 8
        assert (full.used(), other.steps) == (0, 8)
