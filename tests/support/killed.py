"""A script that is killed in the middle of an episode."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

WAIT = 60

_KILLED = """
import json, os, signal, sys
from agentenv_trl import AgentEnv, Task, World

class Locked(World):
    def observe(self):
        (self.workspace / "locked" / "inner").mkdir(parents=True)
        (self.workspace / "locked").chmod(0)
        (self.workspace / "door").symlink_to(self.task.config["outside"])
        return str(self.workspace)

    def score(self, reply):
        return 0

env = AgentEnv.local(Locked, [Task(id="t", prompt="", config={"outside": os.getcwd()})], **json.loads(sys.argv[1]))
with open("workspace.txt", "w") as file:
    file.write(env.episode("t").next_turn().prompt)
os.kill(os.getpid(), signal.SIGKILL)
"""


def workspace_of_a_killed_process(folder, **options):
    """Run a script in `folder` that is killed in mid-episode. Returns once all that it left to clean up has ended."""
    loopback = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-c", _KILLED, json.dumps(options)]
    assert subprocess.run(command, cwd=folder, env=loopback, timeout=3 * WAIT).returncode == -signal.SIGKILL
    workspace = Path((folder / "workspace.txt").read_text())
    wait_for_janitors(workspace)
    return workspace


def wait_for_janitors(workspace):
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if words[-2:-1] == ["agentenv-janitor"] and str(workspace).startswith(os.path.realpath(words[-1])):
            assert has_ended(process)


def has_ended(process):
    """Wait for the end of a process, or of the one with this id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        for _ in range(WAIT):  # an orphan stays a zombie where nothing reaps it, and `wait` would not return
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
        return False
    return True
