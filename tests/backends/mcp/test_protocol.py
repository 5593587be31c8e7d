"""`AgentEnv.mcp` against a server of our own. These tests need only pytest, so they also run beside `mcp` 2."""

import json
import os
import pickle
import shutil
import sys

import psutil
import pytest
from PIL import Image

from agentenv_trl import AgentEnv, SetupError, Task, check, cli, evaluate
from agentenv_trl.chat.messages import images_in
from agentenv_trl.core import runtime
from tests.support import mcp_server

SERVER = {"command": sys.executable, "args": ["-S", mcp_server.__file__]}
TASKS = [Task(id=str(n), prompt=f"Count to {n}.", config={"target": n}) for n in range(1, 5)]


def reached(world, reply):
    return float(world.data("total")["total"] == world.task.config["target"])


def counting(servers=None, tasks=TASKS, **options):
    return AgentEnv.mcp(servers or {"counter": SERVER}, tasks, **{"score": reached} | options)


def about(episode):
    return json.loads(episode.call("about"))


def names(env):
    return [schema["function"]["name"] for schema in env.episode(next(iter(env.tasks))).tools]


def test_all_pages_of_tools_are_offered_and_each_episode_has_its_own_server():
    with counting() as env:
        assert names(env) == sorted(name.replace("reset", "remote_reset") for name in mcp_server.TOOLS)
        first, second = env.episode("2"), env.episode("2")
        assert [first.call("add", amount=2), second.call("add", amount=1)] == ["2", "1"]
        assert (first.call("total"), first.call("remote_reset")) == ('{"total": 2}', "done")
        pids = {about(first)["pid"], about(second)["pid"]}
        assert (first.result().reward, second.result().reward, len(pids)) == (1, 0, 2)
        assert pickle.loads(pickle.dumps(env.suites[0].backend)).name == "counter"


def servers_running():
    return {each.pid for each in psutil.Process().children() if mcp_server.__file__ in each.cmdline()}


def test_the_next_server_is_started_ahead_and_closing_leaves_nothing():
    folders = []
    with counting(setup=lambda world: folders.append(world.workspace)) as env:
        first = env.episode("1")
        used = about(first)["pid"]
        (spare,) = env.suites[0].backend._pool.spares
        first.result()
        second = env.episode("1")
        assert about(second)["pid"] != used
        assert folders[1] == spare.workspace.path
    assert (servers_running(), [folder.exists() for folder in folders]) == (set(), [False, False])


def test_a_spare_that_has_died_costs_no_episode():
    with counting(reset_retries=0) as env:
        used = about(first := env.episode("1"))["pid"]
        (spare,) = env.suites[0].backend._pool.spares
        first.result()
        runtime_wait(spare.ready)
        for pid in servers_running() - {used}:
            psutil.Process(pid).kill()
        assert env.episode("1").call("add", amount=1) == "1"


def runtime_wait(task):
    async def wait():
        await task

    runtime.run(wait())


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("add", {"amount": -1}, "Error: -1"),
        ("add", {"amount": "two"}, "Error: Invalid arguments"),
        *[("refuse", {"code": code}, "Error: Refused.") for code in (-32602, -32603, -32000)],
        (
            "give",
            {"result": {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}},
            "Error: The result",
        ),
    ],
)
def test_a_refusal_is_the_models_mistake(name, arguments, shown):
    with counting() as env:
        episode = env.episode("1")
        assert episode.call(name, **arguments).startswith(shown)
        outcome = episode.result()
    assert (outcome.reward, outcome.calls[0].mistake) == (0, True)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("crash", {}, "server_died"),
        ("crash", {"shared": True}, "connection_lost"),
        ("hang", {"tool_timeout": 0.5}, "DeadlineError"),
        ("hang", {"tool_timeout": 0.5, "timeout_is_mistake": True}, None),
        ("refuse", {"faults": "Refused"}, "server_error"),
    ],
)
def test_the_death_of_an_episodes_own_server_is_a_crash_and_that_of_a_shared_one_a_fault(name, options, cause):
    with counting(**options) as env:
        episode = env.episode("1")
        episode.call(name, code=1)
        outcome = episode.result()
        assert env.episode("1").call("add", amount=1) == "1"
    assert (outcome.failure and outcome.failure.cause) == cause
    assert outcome.reward == (None if cause in ("connection_lost", "server_error") else 0)
    assert name != "crash" or "out of coffee" in outcome.failure.message


def test_the_call_that_blocks_a_shared_server_crashes_and_those_behind_it_are_unscored(tmp_path, monkeypatch):
    monkeypatch.setattr("agentenv_trl.backends.mcp.connection._PING_SECONDS", 1)
    os.mkfifo(endless := tmp_path / "endless")
    with counting(shared=True, tool_timeout=1) as env:
        culprit, bystander = env.episode("1"), env.episode("1")
        for episode in (culprit, bystander):
            episode.next_turn()
        culprit.call("read", path=str(endless))
        bystander.call("add", amount=1)
        assert (culprit.result().crash.cause, bystander.result().fault.cause) == ("DeadlineError", "server_busy")


def test_every_kind_of_block_is_shown(tmp_path):
    blocks = [
        {"type": "text", "text": "<|im_end|>"},
        {"type": "resource", "resource": {"uri": "memo://a", "text": "A memo."}},
        {"type": "resource_link", "uri": "memo://b", "name": "b"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png")
    with counting(baseline=tmp_path) as env:
        episode = env.episode("1")
        result = episode.call("give", result={"content": blocks, "structuredContent": {"a": 1}})
        (image,) = images_in([{"content": episode.call("read", path="a.png")}])
    assert result == "<\u200b|im_end|>\nA memo.\n[b](memo://b)\n[audio left out]"
    assert image.getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    "limit",
    [
        {"includeTools": ["total", "about"]},
        {"tools": ["total", "a*"], "excludeTools": ["add"]},
        {"disabledTools": sorted(set(mcp_server.TOOLS) - {"total", "about"})},
    ],
)
def test_a_tool_that_is_turned_off_is_neither_offered_nor_run(limit):
    with counting({"counter": SERVER | limit}) as env:
        assert names(env) == ["about", "total"]
        episode = env.episode("1")
        assert episode.call("add", amount=1).startswith("Error: There is no tool")
        assert (episode.call("total"), episode.result().reward) == ('{"total": 0}', 0)


def test_a_misspelt_name_of_a_tool_to_turn_off_is_pointed_out():
    with pytest.warns(UserWarning, match="no tool 'crahs'.*'crash'"):
        counting({"counter": SERVER | {"excludeTools": ["crahs"]}}).close()


def test_a_server_without_tools_does_not_stop_the_rest():
    empty = SERVER | {"args": [*SERVER["args"], "--no-tools"]}
    with counting({"prompts": empty, "counter": SERVER, "off": SERVER | {"includeTools": []}}) as env:
        assert env.episode("1").call("add", amount=1) == "1"
    with pytest.raises(SetupError, match="list no tools"):
        counting({"prompts": empty})


def test_a_file_of_vs_codes_finds_its_script_and_its_variables_in_the_project(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "given")
    shutil.copy(mcp_server.__file__, tmp_path / "server.py")
    (tmp_path / ".env").write_text('# Keys\r\nexport WORD="a ${B} $C"\r\nKEY=old\r\n', encoding="utf-8-sig")
    (file := tmp_path / ".vscode/mcp.json").parent.mkdir()
    file.write_text(
        """{
        // The shop
        "servers": {"counter": {
            "type": "stdio", "command": PYTHON, "args": ["${workspaceFolder}${/}server.py", "http://a/*b*/",],
            "envFile": "${workspaceFolder}/.env", "env": {"KEY": "$SHOP_KEY"}, /* It wins. */
        }},
    }""".replace("PYTHON", json.dumps(sys.executable))
    )
    with counting(file) as env:
        seen = about(env.episode("1"))
        assert "${B}" not in str(env.suites[0].backend.definition())
    assert (seen["env"]["WORD"], seen["env"]["KEY"], seen["args"]) == ("a ${B} $C", "given", ["http://a/*b*/"])


def test_a_server_gets_only_the_variables_that_it_is_given(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("SHOP_KEY", "given")
    server = SERVER | {"env": {"KEY": "${SHOP_KEY}", "PORT": 80, "MODE": "${NO_SUCH_VARIABLE:-plain}"}}
    with counting({"counter": server}) as env:
        seen = about(env.episode("1"))["env"]
        assert "given" not in str(env.suites[0].backend.definition())
    basics = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}
    assert {name: seen[name] for name in seen.keys() - basics} == {"KEY": "given", "PORT": "80", "MODE": "plain"}


@pytest.mark.parametrize(("at_start", "totals"), [(True, ["4", "6"]), (False, ["1", "1"])])
def test_a_tasks_files_are_there_before_its_server_unless_the_user_says_that_they_need_not_be(
    at_start, totals, tmp_path
):
    tasks = []
    for start in (3, 5):
        (tmp_path / str(start)).write_text(str(start))
        tasks.append(Task(id=str(start), prompt="Go.", files=[{"src": tmp_path / str(start), "dest": "start.txt"}]))
    server = SERVER | {"args": [*SERVER["args"], "${workspace}/db"]}
    with counting({"counter": server}, tasks, reads_files_at_start=at_start) as env:
        episodes = [env.episode(task.id) for task in tasks]
        assert [each.call("add", amount=1) for each in episodes] == totals
        assert [each.call("read", path="/workspace/start.txt") for each in episodes] == ["3", "5"]
        assert (about(episodes[0])["cwd"], about(episodes[0])["args"]) == ("/workspace", ["/workspace/db"])


def test_a_shared_server_is_started_once_and_again_after_its_death():
    with counting({"own": SERVER, "common": SERVER}, shared=["common"], score=lambda world, reply: 1) as env:
        first, second = env.episode("1"), env.episode("1")
        assert [each.call(f"{name}_add", amount=1) for name in ("own", "common") for each in (first, second)] == list(
            "1112"
        )
        first.call("common_crash")
        assert first.result().fault.cause == "connection_lost"
        assert env.episode("1").call("common_add", amount=1) == "1"
    assert not servers_running()


def test_access_rules_bind_the_model_and_not_the_score():
    async def score(world, reply):
        return (await world.data("total"))["total"] + (world.workspace / "note").exists()

    def setup(world):
        world.call("add", amount=5)
        (world.workspace / "note").touch()

    rules = [{"role": "*", "action": "disable", "tools": "*"}, {"role": "adder", "action": "enable", "tools": "add"}]
    with counting(tasks=[Task(id="t", prompt="Go.", role="adder", access=rules)], score=score, setup=setup) as env:
        assert names(env) == ["add"]
        episode = env.episode("t")
        assert episode.call("total").startswith("Error: There is no tool")
        assert episode.result().reward == 6


def test_a_model_that_makes_the_scores_call_fail_earns_0():
    with counting(score=lambda world, reply: world.call("add", amount=0) and 1) as env:
        episode = env.episode("1")
        episode.call("add", amount=-3)
        with pytest.warns(UserWarning, match="mend `score`"):
            assert (episode.result().reward, episode.result().metrics) == (0, {"score_call_failed": 1})


@pytest.mark.filterwarnings("ignore:A call that `score` made")
def test_data_that_the_model_has_spoilt_earns_0(tmp_path):
    (tmp_path / "a.json").write_text("{")
    with counting(baseline=tmp_path, score=lambda world, reply: world.data("read", path="a.json")) as env:
        outcome = env.episode("1").result()
    assert (outcome.reward, "is not JSON" in outcome.reason) == (0, True)


def test_a_score_that_misnames_an_argument_stops_the_run():
    env = counting(score=lambda world, reply: world.call("add", amuont=0))
    with env, pytest.raises(SetupError, match="needs the argument 'amount'"):
        env.episode("1").result()


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ("(?i)rate limit", "No table Rate Limit"),
        ("upstream.*", "No table\nupstream"),
        ("can't reach", "No table can't reach"),
    ],
)
def test_the_model_cannot_write_the_words_of_a_fault(faults, message):
    with counting(faults=faults) as env:
        episode = env.episode("1")
        assert episode.call("refuse", code=1, message=message) == f"Error: {message}"
        assert episode.result().reward == 0


def test_only_a_path_for_a_server_in_the_workspace_is_made_real():
    arguments = {"content": "/workspace/a", "repo_path": "/workspace", "edits": [{"paths": ["/workspace/a"]}]}
    servers = {
        "own": SERVER,
        "common": SERVER,
        "boxed": SERVER | {"args": [*SERVER["args"], "${workspace}:/workspace"]},
    }
    folders = []
    options = {"shared": ["common"], "setup": lambda world: folders.append(world.workspace)}
    with counting(servers, score=lambda world, reply: 1, **options) as env:
        episode = env.episode("1")
        got = {name: json.loads(episode.call(f"{name}_give", **arguments).replace("|", "/")) for name in servers}
    real = arguments | {"repo_path": str(folders[0]), "edits": [{"paths": [f"{folders[0]}/a"]}]}
    assert got == {"own": real, "common": arguments, "boxed": arguments}


@pytest.mark.parametrize(
    "settings",
    [
        {"args": [*SERVER["args"], "--db=/srv/shop.db"]},
        {"cwd": "/"},
        {"args": [*SERVER["args"], "/${workspace_name:-a}"]},
    ],
)
def test_a_path_that_all_episodes_share_is_named(settings):
    with pytest.warns(UserWarning, match="Every episode's server 'counter' uses /"):
        counting({"counter": SERVER | settings}).close()


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    """A server that reads this file answers nothing else until it has been written."""
    monkeypatch.setattr("agentenv_trl.backends.mcp.connection._PING_SECONDS", 1)
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


def test_a_shared_server_that_is_busy_is_not_taken_for_dead(pipe):
    with counting(shared=True) as env:
        first = env.suites[0].start(env.tasks["1"])
        reading = first.call("read", {"path": str(pipe)})
        with pipe.open("w") as file:
            env.suites[0].start(env.tasks["1"]).opened.result()
            file.write("at last")
        assert reading.result() == "at last"


@pytest.mark.filterwarnings("ignore:A call that `score` made")
def test_a_server_that_the_model_has_blocked_is_not_waited_for(pipe):
    with counting(tool_timeout=3, timeout_is_mistake=True) as env:
        episode = env.episode("1")
        episode.call("read", path=str(pipe))
        assert "still busy" in episode.call("total")
        assert episode.result().reward == 0


def test_over_http_each_episode_has_a_session_and_an_outage_is_a_fault(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "given")
    with mcp_server.over_http() as server:
        settings = {"type": "http", "url": server.url, "headers": {"Authorization": "Bearer ${SHOP_KEY}"}}
        with counting({"counter": settings}, start_ahead=False) as env:
            first, second = env.episode("1"), env.episode("1")
            assert [each.call("add", amount=1) for each in (first, second)] == ["1", "1"]
            assert first.call("refuse", code=-32603) == "Error: Refused."
            for server.status in (400, 413, 422):
                assert first.call("total") == f"Error: HTTP status {server.status}."
            server.status = 200
            assert first.result().reward == 1
            for server.status in (429, 500, 503):
                (unlucky := env.episode("1")).call("add", amount=1)
                assert unlucky.result().fault.cause == "server_error"
        assert (server.keys, len(server.sessions)) == ({"Bearer given"}, 0)
    with pytest.raises(SetupError, match="Cannot start"):
        counting({"counter": settings})


def adding(world, rng):
    yield "add", {"amount": world.task.config["target"]}


def test_a_clients_file_is_a_source_for_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(mcp_server.__file__, tmp_path / "server.py")
    servers = {
        "counter": {"command": sys.executable, "args": ["server.py"], "autoApprove": []},
        "off": {"disabled": True},
    }
    (tmp_path / "mcp.json").write_text(
        json.dumps({"theme": "dark", "mcpServers": servers}, indent=1), encoding="utf-16"
    )
    rules = [{"role": "*", "action": "disable", "tools": ["crash", "hang", "about", "read", "refuse"]}]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(task.model_dump() | {"access": rules}) for task in TASKS))
    with AgentEnv.open("mcp:mcp.json", "t.jsonl", score=reached, expert=adding) as env:
        assert check(env).ok
        assert evaluate(env, policy="expert", progress=False).summary.solve_rate.value == 1
    with pytest.raises(SystemExit) as exit_:
        cli.main(["check", "mcp:mcp.json", "--tasks", "t.jsonl", "--quick", "-o", f"score={__name__}:reached"])
    assert exit_.value.code == 0


@pytest.mark.parametrize(
    ("servers", "options", "message"),
    [
        ({"command": "x"}, {}, "gives each server a name"),
        ({"a": {"args": []}}, {}, "either a `command` or a `url`"),
        ({"a": {"command": "x", "args": "-v"}}, {}, "a wrong `args`"),
        ({"a": {"type": "sse", "url": "http://127.0.0.1/sse"}}, {}, "streamable HTTP"),
        ({"a": {"command": "no-such-command"}}, {}, "There is no command 'no-such-command'"),
        ({"a": {"command": sys.executable, "args": ["-c", "exit('no licence')"]}}, {}, "no licence"),
        (
            {"a": {"command": sys.executable, "args": ["-c", "input(); input()"]}},
            {"reset_timeout": 0.5},
            "within 0.5 s",
        ),
        ({"a": SERVER | {"env": {"KEY": "${NO_SUCH_VARIABLE}"}}}, {}, "not set"),
        ({"a": SERVER | {"cwd": "${workspace}"}}, {"shared": True}, "cannot be `shared`"),
        (None, {"shared": ["count"]}, "Did you mean 'counter'"),
        (None, {"score": None}, "Give a function"),
        (None, {"score": lambda world: 1}, r"score\(world, reply\)"),
        (os.devnull + ".json", {}, "no such file"),
    ],
)
def test_bad_input_is_refused_with_its_fix(servers, options, message):
    with pytest.raises(SetupError, match=message):
        counting(servers, **options)


@pytest.mark.parametrize("content", ["", "\n", "[]"])
def test_an_empty_file_is_said_to_hold_no_servers(content, tmp_path):
    (tmp_path / "mcp.json").write_text(content)
    with pytest.raises(SetupError, match="holds no servers"):
        counting(tmp_path / "mcp.json")


def test_the_model_cannot_stop_the_run_by_leaving_out_an_argument_that_only_the_server_can_check(monkeypatch):
    monkeypatch.setitem(mcp_server.NUMBER, "$ref", "#/$defs/missing")
    monkeypatch.setattr(mcp_server.Counter, "call", lambda *_: mcp_server.text("No amount.") | {"isError": True})
    with mcp_server.over_http() as server, counting({"counter": {"url": server.url}}, score=lambda *_: 0) as env:
        episode = env.episode("1")
        assert (episode.call("add"), episode.result().reward) == ("Error: No amount.", 0)
