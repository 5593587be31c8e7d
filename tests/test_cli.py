import io
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from agentenv_trl import AgentEnv, cli
from agentenv_trl.inspect.playing import parse_arguments, play
from agentenv_trl.runs.trace_reader import read_traces
from tests.support.training import call, tiny_tokenizer, train
from tests.support.worlds import Counter, counter_tasks

LOUD = '''
from agentenv_trl import Task, World, WorldError, tool

class Loud(World):
    @classmethod
    def default_tasks(cls):
        return [Task(id="a", prompt="[bold]Say[/red] :smile: \\x1b]0;title\\x07")]

    @tool
    def say(self, text: str) -> str:
        """Say it."""
        raise WorldError("[/x] \\x1b[2J" + text, "tool_error")

    def score(self, reply):
        return float(reply == "yes")
'''


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loud.py").write_text(LOUD)

    def run(line, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit_:
            cli.main(line.split())
        return exit_.value.code, *capsys.readouterr()

    return run


def test_check_exits_by_its_findings(command):
    code, out, _ = command("check wordle --quick")
    assert (code, out.splitlines()[-1]) == (0, "10 passed")
    code, out, _ = command("check loud.py:Loud")
    assert code == 1
    assert re.search(r"failed +arguments +say\(.*\[/x\] \\x1b\[2J.*\n +Fix: ", out)
    assert command("check loud.py:Loud --skip arguments")[0] == 0


def test_check_names_the_world_of_each_finding_in_a_mix(command, tmp_path):
    mix = 'env = AgentEnv.mix({"noise": AgentEnv.local(Loud), "words": AgentEnv.local("wordle")})'
    (tmp_path / "both.py").write_text(f"{LOUD}\nfrom agentenv_trl import AgentEnv\n{mix}\n")
    out = command("check both.py:env --quick")[1]
    assert re.findall(r"passed +schemas +(\w+): ", out) == ["noise", "words"]


def test_play_shows_the_game_and_its_score(command, tmp_path):
    with AgentEnv.local("wordle") as env:
        task = env.tasks["eval-3"]
    typed = f"guess abc\n\nguess {{oops\n/help\nguess word={task.config['secret']}\n"
    code, out, _ = command("play wordle --task eval-3 -o trace_dir=traces", typed)
    assert code == 0
    for text in (task.prompt, '"name": "guess"', "Error: Give five letters.", "not sent", "Reward 0.95, solved"):
        assert text in out
    assert [(trace.phase, len(trace.timings)) for trace in read_traces(tmp_path)] == [("play", 2)]
    assert "Reward 0, not solved, ending: stopped" in command("play wordle")[1]


def test_a_worlds_text_stays_text(command):
    code, out, err = command("play loud.py:Loud", "say hi\n")
    assert code == 1
    assert "[bold]Say[/red] :smile: \\x1b]0;title\\x07" in out
    assert "Unscored: tool_error in say" in out
    assert "\x1b" not in out + err
    assert "Reward 1, solved, ending: reply" in command("play loud.py:Loud", "/reply yes\n")[1]


def test_play_through_a_template_shows_the_prompts_of_training(capsys):
    with AgentEnv.local(Counter, counter_tasks()) as env:
        views = train(env, [call("add", amount=1)], rollouts=2).views
        lines = iter(["add 1", "/quit"])
        capsys.readouterr()
        options = {"model": tiny_tokenizer(), "chat_template_kwargs": {"enable_thinking": False}}
        play(env, read=lambda prompt: next(lines), **options)
    out = capsys.readouterr().out
    assert views[0].text in out
    assert views[-1].text.rpartition("</tool_call><|im_end|>")[2] in out


@pytest.mark.parametrize(
    ("text", "required", "expected"),
    [
        ("SELECT 'a' WHERE x=1", ["sql"], {"sql": "SELECT 'a' WHERE x=1"}),
        ("sql='a b' n=[1,2]", ["sql"], {"sql": "a b", "n": [1, 2]}),
        ("12 12", ["sql", "n"], {"sql": "12", "n": 12}),
        ('{"n": null}', ["sql"], {"n": None}),
    ],
)
def test_typed_arguments(text, required, expected):
    parameters = {"properties": {"sql": {"type": "string"}, "n": {}}, "required": required}
    assert parse_arguments(text, parameters) == expected


def test_eval_and_report(command, tmp_path):
    code, out, _ = command("eval wordle --policy expert --limit 3 --output run")
    assert code == 0
    for text in ("12 rollouts of 3 tasks", "100.0%  33.0% to 100.0%", "pass@4", "equal groups"):
        assert text in out
    assert out.endswith(f"Report: {tmp_path / 'run' / 'report.html'}\n")
    assert command("report .")[:2] == (0, f"{tmp_path / 'report.html'}\n")
    assert command("eval loud.py:Loud --policy random")[0] == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check wordel", "wordle"),
        ("check wordle -o tool_timeout", "NAME=VALUE"),
        ("check wordle -o tool_timout=1", "tool_timeout"),
        ("check gym:CartPole-v1", "gymnasium:ID"),
        ("check mcp:", "mcp:FILE"),
        ("check servers.json --tasks tasks.jsonl -o score=loud.py:score", "write mcp:servers.json"),
        ("check questions.csv.gz", "-o reward=numeric"),
        ("check textarena:Wordle-v0 --tasks tasks.jsonl", "its own tasks"),
        ("check wordle --tasks missing.jsonl", "missing.jsonl"),
        ("play wordle --task 7", "no task '7'"),
        ("eval wordle", "Say who plays"),
        ("eval wordle --policy expert --output loud.py", "Cannot write"),
        ("report missing", "no traces"),
        ("report . --max-megabytes 0", "positive"),
    ],
)
def test_an_error_is_one_message(command, line, words):
    code, out, err = command(line)
    assert (code, out, err.count("Error: ") > 0, "Traceback" in err) == (1, "", True, False)
    assert words in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chek wordle", "Did you mean 'check'"),
        ("check", "SOURCE"),
        ("check wordle sudoku", "'sudoku' belongs to no flag"),
        ("check wordle --chat-template-kwargs [1]", "JSON object"),
        ("eval wordle --api-ke=secret", "Did you mean '--api_key'"),
        ("eval wordle --limit few", "--limit"),
        ("serve wordle --port 70000", "65535"),
    ],
)
def test_a_wrong_command_line_is_one_message(command, line, words):
    code, out, err = command(line)
    assert (code, out, len(err.splitlines()), "secret" in err) == (2, "", 1, False)
    assert words in err


@pytest.mark.parametrize("joint", ["-", "_"])
def test_a_flag_takes_hyphens_and_underscores_alike(command, tmp_path, joint):
    flags = "--max-completion-length=99 --no-stop-at-tool-call --top-p 0.5".replace("-", joint).replace("__", "--")
    assert command(f"eval {flags} wordle --policy expert --limit 1 --output=a-b")[0] == 0
    assert (tmp_path / "a-b/report.html").is_file()


def test_the_spelling_alone_decides_the_kind_of_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("wordle", "Wordle", "mcp:x", "set.json"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "bundle.toml").write_text('world = "catch"')
    for source in ("wordle", "./wordle", Path("wordle"), "Wordle", "./mcp:x", "set.json/", "wordle/bundle.toml"):
        for open_env in (AgentEnv.open, AgentEnv.local):
            with open_env(source) as env:
                assert env.suites[0].name == ("Wordle" if source == "wordle" else "Catch")


def test_serve_takes_its_token_from_the_environment(monkeypatch):
    pytest.importorskip("openenv")
    monkeypatch.setenv("AGENTENV_TOKEN", "open-sesame")
    line = [sys.executable, "-u", "-m", "agentenv_trl", "serve", "catch", "--port", "0", "--max-sessions", "2"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(found[0] for text in process.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+", text)))
            monkeypatch.delenv("AGENTENV_TOKEN")
            with AgentEnv(url, token="open-sesame") as env:
                assert env.episode(next(iter(env.tasks))).result().fault is None
            with pytest.raises(ValueError, match="token"):
                AgentEnv(url)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stdout.read()


HELP_OF_EVERY_COMMAND = """
import contextlib, sys
from agentenv_trl.cli import main

for command in ("", "check", "play", "eval", "compare", "report", "export", "serve"):
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
assert not {"torch", "numpy", "datasets", "trl"} & set(sys.modules)
"""


def test_help_lists_the_sources_and_loads_no_training_library():
    shown = subprocess.run([sys.executable, "-c", HELP_OF_EVERY_COMMAND], check=True, capture_output=True, text=True)
    assert (shown.stdout.count("usage: "), shown.stdout.count("a2e:URL")) == (8, 5)
