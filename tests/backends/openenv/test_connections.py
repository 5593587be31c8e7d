import asyncio
import contextlib
import itertools
import socket
import threading

import pytest

from agentenv_trl import AgentEnv, RemoteWorld, SetupError, serving, tool
from agentenv_trl.backends.openenv import connection, sessions
from agentenv_trl.core import runtime
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.threads import ElasticExecutor
from benchmarks import remote_faults
from tests.support.openenv_servers import TASKS, error, observation, plain, play, relay, scripted
from tests.support.worlds import Counter

WIN = "step", {"amount": 3}
FINE = observation(1, True, text="won")


def test_every_game_has_a_new_connection_and_the_last_is_really_closed():
    with plain(sessions=1) as running, AgentEnv(running.url, TASKS) as env:
        before = running.seen["websocket"]
        for _ in range(5):
            assert play(env, "to-3", WIN).reward == 1
            assert running.server.active_sessions == 0
        assert running.seen["websocket"] - before == 5


def test_a_kept_connection_serves_until_its_age():
    with plain() as running:
        with AgentEnv(running.url, TASKS, max_connection_age=600) as env:
            before = running.seen["websocket"]
            assert [play(env, "to-3", WIN).reward for _ in range(3)] == [1] * 3
            assert (running.seen["websocket"] - before, running.server.active_sessions) == (1, 1)
            (kept,) = env.suites[0].backend.sessions._idle
            kept.opened_at -= 600
            assert [play(env, "to-3", WIN).reward for _ in range(2)] == [1] * 2
            assert running.seen["websocket"] - before == 2
        assert running.server.active_sessions == 0


def test_a_restart_costs_the_open_game_alone():
    with contextlib.ExitStack() as server:
        url = server.enter_context(plain()).url
        with AgentEnv(url, TASKS, max_connection_age=600, reset_retries=0) as env:
            hit, idle = env.episode("to-3"), env.episode("to-3")
            assert hit.call("step", amount=1) == idle.call("step", amount=1) == "count = 1"
            play(env, "to-3", WIN)  # this leaves a kept connection to die as well
            server.close()
            later = env.episode("to-3")
            restarted = server.enter_context(plain(port=int(url.rpartition(":")[2])))
            hit.call("step", amount=2)
            for game in (hit, idle):
                assert (game.result().reward, game.result().fault.cause) == (None, "connection_lost")
            later.call("step", amount=3)
            assert (later.result().reward, restarted.seen["steps"]) == (1, 1)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda socket: socket.close(), "connection_lost"),
        (lambda socket: None, "DeadlineError"),
        (lambda socket: socket.send("<html>"), "bad_reply"),
        (lambda socket: socket.send(b"\xff\x00"), "bad_reply"),
        (lambda socket: socket.send("[" * 100_000), "bad_reply"),
        (lambda socket: socket.send('{"type": "state", "data": {}}'), "bad_reply"),
        (lambda socket: socket.send(observation("1", True)), "bad_reply"),
        (lambda socket: socket.send(observation(1, "no")), "bad_reply"),
        (lambda socket: socket.send(observation(1, True, tool_name="other")), "bad_reply"),
        (lambda socket: [socket.send(observation(0.5)) for _ in range(2)], "bad_reply"),
        (lambda socket: socket.send(observation(float("nan"), True)), "invalid_score"),
        (lambda socket: socket.send(observation(None, True)), "no_reward"),
        (lambda socket: socket.send(error("SESSION_ERROR")), "server_error"),
        (lambda socket: socket.send(observation(text="x" * (65 << 20))), "answer_too_big"),
    ],
)
def test_a_bad_answer_fails_that_game_alone_and_is_never_asked_for_again(answer, cause):
    calls = []

    def on_call(socket, arguments):
        calls.append(arguments)
        return answer(socket) if arguments else socket.send(FINE)

    deadline = 0.5 if cause == "DeadlineError" else 60
    with scripted(on_call) as url, AgentEnv(url, TASKS, tool_timeout=deadline, max_connection_age=60) as env:
        outcome = play(env, "to-3", ("act", {"hit": True}))
        assert outcome.failure.cause == cause
        assert outcome.reward == (None if cause in ("connection_lost", "bad_reply") else 0)
        env.suites[0].supervisor.settings = Settings()  # a busy machine may need more than the short deadline
        assert play(env, "to-3", ("act", {})).reward == 1
    assert calls == [{"hit": True}, {}]


class Impatient(RemoteWorld):
    @tool(timeout=1, mistakes=TimeoutError)
    async def add(self, served: bool) -> str:
        return await self.call("add", amount=1) if served else self.render(await self.step({"amount": 1}))


@pytest.mark.parametrize("served", [False, True])
def test_a_half_open_connection_is_a_fault_even_where_slow_calls_are_mistakes(served, monkeypatch):
    monkeypatch.setattr(connection, "BRIEF_SECONDS", 0.2, raising=False)
    with (
        serving(Counter, tasks=TASKS) if served else plain() as server,
        relay(server if served else server.url) as (url, silent),
        AgentEnv(url, None if served else TASKS, world=Impatient) as env,
    ):
        game = env.episode("to-3")
        assert game.call("add", served=served) == "count = 1"
        silent.set()
        game.call("add", served=served)
        outcome = game.result()
    assert (outcome.reward, outcome.calls[-1].mistake, outcome.fault.cause) == (None, False, "connection_lost")


def test_a_full_server_is_retried():
    resets = itertools.count()

    def on_reset(socket):
        socket.send(error("CAPACITY_REACHED", max_sessions=8) if next(resets) in (1, 2, 3) else observation())

    with scripted(lambda socket, _: socket.send(FINE), on_reset=on_reset) as url, AgentEnv(url, TASKS) as env:
        assert play(env, "to-3", ("act", {})).reward == 1
        assert (next(resets), env.counts["reset_retries"]) == (5, 0)


def test_a_server_that_can_never_hold_the_batch_stops_the_run():
    with plain(sessions=4) as running, AgentEnv(running.url, TASKS) as env:
        games = [env.episode("to-3") for _ in range(16)]
        for game in games:
            game.call("step", amount=1)
        faults = [game._episode.end().result().fault for game in games]
    assert sum(fault is None for fault in faults) == 4
    for fault in filter(None, faults):
        assert fault.fatal
        assert all(words in fault.message for words in ("room for 4", "MAX_CONCURRENT_ENVS=24", "still closing"))
        assert all(words in fault.message for words in ("max_concurrent_envs=24", "SUPPORTS_CONCURRENT_SESSIONS"))


def test_the_other_ranks_games_count(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(sessions, "_RANKS_SECONDS", 0)
    with plain(sessions=1) as running, AgentEnv(running.url, TASKS) as env, AgentEnv(running.url, TASKS) as other:
        other.episode("to-3").next_turn()
        with pytest.raises(SetupError, match=r"MAX_CONCURRENT_ENVS=6 .* times 4"):
            play(env, "to-3")


def test_a_server_that_others_keep_full_stops_a_new_run_and_not_an_old_one():
    with (
        plain(sessions=1) as running,
        AgentEnv(running.url, TASKS, full_timeout=0) as new,
        AgentEnv(running.url, TASKS, full_timeout=0, reset_retries=0) as old,
        AgentEnv(running.url, TASKS) as other,
    ):
        play(old, "to-3", WIN)
        other.episode("to-3").next_turn()
        assert play(old, "to-3").fault.cause == "server_full"
        with pytest.raises(SetupError, match="has been full"):
            play(new, "to-3")


def test_a_server_that_stays_away_is_a_fault_in_a_run_and_an_error_at_its_start():
    with plain() as running:
        env = AgentEnv(running.url, TASKS, wake_timeout=0, reset_retries=0)
    with env:
        assert play(env, "to-3").fault.cause == "server_unreachable"
    with pytest.raises(SetupError, match="did not answer"):
        AgentEnv(running.url, TASKS, wake_timeout=0)


def within_a_deadline(work):
    """The default waits are 30 s and more, so only work that honours `wake_timeout` ends in time."""
    return ElasticExecutor().submit(work).result(20)


@pytest.mark.parametrize("connect", [AgentEnv, AgentEnv.a2e, AgentEnv.open])
def test_wake_timeout_bounds_the_wait_for_a_server_that_never_answers(connect):
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(SetupError, match="did not answer in"):
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        within_a_deadline(lambda: connect(url, TASKS, wake_timeout=0.5))


def test_wake_timeout_bounds_the_wait_for_an_answer_that_never_ends():
    def trickle():
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while not done.wait(0.05):
                client.sendall(b" ")

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        threading.Thread(target=trickle, daemon=True).start()
        with pytest.raises(SetupError, match="does not end"):
            within_a_deadline(lambda: AgentEnv(f"http://127.0.0.1:{listener.getsockname()[1]}", wake_timeout=0.5))


def test_wake_timeout_bounds_the_wait_for_a_server_that_falls_silent_in_a_run():
    with (
        plain() as running,
        relay(running.url) as (url, silent),
        AgentEnv(url, TASKS, wake_timeout=2, reset_retries=0) as env,
    ):
        silent.set()
        assert within_a_deadline(lambda: play(env, "to-3")).fault.cause == "server_unreachable"


def our_threads():
    return sum(thread.name.startswith("agentenv") for thread in threading.enumerate())


def test_games_take_no_threads():
    with plain() as running, AgentEnv(running.url, TASKS) as env:
        before = our_threads()
        games = [env.episode("to-3") for _ in range(40)]
        assert {game.call("step", amount=1) for game in games} == {"count = 1"}
        assert our_threads() <= before


def test_no_lookup_of_a_name_waits_for_another(monkeypatch):
    async def look_up_all():
        return await asyncio.gather(*(asyncio.get_running_loop().getaddrinfo("localhost", 80) for _ in range(100)))

    together = threading.Barrier(100)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: together.wait(60))
    assert sorted(runtime.run(look_up_all())) == list(range(100))


def test_games_through_cuts_stalls_garbage_and_a_restart():
    assert remote_faults.main(games=90, batch=30, kinds=["served"], deadline=2)
