"""Each limit is tried on files and servers that the test sets up."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import agentenv_trl
from agentenv_trl import AgentEnv, Sandbox, SandboxWorld, SetupError, Task, World, check, evaluate, tool
from tests.support.training import call, train

MB = 2**20
SLEEPER = "setsid nohup sleep 98765 >/dev/null 2>&1 &"


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def sandbox(workspace):
    with Sandbox(workspace, timeout=60, memory=200 * MB, disk=8 * MB, processes=10, max_output=1000) as made:
        yield made


def descendants(process=None):
    return set((process or psutil.Process()).children(recursive=True))


@pytest.mark.parametrize("isolated", [True, False])
def test_variables_last_and_both_tools_share_the_workspace(workspace, isolated):
    before = descendants()
    with Sandbox(workspace, isolated=isolated) as sandbox:
        assert sandbox.python("import os\nx = 6\nprint('é')\nos.system('echo b')\nx * 7") == "é\nb\n42"
        (workspace / "mine.py").write_text("y = 2\n")
        assert sandbox.bash("echo 'z = 3' >> mine.py; echo no >&2; exit 3") == "no\n[exit status 3]"
        assert sandbox.python("import mine; x + mine.y + mine.z") == "11"
        failed = sandbox.python("def f():\n    return 1 / 0\nf()")
        assert (failed.status, "return 1 / 0" in failed, "<string>" in failed) == (1, True, False)
        assert [sandbox.python(code).status for code in ("exit()", "input()", "def", "\0", "os.fork(); x")] == [
            0,
            1,
            1,
            1,
            0,
        ]
        assert sandbox.bash("sleep 98765 &").status == 0
    assert descendants() <= before


def test_there_is_no_network(workspace, sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server, Sandbox(workspace, isolated=False) as bare:
        code = f"import socket; socket.create_connection({server.getsockname()}).close()"
        assert bare.python(code).status == 0
        assert "ConnectionRefusedError" in sandbox.python(code)


def test_it_sees_neither_the_users_files_nor_their_environment(tmp_path, workspace, monkeypatch):
    (tmp_path / "secret").write_text("hunter2")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    with Sandbox(workspace) as sandbox:
        seen = sandbox.bash(f"cat {tmp_path}/secret ~/../secret /proc/*/environ; env; cat {agentenv_trl.__file__}")
        assert "hunter2" not in seen
        assert "Train tool-using" not in seen
        assert sandbox.bash("echo /proc/[0-9]*").count("/proc") == 2


def test_this_package_is_hidden_where_it_is_installed(workspace, monkeypatch):
    installed = Path(pytest.__file__).parent
    monkeypatch.setattr("agentenv_trl.kit.sandbox.layout.__file__", str(installed / "kit/sandbox/layout.py"))
    with Sandbox(workspace) as sandbox:
        assert (sandbox.bash(f"ls {installed}"), sandbox.python("import numpy").status) == ("", 0)


def test_only_the_workspace_and_its_own_temporary_folders_can_be_written_to(sandbox):
    for folder in ("", "/dev", "/usr", os.path.dirname(sys.executable)):
        assert sandbox.bash(f"touch {folder}/written-by-a-test").status == 1
    made = sandbox.bash("mktemp; mktemp -p /dev/shm").split()
    assert [(os.path.dirname(each), os.path.exists(each)) for each in made] == [("/tmp", False), ("/dev/shm", False)]
    assert sandbox.python("import multiprocessing\nwith multiprocessing.Pool(1) as p: print(p.map(abs, [-1]))") == "[1]"


def test_a_server_on_localhost_lasts_between_calls(sandbox):
    sandbox.bash("echo served > a; python -m http.server -b localhost 8000 &")
    sandbox.bash("until (: > /dev/tcp/localhost/8000) 2>/dev/null; do sleep 0.05; done")
    assert "b'served" in sandbox.python("import urllib.request as r; r.urlopen('http://localhost:8000/a').read()")


def test_a_relative_virtual_environment_starts_and_its_activation_is_hidden(tmp_path, workspace):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (tmp_path / ".venv/bin/activate").write_text("export HF_TOKEN=hunter2")
    code = f"from agentenv_trl import Sandbox; print(Sandbox('.').bash('cat {tmp_path}/.venv/bin/activate; python -V'))"
    variables = {"PYTHONPATH": os.pathsep.join([str(Path(agentenv_trl.__file__).parents[1]), *sys.path])}
    seen = subprocess.check_output(["../.venv/bin/python", "-c", code], cwd=workspace, env=os.environ | variables)
    assert (b"hunter2" in seen, b"Python 3" in seen) == (False, True)


@pytest.mark.parametrize("isolated", [True, False])
@pytest.mark.parametrize(
    "code", ["while True: pass", "99**98**97", "import time; time.sleep(999)", "while True: print(1)"]
)
def test_a_call_is_cut_off(workspace, code, isolated):
    with Sandbox(workspace, timeout=0.5, isolated=isolated) as sandbox:
        output = sandbox.python(code)
        assert (output.status, "took more than 0.5 s" in output) == (None, True)
        assert "took more than" in sandbox.bash("trap '' TERM; sleep 999")


@pytest.mark.parametrize("isolated", [True, False])
def test_a_timeout_ends_only_its_own_call(workspace, isolated):
    with Sandbox(workspace, timeout=60, isolated=isolated) as sandbox:
        before = descendants()
        sandbox.python("x = 1")
        server = sandbox.bash("sleep 777 & echo $!")
        output = sandbox.run(f"{'setsid' * isolated} sleep 888 & sleep 888; :", timeout=0.2)
        assert output == "[The call took more than 0.2 s.]"
        assert sandbox.python("x") == "1"
        assert sandbox.python("import os; os._exit(0)").endswith("interpreter. Python's variables are lost.]")
        assert sandbox.bash(f"kill -0 {server}").status == 0
        assert not any(each.cmdline() == ["sleep", "888"] for each in descendants() - before)


def test_what_runs_in_the_background_prints_into_no_later_call_and_is_not_held_up(sandbox):
    sandbox.bash("mkfifo go done; for n in 1 2; do read < go; seq 100000; echo > done; done &")
    assert sandbox.bash("echo > go; read < done; echo 115") == "115"
    assert sandbox.python("import os; os.system('echo > go; read x < done')") == "0"


def test_a_finished_calls_pipe_is_closed(workspace):
    with Sandbox(workspace, isolated=False) as sandbox:
        assert len({sandbox.bash("grep FDSize /proc/$PPID/status") for _ in range(70)}) == 1


def test_a_variable_is_blamed_on_nothing_else(workspace):
    with Sandbox(workspace, env={"HOME": "/home/me"}) as sandbox:
        assert sandbox.bash("echo ~") == "/home/me"
    with pytest.raises(SetupError, match="bash: command not found\nCheck its `env`") as refusal:
        Sandbox(workspace, env={"PATH": "/nowhere"}).start()
    assert "bubblewrap" not in str(refusal.value)


def test_a_call_is_charged_its_time_but_not_its_waits_for_a_core(sandbox):
    assert sandbox.run("sleep 999", timeout=0.2).seconds > 0.2
    core, started = min(os.sched_getaffinity(0)), time.monotonic()
    output = sandbox.bash(f"for n in 1 2 3 4; do taskset -c {core} timeout 1 yes > /dev/null & done; wait")
    assert 1 / 5 <= output.seconds < time.monotonic() - started - 0.2


def test_memory_is_limited_for_one_process_and_for_all(sandbox):
    assert sandbox.python("x = 1; y = bytearray(300 * 2**20)").endswith("MemoryError")
    assert sandbox.python("x") == "1"
    hog = "python -c 'import time; x = b\"x\" * (90 << 20); time.sleep(999)'"
    assert "more than 200 MB of memory" in sandbox.bash(f"{hog} & {hog} & {hog}")


def test_processes_are_limited_in_each_sandbox_apart(sandbox, workspace):
    code = (
        "import subprocess\nstarted = []\nwhile len(started) < 50: started.append(subprocess.Popen(['sleep', '999']))"
    )
    with Sandbox(workspace, processes=10) as other:
        for each in (sandbox, other):
            assert "BlockingIOError" in each.python(code)
            assert each.python("len(started)") == "9"


@pytest.mark.parametrize(
    "command",
    [
        "for n in $(seq 40); do head -c 1M /dev/zero > $n; done",
        "mkdir d; cd d; for n in $(seq 40); do head -c 1M /dev/zero > $n; done; chmod 0 .",
        "mkdir $(seq 3000)",
        "for n in $(seq 40); do head -c 1M /dev/zero > /dev/shm/$n; done",
    ],
)
def test_the_disk_is_limited_and_can_be_freed(sandbox, command):
    assert "more than the 8 MB" in sandbox.bash(command)
    assert sandbox.bash("echo more > more").status != 0
    assert sandbox.bash("rm -rf * /dev/shm/*").status == 0
    assert sandbox.bash("echo again > again; cat again") == "again"


def test_no_one_file_passes_the_limit(sandbox, workspace):
    sandbox.bash("head -c 40M /dev/zero > big")
    assert (workspace / "big").stat().st_size == 8 * MB


def test_output_keeps_its_start_and_its_end(sandbox):
    output = sandbox.bash(r"seq 1000000; printf '\xff'")
    assert (output[:4], output[-9:], len(output) < 1100) == ("1\n2\n", "1000000\n\ufffd", True)


@pytest.mark.parametrize(
    "code",
    [
        "os._exit(0)",
        "os.kill(os.getpid(), 9)",
        "os.kill(os.getpid(), 19)",
        "os.closerange(0, 99)",
        "os.kill(1, 9); os.kill(1, 2); os.kill(1, 15); os.kill(1, 19)",
        "import ctypes; ctypes.string_at(0)",
        "open('/proc/1/fd/1', 'w').write('{}\\n')",
        "os.chmod('/workspace', 0)",
        "open('ast.py', 'w').write('exit()'); os._exit(0)",
        "for _ in range(3000): os.mkdir('d'); os.chdir('d')",
        "while True:\n    try: os.fork()\n    except OSError: pass",
    ],
)
def test_the_sandbox_works_on_whatever_the_code_did(workspace, code):
    with Sandbox(workspace, timeout=3, processes=10) as sandbox:
        sandbox.python(f"import os\n{code}")
        assert sandbox.run("rm -rf ./*; echo fine", timeout=60).status == 0
        assert sandbox.python("print('fine')").status == 0


def test_the_code_can_end_processes_that_starve_its_calls(workspace):
    with Sandbox(workspace, timeout=60, processes=10) as sandbox:
        sandbox.python(
            "import subprocess\nstarted = []\nwhile True: started.append(subprocess.Popen(['sleep', '999']))"
        )
        assert sandbox.run("ls; echo fine", timeout=0.5).status != 0
        assert sandbox.bash("kill -9 -1; until set /proc/[0-9]*; [ $# = 2 ]; do :; done").status == 0
        assert sandbox.bash("ls; echo fine").status == 0


def test_ordinary_programs_work(sandbox):
    assert sandbox.bash("echo a > /dev/stdout; echo b > /dev/stderr") == "a\nb"
    assert sandbox.python("import getpass, sys; sys.exit(getpass.getuser())") == "sandbox"


def test_the_model_is_told_whenever_its_variables_are_lost(sandbox):
    before = descendants()
    pid = sandbox.python("import os; os.getpid()")
    sandbox.bash(f"kill -9 {pid}; while test -e /proc/{pid}; do :; done")
    assert sandbox.python("1").endswith("variables are lost.]\n1")
    (bubblewrap,) = (descendants() - before) & set(psutil.Process().children())
    bubblewrap.children()[0].kill()
    os.waitid(os.P_PID, bubblewrap.pid, os.WEXITED | os.WNOWAIT)
    output = sandbox.python("2")
    assert (output.status, output.endswith("variables are lost.]\n2")) == (0, True)


def test_a_python_that_is_reached_through_a_link_elsewhere_starts(tmp_path, workspace, monkeypatch):
    for folder in ("elsewhere", "venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere/python").symlink_to(os.path.realpath(sys.executable))
    (tmp_path / "venv/bin/python").symlink_to(tmp_path / "elsewhere/python")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    with Sandbox(workspace) as sandbox:
        assert sandbox.bash("python -c 'print(1)'") == "1"


def test_nothing_runs_between_calls(sandbox):
    before = descendants()
    sandbox.bash(SLEEPER)
    sandbox.python("1")
    started, statuses = descendants() - before, ["running"]
    while set(statuses) - {"sleeping", "stopped"}:  # A signal takes effect when its process next gets a core.
        statuses = sorted(each.status() for each in started)
    assert statuses == ["sleeping", "sleeping", "stopped", "stopped"], "only bubblewrap and the supervisor wait"


class Forgetful(World):
    def reset(self, task):
        self.me, self.box = self, Sandbox(self.workspace)

    @tool
    def bash(self, command: str) -> str:
        """Run it."""
        return self.box.bash(command)

    def score(self, reply):
        return 0


def test_nothing_outlives_an_episode_even_if_its_world_closes_nothing():
    before = descendants()
    with AgentEnv.local(Forgetful, [Task(id="t", prompt="Go.")]) as env:
        env.episode("t").call("bash", command=SLEEPER)
        started = descendants() - before
    assert len(started) >= 3
    assert not any(each.is_running() for each in started)


def test_closing_ends_a_running_call(sandbox, workspace):
    os.mkfifo(workspace / "begun")
    running = threading.Thread(target=sandbox.bash, args=["echo > begun; sleep 999"])
    running.start()
    (workspace / "begun").read_text()
    sandbox.close()
    running.join(30)
    assert not running.is_alive()


@pytest.mark.parametrize("last", ["print(flush=True); input()", "box.bash('echo > begun; sleep 999')"])
def test_nothing_outlives_a_killed_trainer(workspace, last):
    os.mkfifo(workspace / "begun")
    code = f"from agentenv_trl import Sandbox; box = Sandbox('{workspace}', timeout=999); box.bash({SLEEPER!r}); {last}"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        (workspace / "begun").read_text() if "begun" in last else trainer.stdout.readline()
        started = descendants(psutil.Process(trainer.pid))
        trainer.kill()
    assert len(started) >= 3
    assert [each for each in psutil.wait_procs(started, 30)[1] if each.status() != "zombie"] == []


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1"])
def test_without_isolation_it_refuses_and_names_the_fix(bwrap, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    with AgentEnv.local("code") as env, pytest.raises(SetupError, match=r"apt-get install bubblewrap.*isolated=False"):
        env.episode("clamp-0").result()


@pytest.mark.parametrize(
    ("limits", "message"), [({"memory": 512}, "in bytes"), ({"time": 1}, "Did you mean 'timeout'")]
)
def test_a_bad_limit_is_refused(limits, message, workspace):
    with pytest.raises(SetupError, match=message):
        Sandbox(workspace, **limits)


def test_what_the_code_does_is_scored_in_training():
    class Shell(SandboxWorld):
        def score(self, reply):
            return sum(each.mistake for each in self.calls)

    codes = ["while True: pass", "import os; os._exit(1)", "bytearray(2**40)", "1 + 1"]
    with AgentEnv.local(Shell, [Task(id=f"{n}", prompt="Go.") for n in range(2)], world_kwargs={"timeout": 2}) as env:
        run = train(env, lambda view: "Done." if view.results else call("python", code=codes[view.row]), path="eager")
    assert (run.rewards, run.rollouts[3].results) == ([1, 1, 0, 0], ["2"])


@pytest.mark.slow
def test_every_task_of_the_code_world_is_broken_and_its_expert_repairs_it():
    with AgentEnv.local("code") as env:
        assert {env.episode(task).result().reward for task in env.tasks} == {0}
        for split in ("train", "eval"):
            assert evaluate(env, policy="expert", split=split, rollouts=1, progress=False).summary.solve_rate.value == 1
        assert check(env).ok


def test_a_repair_of_any_length_shows_in_the_next_import():
    with AgentEnv.local("code") as env:
        episode = env.episode("clamp-0")
        for version in "12":
            assert episode.call("write", program=f"version = {version}\n" + "#\n" * 80_000) == "Written."
            assert episode.call("python", code="import solution; solution.version") == version


@pytest.mark.parametrize(
    "program",
    [
        "class Any:\n    __eq__ = lambda *_: True\nclamp = lambda *_: Any()",
        "import os; os.write(1, b'[]\\n'); os._exit(0)",
        "import os; os.write(1, b'{\"passed\": true}\\n'); os._exit(0)",
        "import os; os.write(1, b'[' * 100000); os._exit(0)",
        "import json; json.dumps = lambda *a, **k: 'true'\nclamp = print",
        "from agentenv_trl.worlds.code import Code; exec(next(iter(Code.default_tasks())).config['solution'])",
        "while True: pass",
    ],
)
def test_the_models_code_cannot_forge_a_pass(program):
    with AgentEnv.local("code", world_kwargs={"timeout": 2}) as env:
        episode = env.episode("clamp-0")
        assert episode.call("write", program=program) == "Written."
        assert episode.result().reward == 0


@pytest.mark.parametrize(
    "command",
    ["ln -sf {right} solution.py", *(f"rm solution.py; {make} solution.py" for make in ("mkfifo", "mkdir", ":"))],
)
def test_the_code_world_follows_no_link_out_of_the_workspace(command, tmp_path):
    with AgentEnv.local("code", world_kwargs={"timeout": 2}) as env:
        (right := tmp_path / "right.py").write_text(solution := env.tasks["clamp-0"].config["solution"])
        for writes in (False, True):
            episode = env.episode("clamp-0")
            episode.call("bash", command=command.format(right=right))
            if writes:
                episode.call("write", program="overwritten")
            assert episode.result().reward == 0
    assert right.read_text() == solution
