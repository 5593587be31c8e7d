"""Programs as agents. A served model that the test scripts is the policy."""

import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from agentenv_trl import AgentEnv, Score, SetupError, Task, evaluate
from agentenv_trl.backends.command import CommandBackend, CommandOptions
from agentenv_trl.backends.command.lending import lend
from agentenv_trl.core.deadline import Deadline
from agentenv_trl.core.settings import Settings
from agentenv_trl.kit.sandbox import Sandbox, SandboxWorld
from agentenv_trl.runs.trace_reader import read_traces
from tests.support.chat_server import chat_server
from tests.support.images import base_image  # noqa: F401

PROMPT = "-n $(touch /tmp/no) 'é' {api_key}\nsecond line"
TASKS = [Task(id="t", prompt=PROMPT)]
AGENT = """
import json, os, subprocess, sys, urllib.request
prompt = sys.argv[1] if sys.argv[1:] else sys.stdin.read()
messages = [{"role": "user", "content": prompt}]
while True:
    body = json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    command = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    if command.startswith("exit"):
        print("last words")
        sys.exit(int(command.split()[1]))
    print("running", command, flush=True)
    seen = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    messages += [{"role": "assistant", "content": command}, {"role": "user", "content": seen}]
"""
SLEEP = "sleep 999"
INLINE = ["python", "-c", AGENT]


def has_answer(task, sandbox, reply):
    return Score(sandbox.bash("cat answer") == "42", reason=f"It said {reply}.")


def play(env, *commands):
    """The trace with its texts, and the messages of the last request. At `SLEEP`, the program's time is up."""
    deadlines = []

    def deadline(seconds):
        deadlines.append(Deadline(seconds))
        return deadlines[-1]

    def answer(request):
        if (move := commands[min(len(request["messages"]) // 2, len(commands) - 1)]) == SLEEP:
            deadlines[-1].add(-deadlines[-1].seconds)
        return move

    with env, chat_server(answer) as server, tempfile.TemporaryDirectory() as folder:
        with mock.patch("agentenv_trl.agent.episode.Deadline", deadline):
            evaluate(env, **server.options, rollouts=1, progress=False, output=folder)
        (trace,) = read_traces(folder)
        outcome = SimpleNamespace(**asdict(trace), **asdict(trace.transcript()))
    return outcome, [each["content"] for each in server.requests[-1]["messages"]] if server.requests else []


def command(argv=INLINE, tasks=TASKS, **options):
    return AgentEnv.command(argv, tasks, **{"score": has_answer, "max_fault_rate": None} | options)


@pytest.mark.parametrize("argv", [INLINE, [*INLINE, "{prompt}"]])
def test_the_prompt_arrives_whole_and_the_work_is_scored_whatever_the_status(argv):
    before = psutil.Process().children(recursive=True)
    outcome, said = play(command(argv, env={"MINE": "{model}"}), "echo 42 > answer; ls /tmp/no; echo $MINE", "exit 3")
    assert (outcome.reward, outcome.ending, said[0]) == (1, "finished", PROMPT)
    assert said[2].endswith("No such file or directory\npolicy\n")
    assert (
        outcome.reason.startswith("It said exit 3.\n\npython exited with status 3.") and "last words" in outcome.reason
    )
    assert psutil.Process().children(recursive=True) == before


def test_the_endpoint_is_all_that_it_reaches(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    with chat_server() as other:
        _, said = play(command(), f"bash -c ': > /dev/tcp/127.0.0.1/{other.server_port}'; env", "exit 0")
    assert "Connection refused" in said[2] and "hunter2" not in said[2]
    variables = dict(line.partition("=")[::2] for line in said[2].splitlines())
    assert variables["ANTHROPIC_BASE_URL"] + "/v1" == variables["OPENAI_BASE_URL"]


def test_running_out_of_turns_is_scored():
    outcome, _ = play(command(max_turns=2), "echo 42 > answer")
    assert (outcome.reward, outcome.ending, outcome.crash) == (1, "max_turns", None)


def test_a_program_that_fails_before_its_first_request_is_a_fault_with_its_output():
    outcome, _ = play(command(["sh", "-c", "echo bad flag; exit 2"]))
    assert (outcome.reward, outcome.fault, "bad flag" in outcome.fault_message) == (None, "agent_error", True)


@pytest.mark.parametrize(("move", "cause"), [("tail /dev/zero", "memory"), (SLEEP, "DeadlineError")])
def test_passing_a_limit_is_a_crash_with_the_output_so_far(move, cause):
    outcome, _ = play(command(sandbox={"memory": 100 << 20}, run_timeout=48), "echo 42 > answer", move)
    assert (outcome.reward, outcome.crash, "running echo 42" in outcome.reason) == (0, cause, True)


class Serving(SandboxWorld):
    def score(self, reply):
        running = self.sandbox.bash("cat /proc/[0-9]*/comm").split()
        return self.sandbox.bash("cat answer") == "42" and running.count("tail") == 2 and "sleep" not in running


def test_at_a_tasks_own_time_limit_the_work_and_its_servers_are_scored_as_they_stand():
    backend = CommandBackend(INLINE, Serving, CommandOptions(), Settings(), TASKS, lambda task: 48)
    server = "tail -f /dev/null > /dev/null 2>&1 &"
    outcome, _ = play(AgentEnv._of(backend, TASKS, Settings()), f"echo 42 > answer; {server} setsid {server}", SLEEP)
    assert (outcome.reward, outcome.crash, "was cut off" in outcome.reason) == (1, None, True)


def test_a_library_is_lent_without_the_project_that_it_lies_in(base_image, tmp_path, monkeypatch):  # noqa: F811
    program = shutil.copy(shutil.which("bash"), tmp_path / "agent")
    name, library = re.search(r"(libc\S+) => (\S+)", subprocess.check_output(["ldd", program], text=True)).groups()
    (tmp_path / name).symlink_to(shutil.copy(library, tmp_path / "versioned.so"))
    (tmp_path / ".env").write_text("hunter2")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    lent = lend(program)
    with Sandbox(image=base_image, read_only=lent.files) as sandbox:
        output = sandbox.run(
            [*lent.argv, "-c", f"ls -A /.host{tmp_path}; grep -c -m1 {tmp_path}/{name} /proc/$$/maps; :"]
        )
    assert output.split() == ["agent", name, "1"]


def test_a_program_from_this_machine_runs_in_an_image_without_python_or_libc(base_image, tmp_path):  # noqa: F811
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (next((tmp_path / "venv/lib").glob("*/site-packages")) / "my_agent.py").write_text(f"import ssl\n{AGENT}")
    (program := tmp_path / "venv/bin/my-agent").write_text(f"#!{tmp_path}/venv/bin/python\nimport my_agent\n")
    program.chmod(0o755)
    (tmp_path / "input").write_text("42")
    tasks = [Task(id="t", prompt="Go.", files=[{"src": tmp_path / "input"}])]
    env = command([program], tasks, sandbox={"image": base_image})
    outcome, said = play(
        env, "cp input answer; id -u; command -v python python3; env | grep -c 'PYTHON\\|LD_'", "exit 0"
    )
    assert (outcome.reward, said[2:]) == (1, ["0\n0\n"])


def test_it_survives_pickling():
    assert play(pickle.loads(pickle.dumps(command())), "echo 42 > answer", "exit 0")[0].reward == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"argv": "mini -t {prompt}"}, "as a list"),
        ({"argv": []}, "a list of texts"),
        ({"argv": ["no-such-program"]}, "no program 'no-such-program'"),
        ({"argv": "codex"}, "npm install -g @openai/codex"),
        ({"score": lambda task: 1}, r"score\(task, sandbox, reply\)"),
        ({"sandbox": {"memroy": 1}}, "Did you mean 'memory'"),
        ({"tasks": [Task(id="t", prompt="Go.", turns=["More."])]}, "later turns"),
    ],
)
def test_bad_settings_are_refused(arguments, message, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "codex" else which(name))
    with pytest.raises(SetupError, match=message):
        play(command(**arguments))
