import signal
import subprocess
import sys

import pytest

from tests.support.recipes import ROOT
from tests.support.worlds import WAIT

PROGRAM = """
import os, signal, sys, threading
from tests.support.training import call, make_trainer
from tests.support.worlds import Probe, probe_env

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell starts it ignored
everyone = threading.Barrier(4, action=lambda: os.write(1, b"all hang\\n"))

class Stuck(Probe):
    def echo(self, text: str) -> str:
        everyone.wait()
        threading.Event().wait()

    def close(self):
        os.write(1, b"closed\\n")

make_trainer(probe_env(world=Stuck), [call("echo", text="")], sys.argv[1]).train()
"""


@pytest.mark.parametrize(("trainer", "ending"), [("ours", signal.SIGINT), ("trl", signal.SIGTERM)])
@pytest.mark.slow
def test_a_signal_in_mid_step_tears_every_episode_down_and_exits(trainer, ending):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, trainer], stdout=subprocess.PIPE, text=True, cwd=ROOT) as run:
        assert run.stdout.readline() == "all hang\n"
        run.send_signal(ending)
        assert run.communicate(timeout=WAIT)[0] == "closed\n" * 4
    assert run.returncode != 0
