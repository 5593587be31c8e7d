"""Every command takes an A2E host as `a2e:URL`."""

import io
import json

import pytest

from agentenv_trl import AgentEnv, SetupError, cli
from tests.support.a2e_host import Host

ACTIONS = '''
def add(amount: int) -> None:
    """Add to the counter."""


def score(played):
    return played.state["count"] / 10
'''
FLAGS = ["--tasks", "tasks.jsonl", "-o", "actions=moves.py:add", "-o", "host_tools=false"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moves.py").write_text(ACTIONS)
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"id": "t", "prompt": "Count to 3."}))
    with Host() as host:
        yield host


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(list(arguments))
    return stop.value.code


def test_check_eval_and_play(host, monkeypatch):
    assert run("check", f"a2e:{host.url}", "--quick", *FLAGS) == 0
    assert run("eval", f"a2e:{host.url}", "--policy", "random", *FLAGS) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("add 3\n/quit\n"))
    assert run("play", f"a2e:{host.url}", *FLAGS) == 0
    assert host.sent("env/step/req")[-1]["action"]["payload"] == {"amount": 3}


def test_serve(host):
    pytest.importorskip("openenv")
    from agentenv_trl import serving

    options = {"actions": "moves.py:add", "score": "moves.py:score", "mistakes": "runtime_error, timeout"}
    with (
        serving(f"a2e:{host.url}", tasks="tasks.jsonl", **options) as url,
        AgentEnv.open(url) as env,
        env.episode("t") as game,
    ):
        game.call("add", amount=2)
        assert game.result().reward == 0.2


@pytest.mark.parametrize(
    ("tasks", "actions", "words"),
    [
        (None, "moves.py:add", "--tasks FILE"),
        ("tasks.jsonl", "add", "file.py:function"),
        ("tasks.jsonl", "moves.py:ad", "Did you mean 'add'"),
        ("tasks.jsonl", "move.py:add", "no file"),
    ],
)
def test_what_is_missing_is_named(host, tasks, actions, words):
    with pytest.raises(SetupError, match=words):
        AgentEnv.open(f"a2e:{host.url}", tasks, actions=actions)


@pytest.mark.parametrize("flags", [FLAGS, FLAGS[:2], []])
def test_a_host_without_the_prefix_is_told_of_it(host, flags, capsys):
    assert run("check", host.url, *flags) == 1
    assert "write a2e:URL" in capsys.readouterr().err
