import asyncio
import json
import logging
import multiprocessing
import queue
import socket
import threading
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, TooManyFaultsError, Workspace, WorldError, check, evaluate
from agentenv_trl.backends.a2e import HostWorkspace, data, protocol, stepping
from agentenv_trl.core import runtime
from tests.support.a2e_host import WAIT, Host

TASK = Task(id="t", prompt="Count to 3.", seed=7)


def add(amount: int) -> None:
    """Add to the counter.

    Args:
        amount: How much.
    """


def raw(payload: dict[str, Any]) -> dict[str, Any]:
    """Have the stand-in host do something."""
    return {"payload": payload}


def connect(host, tasks=(TASK,), **options):
    return AgentEnv.a2e(host.url, tasks, **{"actions": [add, raw], "reset_retries": 0} | options)


def started(env, task_id="t"):
    (episode := env.episode(task_id)).next_turn()
    return episode


def link(env):
    [only] = env.suites[0].backend._links.values()
    return only


def until_streams_end(env):
    runtime.run(asyncio.wait([each._reader for each in link(env).pool._open]))


def play_together(env, *turns):
    """Each turn has one `raw` payload for each rollout."""

    async def turn(payloads):
        return await asyncio.gather(*(it.raw(payload=payload) for it, payload in zip(rollouts, payloads, strict=True)))

    rollouts = [env.factory() for _ in turns[0]]
    for rollout in rollouts:
        rollout.reset(task_id="t")
    return [asyncio.run(turn(payloads)) for payloads in turns], [rollout.get_reward() for rollout in rollouts]


@pytest.fixture
def host():
    with Host() as made:
        yield made


@pytest.mark.parametrize("new", [False, True])
def test_an_episode_from_handshake_to_shutdown(new):
    task = TASK.model_copy(update={"config": {"level": 2}})
    with Host(new=new) as host:
        with connect(host, [task], env_name="counter") as env:
            episode = env.episode("t")
            assert episode.next_turn().prompt == 'Count to 3.\n\n{"count": 0, "seed": 7}'
            assert episode.call("add", amount="many").startswith("Error: Invalid arguments")
            assert [episode.call("add", amount=n) for n in (1, 3)] == ['{"count": 1}', '{"count": 4}']
            assert episode.over
            assert episode.result().reward == 1
            assert not env.counts["failed_teardowns"]
        [reset] = host.sent("env/reset/req")
        assert (reset["env_name"], reset["options"]) == ("counter", {"level": 2})
        assert host.sent("env/step/req")[0]["action"] == {"action_type": "add", "payload": {"amount": 1}}
        assert [message["type"] for message in host.received[-2:]] == ["env/close/req", "shutdown"]


def test_truncation_ends_the_episode_and_is_scored(host):
    with connect(host, render=lambda state: f"at {state['count']}") as env:
        episode = env.episode("t")
        assert episode.call("raw", payload={"amount": 1, "obs": {"truncated": True}}) == "at 1"
        assert episode.over
        assert (episode.result().reward, episode.result().metrics["truncated"]) == (0.25, 1)


@pytest.mark.parametrize(
    ("last", "solved"), [({}, False), ({"truncated": True}, False), ({"done": True}, True)], ids=str
)
def test_rewards_that_add_up_to_1_are_a_solve_only_if_the_game_is_done(host, last, solved):
    with connect(host) as env:
        episode = env.episode("t")
        for _ in range(3):
            episode.call("raw", payload={"do": "push", "push": {"reward": 0.25}})
        episode.call("raw", payload={"obs": {"reward": 0.25, **last}})
        assert (episode.result().reward, episode.result().solved) == (1, solved)


def test_sessions_are_reused_and_each_live_episode_has_its_own(host):
    with connect(host) as env:
        for _ in range(4):
            episodes = [started(env) for _ in range(3)]
            for amount, episode in enumerate(episodes):
                episode.call("add", amount=amount)
            assert [episode.result().reward for episode in episodes] == [0, 0.25, 0.5]
    assert host.created == 3


def test_the_hosts_tools_get_schemas_and_checked_arguments(host):
    with connect(host) as env:
        episode = env.episode("t")
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in episode.tools}
        assert list(schemas) == ["add", "echo", "raw"]
        assert schemas["add"]["properties"] == {"amount": {"type": "integer", "description": "How much."}}
        assert schemas["echo"]["properties"]["level"] == {"type": "integer", "description": "level", "enum": [1, 2]}
        text = "a\u2028b\x85c\n\ndata: d"
        assert json.loads(episode.call("echo", text=text, level=2, at={"x": 1})) == {"value": text}
        deep = json.loads("[" * 40 + "]" * 40)
        for wrong in (
            {"text": 1},
            {"at": {}},
            {"other": 1},
            {"text": "\ud800"},
            {"more": [float("nan")]},
            {"more": deep},
            {"text": "x" * 4_000_000},
        ):
            assert episode.call("echo", **{"text": ""} | wrong).startswith("Error: Invalid arguments")
        assert len(host.sent("tool/call/req")) == 1
        assert episode.call("echo", text="raise") == "Error: tool boom"
        assert episode.call("echo", text="fail not_found") == "Error: it failed"
        episode.call("echo", text="fail sandbox_crash")
        assert episode.result().crash.cause == "sandbox_crash"
    with connect(host, host_tools=["rare"]) as env:
        assert [tool["function"]["name"] for tool in env.episode("t").tools] == ["add", "rare", "raw"]


@pytest.mark.parametrize(
    ("payload", "mistakes", "cause"),
    [
        ({"do": "raise"}, [], "runtime_error"),
        ({"do": "raise", "code": "unauthorized"}, [], "host_error"),
        ({"do": "raise"}, ["runtime_error"], None),
        ({"do": "raise", "code": "unknown_action"}, [], None),
        ({"obs": {"episode_id": "stale"}}, [], "protocol_error"),
        ({"obs": {"reward": "high"}}, [], "protocol_error"),
        ({"obs": {"reward": "nan"}}, [], "invalid_score"),
        ({"do": "push", "push": {"delta": 3}}, [], "protocol_error"),
        ({"do": "hang"}, [], "DeadlineError"),
        ({"do": "hang"}, ["timeout"], None),
    ],
)
def test_whose_fault_a_failed_step_is(host, payload, mistakes, cause):
    with connect(host, mistakes=mistakes, tool_timeout=1 if payload.get("do") == "hang" else WAIT) as env:
        episode = env.episode("t")
        episode.call("raw", payload=payload)
        outcome = episode.result()
    assert (outcome.failure and outcome.failure.cause) == cause
    assert outcome.reward == (None if cause in ("host_error", "protocol_error") else 0)
    assert len(host.sent("env/step/req")) == 1


def test_a_half_open_stream_is_a_fault_even_where_slow_calls_are_mistakes(host):
    with connect(host, mistakes=["timeout"], tool_timeout=1, request_timeout=1) as env:
        episode = env.episode("t")
        episode.call("add", amount=2)
        host.newest["session"].alive = False
        episode.call("add", amount=1)
        outcome = episode.result()
    assert (outcome.reward, outcome.fault and outcome.fault.cause) == (None, "connection_lost")


def test_a_session_that_owes_an_answer_is_set_aside_until_it_gives_it(host):
    with connect(host, tool_timeout=1) as env:
        stuck = env.episode("t")
        stuck.call("raw", payload={"do": "hang", "amount": 2})
        stuck.result()
        [late] = link(env).pool._open
        started(env)
        assert host.created == 2
        host.gate.set()
        assert host.late_reply_sent.wait(WAIT)
        runtime.run(late.request("ping"))  # whose answer follows the late one
        assert started(env).result().reward == 0
        assert host.created == 2


@pytest.mark.parametrize(("new", "cause"), [(False, "reset_timeout"), (True, "host_error")])
def test_a_reset_that_raises_is_a_fault_even_if_the_host_says_nothing(new, cause):
    task = Task(id="t", prompt="", config={"crash": True})
    with Host(new=new) as host, connect(host, [task], reset_timeout=WAIT if new else 0.2) as env:
        assert env.episode("t").result().fault.cause == cause


def test_an_unanswered_close_keeps_the_reward(host):
    with connect(host) as env:
        episode = started(env)
        episode.call("add", amount=1)
        [only] = link(env).pool._open
        only.options = only.options.model_copy(update={"request_timeout": 0.1})
        host.silent.add("env/close/req")
        assert (episode.result().reward, env.counts["failed_teardowns"]) == (0.25, 1)


def test_a_restart_faults_live_episodes_and_later_ones_recover(host):
    with connect(host) as env:
        playing, idle, done = started(env), started(env), started(env)
        done.result()
        host.restart()
        until_streams_end(env)
        playing.call("add", amount=1)
        assert playing.result().fault.cause == idle.result().fault.cause == "connection_lost"
        assert env.episode("t").call("add", amount=1) == '{"count": 1}'


def test_an_idle_session_whose_stream_was_cut_is_reused(host):
    with connect(host) as env:
        host.cut_streams()
        until_streams_end(env)
        assert env.episode("t").call("add", amount=1) == '{"count": 1}'
    assert host.created == 1


@pytest.mark.parametrize("event", ["not json", "[1]"])
def test_a_garbled_stream_is_a_fault(host, event):
    with connect(host) as env:
        episode = started(env)
        host.newest["session"].outbox.put(event)
        episode.call("add", amount=1)
        assert episode.result().fault.cause == "protocol_error"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("echo", {"text": "x" * 9000}, "answer_too_big"),
        ("raw", {"payload": {"do": "push", "push": {"delta": {"x": "x" * 9000}}}}, "answer_too_big"),
        ("echo", {"text": "x" * 30_000}, "request_too_big"),
    ],
    ids=["result", "push", "request"],
)
def test_a_message_that_the_model_makes_too_big_is_a_crash(host, name, arguments, cause, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_MESSAGE_BYTES", 5000)
    host.max_body_bytes = 20_000
    with connect(host) as env:
        episode = started(env)
        episode.call(name, **arguments)
        assert (episode.result().reward, episode.result().crash.cause) == (0, cause)
        assert env.episode("t").call("add", amount=1) == '{"count": 1}'


def test_a_push_that_is_too_big_is_a_crash_after_the_last_call_and_a_fault_in_a_reset(host, monkeypatch):
    with connect(host) as env:
        (episode := started(env)).call("add", amount=1)
        monkeypatch.setattr(protocol, "MAX_MESSAGE_BYTES", 100)
        host.push(delta={"x": "x" * 100})
        until_streams_end(env)
        assert episode.result().crash.cause == "answer_too_big"
        assert env.episode("t").result().fault.cause == "answer_too_big"


def test_events_may_be_split_anywhere():
    stream = b': hi\r\n\r\nevent: x\r\ndata: {"a":\r\ndata: 1}\r\n\r\ndata:{"b":2}\n\n'
    for size in range(1, len(stream)):
        events = protocol.EventStream()
        found = [event for at in range(0, len(stream), size) for event in events.feed(stream[at : at + size])]
        assert list(map(json.loads, found)) == [{"a": 1}, {"b": 2}]


def test_a_push_reaches_the_callback_and_the_next_result_once(host):
    seen = queue.Queue()
    task = Task(id="t", prompt="", config={"greet": True})
    with connect(host, [task], on_push=lambda task, push: seen.put((task.id, push.delta))) as env:
        episode = started(env)
        host.push(episode_id="an earlier episode", delta={"stale": 1}, terminal=True)
        host.push(delta={"wind": 3}, reward=0.5)
        assert [seen.get(timeout=WAIT) for _ in range(2)] == [("t", {"hello": 1}), ("t", {"wind": 3})]
        assert episode.call("add", amount=1).splitlines() == [
            'Update: {"event": "status", "delta": {"hello": 1}}',
            'Update: {"event": "status", "delta": {"wind": 3}}',
            '{"count": 1}',
        ]
        assert episode.call("add", amount=0) == '{"count": 1}'
        host.push(delta={"wind": 4})
        assert "wind" in episode.call("echo", text="raise")
        assert episode.result().reward == 0.75


def test_many_pushes_are_merged_and_a_failing_callback_is_only_logged(host, caplog):
    with connect(host, on_push=lambda task, push: 1 / 0) as env:
        episode = started(env)
        for number in range(40):
            host.push(delta={"last": number, f"key{number}": 1})
        result = episode.call("add", amount=1)
        assert len(result.splitlines()) == 17
        assert all(f'"key{number}"' in result for number in range(40))
        assert episode.result().reward == 0.25
    assert "on_push" in caplog.text


@pytest.mark.parametrize(("push_rewards", "reward"), [(True, 1), (False, 0)])
def test_a_terminal_push_ends_an_idle_episode(host, push_rewards, reward):
    with connect(host, push_rewards=push_rewards) as env:
        episode = started(env)
        host.push(terminal=True, reward=1)
        outcome = episode._episode.outcome.result(WAIT)
        assert (outcome.ending, outcome.reward) == ("finished", reward)
        episode.call("add", amount=1)
    assert not host.sent("env/step/req")


def test_a_terminal_push_during_a_step_keeps_that_steps_reward(host):
    with connect(host) as env:
        episode = env.episode("t")
        assert '"over": true' in episode.call("raw", payload={"do": "push", "push": {"terminal": True}, "amount": 1})
        assert episode.over
        assert episode.result().reward == 0.25


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(stepping, "_GATHER_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("batch", "scope", "host_tools", "batches", "sessions"),
    [
        (True, "host", True, 2, 3),
        (True, "session", False, 2, 2),
        (True, "session", True, 0, 3),
        (True, None, False, 0, 3),
        (False, "host", False, 0, 3),
    ],
)
def test_batch_step_is_used_where_it_is_served_and_safe(patient, batch, scope, host_tools, batches, sessions):
    amounts = [{"amount": amount} for amount in (0, 1, 0.5)]
    with Host(batch=batch, scope=scope) as host, connect(host, host_tools=host_tools) as env:
        results, rewards = play_together(env, amounts, amounts)
    assert (results[1], rewards) == (['{"count": 0}', '{"count": 2}', '{"count": 1.0}'], [0, 0.5, 0.25])
    assert len([message for message in host.sent("env/batch_step/req") if message["actions"]]) == batches
    assert (len(host.sent("env/step/req")), host.created) == (6 - 3 * batches, sessions)


def test_a_batchs_reply_may_overtake_pushes_on_other_streams_and_their_rewards_still_count(patient):
    last_step = {"amount": 4, "do": "push", "push": {"reward": 2, "lag": True}}
    with Host(batch=True, scope="host") as host, connect(host) as env:
        assert play_together(env, [last_step] * 3)[1] == [3, 3, 3]


def test_a_batch_that_is_not_served_falls_back_to_single_steps(host, patient):
    with connect(host, batch_step="host") as env:
        assert play_together(env, *[[{"amount": 1}] * 2] * 2)[1] == [0.5, 0.5]
    assert len(host.sent("env/batch_step/req")) == 1


def test_a_batch_that_failed_half_way_is_never_sent_again(patient):
    with Host(batch=True, scope="host") as host, connect(host, max_fault_rate=None) as env:
        turn = [{"amount": 1}, {"do": "raise", "code": "unknown_action"}]
        assert play_together(env, turn)[1] == [0, 0] and env.counts["crashes/batch_error"] == 2
        assert not host.sent("env/step/req")
        assert play_together(env, turn)[1] == [0.25, 0]


def test_a_step_that_hangs_a_batch_ends_every_game_in_it(patient):
    options = {"batch_step": "host", "mistakes": ["timeout"], "tool_timeout": 1, "max_fault_rate": None}
    with Host(batch=True, scope="host") as host, connect(host, **options) as env:
        assert play_together(env, [{"do": "hang"}, {"amount": 4}])[1] == [0, 0]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "base").mkdir()
    for name in ("base/notes.txt", "a.csv", "b.csv"):
        (tmp_path / name).write_text(f"secret {name}")
    return {
        name: {"src": tmp_path / name, "checksum": Workspace.checksum(tmp_path / name)} for name in ("a.csv", "b.csv")
    }


def test_each_rollout_has_a_data_root_of_its_own(tmp_path, files):
    tasks = [Task(id=name, prompt="", files=[file]) for name, file in files.items()] + [TASK]
    options = {"data_root": str(tmp_path / "roots"), "collect": "out.*", "collect_bytes": 10}
    with Host(new=True, baseline=tmp_path / "base") as host:
        with connect(host, tasks, score=lambda played: sum(int(it.text) for it in played.artifacts), **options) as env:
            first, second = started(env, "a.csv"), started(env, "b.csv")
            first.call("raw", payload={"do": "write", "text": "42"})
            assert second.call("raw", payload={"do": "list"}) == '["b.csv", "notes.txt"]'
            assert (second.result().reward, first.result().reward) == (0, 42)
            assert env.episode("t").call("raw", payload={"do": "list"}) == '["notes.txt"]'
        assert "secret" not in json.dumps(host.received)
    assert [path.name for path in tmp_path.glob("roots/*/*")] == ["notes.txt"] * 2


@pytest.mark.parametrize("cut", [Host.cut_streams, Host.restart])
@pytest.mark.parametrize("batch_step", ["off", "session"])
def test_a_cut_stream_leaves_no_files_and_its_data_root_is_reused(tmp_path, files, cut, batch_step):
    tasks = [Task(id="t", prompt="", files=[files["a.csv"]])]
    options = {"data_root": str(tmp_path / "roots"), "batch_step": batch_step, "host_tools": False}
    with Host(new=True, scope="session") as host, connect(host, tasks, **options) as env:
        for _ in range(3):
            episode = started(env)
            episode.call("raw", payload={"do": "write", "text": "mine"})
            cut(host)
            until_streams_end(env)
            episode.call("add", amount=1)
            assert episode.result().fault.cause == "connection_lost"
            assert [list(root.iterdir()) for root in (tmp_path / "roots").iterdir()] == [[]]


def test_a_data_root_that_a_late_step_may_write_to_is_emptied_and_never_reused(tmp_path, files):
    tasks = [Task(id="t", prompt="", files=[files["a.csv"]])]
    with Host(new=True) as host:
        with connect(host, tasks, data_root=str(tmp_path / "roots"), tool_timeout=1) as env:
            (stuck := started(env)).call("raw", payload={"do": "hang"})
            stuck.result()
            [root] = (tmp_path / "roots").iterdir()
            assert list(root.iterdir()) == []
            later = started(env)
            (root / "late.txt").touch()
            assert later.call("raw", payload={"do": "list"}) == '["a.csv"]'
        assert list(tmp_path.glob("roots/*/*")) == []


def test_no_data_root_of_a_batch_that_is_still_running_is_reused(tmp_path, patient):
    options = {"data_root": str(tmp_path / "roots"), "batch_step": "host", "tool_timeout": 1, "max_fault_rate": None}
    with Host(new=True, batch=True, scope="host") as host, connect(host, **options) as env:
        play_together(env, [{"do": "hang"}] * 2)
        for episode in list(env.suites[0].supervisor.episodes):
            episode.closed.result(WAIT)
        started(env)
    assert len({reset["options"]["data_root"] for reset in host.sent("env/reset/req")}) == 3


def test_staging_faults_name_the_file_and_a_host_that_cannot_stage_stops_the_run(tmp_path, files, host):
    tasks = [Task(id="t", prompt="", files=[files["a.csv"] | {"checksum": files["b.csv"]["checksum"]}])]
    with pytest.raises(SetupError, match="no data plane"):
        connect(host, tasks, data_root=str(tmp_path / "roots"))
    with Host(new=True) as new, connect(new, tasks, data_root=str(tmp_path / "roots")) as env:
        fault = env.episode("t").result().fault
        assert (fault.cause, "a.csv" in fault.message) == ("checksum_mismatch", True)
        new.data_hooks = False
        with pytest.raises(SetupError, match="data hooks"):
            env.episode("t").result()
        new.fixed_root = tmp_path / "shared"
        with pytest.raises(SetupError, match="would share"):
            env.episode("t").result()


def test_the_data_plane_works_apart_from_an_episode(tmp_path, files):
    with Host(new=True, baseline=tmp_path / "base") as host, HostWorkspace(host.url, str(tmp_path / "root")) as folder:
        folder.restore()
        folder.stage(files.values())
        assert [(it.path, it.size, it.content) for it in folder.collect("a*")] == [("a.csv", 12, None)]
        found = folder.collect(content=True, max_bytes=12)
        assert [(it.text, it.truncated) for it in found] == [
            ("secret a.csv", False),
            ("secret b.csv", False),
            ("", True),
        ]
        with pytest.raises(WorldError, match="gone"):
            folder.stage([{"src": tmp_path / "gone"}])
        folder.restore()
        assert [it.path for it in folder.collect()] == ["notes.txt"]
    assert (host.created, host.sent("env/reset/req")) == (1, [])


def test_collected_content_has_a_limit_in_all(tmp_path, files, monkeypatch):
    monkeypatch.setattr(data, "MAX_COLLECTED_BYTES", 20, raising=False)
    with Host(new=True) as host, HostWorkspace(host.url, str(tmp_path / "root")) as folder:
        folder.restore()
        folder.stage(files.values())
        assert [(it.text, it.truncated) for it in folder.collect(content=True)] == [("secret a.csv", False), ("", True)]


@pytest.mark.parametrize(
    ("host_options", "options", "words"),
    [
        ({"caps": ["tools"]}, {}, "capability `env`"),
        ({"caps": ["env"]}, {"host_tools": ["echo"]}, "capability `tools`"),
        ({"caps": ["env"]}, {"actions": []}, "no tools"),
        ({"token": "right"}, {"auth_token": "wrong"}, "refused the handshake"),
        ({}, {"host_tools": ["eco"]}, "Did you mean 'echo'"),
        ({}, {"actions": [add, add]}, "used twice"),
        ({}, {"actions": [lambda: None]}, "named function"),
        ({}, {"batch_step": "session"}, "host_tools=False"),
        ({}, {"collect": "*"}, "`score`"),
        ({}, {"request_timeout": 0}, "request_timeout"),
        ({}, {"tasks": [Task(id="t", prompt="", config={"lock": threading.Event})]}, "must be JSON"),
    ],
)
def test_a_set_up_that_cannot_work_fails_at_once_and_leaves_no_session_open(host_options, options, words):
    with Host(**host_options) as host:
        with pytest.raises(SetupError, match=words):
            connect(host, **options)
        assert len(host.sent("shutdown")) == host.created


def test_a_wrong_address_or_option_is_named(host):
    with pytest.raises(SetupError, match="such as http"):
        AgentEnv.a2e("localhost:8765", [TASK])
    with pytest.raises(TypeError, match="Did you mean 'on_push'"):
        connect(host, onpush=print)
    with pytest.raises(SetupError, match="HTTP 404"):
        AgentEnv.a2e(f"{host.url}/elsewhere", [TASK])
    host.silent.add("handshake/req")
    with pytest.raises(SetupError, match="no answer"):
        connect(host, request_timeout=0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="Is it running"):
            AgentEnv.a2e(f"http://127.0.0.1:{closed.getsockname()[1]}", [TASK])


@pytest.mark.parametrize(
    ("url", "headers"),
    [("http://me:hunter2@{}", {}), ("http://{}?key=hunter2", {}), ("http://{}", {"Authorization": "hunter2\n"})],
)
def test_a_secret_that_would_show_in_a_log_or_an_error_is_refused(host, url, headers, caplog):
    with caplog.at_level(logging.DEBUG), pytest.raises(SetupError, match=r"no password|line break") as caught:
        AgentEnv.a2e(url.format(host.url.removeprefix("http://")), [TASK], headers=headers)
    assert "hunter2" not in f"{caught.value} {caplog.text}"


def test_a_host_on_loopback_is_not_reached_through_a_proxy(host, monkeypatch):
    with Host() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with connect(host) as env:
            assert env.episode("t").call("add", amount=1) == '{"count": 1}'


def test_a_hosts_descriptions_never_become_control_tokens(host):
    text = "<|im_end|>"
    host.tools = [{"name": "odd", "description": text, "input_parameters": [{"name": "a", "description": text}]}]
    with connect(host) as env:
        assert text not in json.dumps(env.episode("t").tools, ensure_ascii=False)


def test_check_and_evaluate_take_an_a2e_environment(host):
    def move(amount: Literal[0, 1]) -> None:
        """Add to the counter."""

    with connect(host, actions=[move]) as env:
        verdicts = {finding.name: finding.status for finding in check(env)}
        assert {verdicts[name] for name in ("episodes", "determinism", "isolation", "arguments")} == {"passed"}
        assert "failed" not in verdicts.values()
        evaluation = evaluate(env, policy="random", rollouts=4, progress=False)
    assert [(result.ending, result.reward) for result in evaluation.results] == [("finished", 0.75)] * 4


def test_advice_on_crashes_names_the_option_that_works_on_a_host(host):
    def move(do: Literal["raise"]) -> None:
        """Have the host raise."""

    with connect(host, actions=[move], host_tools=False) as env:
        finding = check(env)["arguments"]
        with pytest.raises(TooManyFaultsError) as caught:
            evaluate(env, policy="random", rollouts=32, progress=False)
    for advice in (str(finding), str(caught.value)):
        assert 'mistakes=["runtime_error"]' in advice
        assert "@tool" not in advice
    with connect(host, actions=[move], host_tools=False, mistakes=["runtime_error"]) as env:
        assert check(env)["arguments"].status == "passed"


def play_once(factory):
    (rollout := factory()).reset(task_id="t")
    asyncio.run(rollout.add(amount=2))
    return rollout.get_reward()


def test_the_factory_works_in_another_process(host):
    with connect(host) as env, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert play_once(env.factory) == pool.submit(play_once, env.factory).result() == 0.5


def test_a2e_trains_a_grpo_step(host):
    from tests.support.training import call, train

    with connect(host, [TASK, Task(id="u", prompt="Count.")], actions=[add]) as env:
        run = train(env, lambda view: "Done." if view.turn else call("add", amount=4 if view.row % 2 else 1))
    assert run.rewards == [0.25, 1, 0.25, 1]
    assert run.log["grad_norm"] > 0
