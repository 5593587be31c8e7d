"""Nothing outlives a run, however it ends."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.killed import WAIT, has_ended
from tests.support.recipes import ROOT

_BUSY = """
import os, signal, subprocess, sys, threading
from agentenv_trl import AgentEnv, Task, World, tool

signal.signal(signal.SIGINT, signal.default_int_handler)  # A test may be run with these ignored.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# It outlives the end of its input, as a server does that is stuck in a query.
STUBBORN = "import runpy, time; runpy.run_path('tests/support/mcp_server.py', run_name='__main__'); time.sleep(600)"

class Busy(World):
    @tool
    def work(self) -> str:
        '''Work.'''
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("working", flush=True)
        return str(9**9**99)

    def score(self, reply):
        return 0

tasks = [Task(id="t", prompt="")]
world = AgentEnv.local(Busy, tasks, runner="processes")
servers = {"stubborn": {"command": sys.executable, "args": ["-c", STUBBORN], "cwd": os.getcwd()}}
mcp = AgentEnv.mcp(servers, tasks, score=lambda world, reply: 0, start_ahead=False, reset_timeout=60)
assert mcp.episode("t").call("add", amount=1) == "1"
world.episode("t").call("work")
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_workers_their_children_and_mcp_servers_end_with_the_trainer(name):
    pytest.importorskip("mcp")
    with subprocess.Popen([sys.executable, "-c", _BUSY], cwd=ROOT, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout.readline() == "working\n"
        started = psutil.Process(trainer.pid).children(recursive=True)
        trainer.send_signal(getattr(signal, name))
        trainer.wait(WAIT)
    assert len(started) == 4 and all(map(has_ended, started))


_HUNG = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from agentenv_trl import AgentEnv, Task, World, tool
from agentenv_trl.core import shutdown

shutdown._BLOCKED_SECONDS = 0.5
blocked = threading.Event()

class Hung(World):
    @tool(timeout=0.1)
    def in_a_pool(self) -> None:
        '''Hang.'''
        ThreadPoolExecutor().submit(threading.Event().wait).result()

    @tool
    async def on_the_loop(self) -> None:
        '''Hang.'''
        blocked.set()
        threading.Event().wait()

    def score(self, reply):
        return 0

episode = AgentEnv.local(Hung, [Task(id="t", prompt="")]).episode("t")
if sys.argv[1] == "in_a_pool":
    episode.call("in_a_pool")
else:
    threading.Thread(target=episode.call, args=["on_the_loop"], daemon=True).start()
    blocked.wait()
"""


@pytest.mark.parametrize("where", ["in_a_pool", "on_the_loop"])
def test_the_process_exits_although_a_tool_hangs(where):
    assert subprocess.run([sys.executable, "-c", _HUNG, where], cwd=ROOT, timeout=WAIT).returncode == 0
