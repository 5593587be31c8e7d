import contextlib
import os
import signal
import sys

import pytest

from agentenv_trl.core import shutdown
from agentenv_trl.core.shutdown import HeldSignals

pytestmark = pytest.mark.usefixtures("ctrl_c")


def test_a_handler_that_was_installed_while_signals_were_held_works_afterwards():
    with HeldSignals():
        found = signal.signal(signal.SIGINT, lambda number, frame: found(number, frame))
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_the_echo_of_another_ranks_ctrl_c_is_no_second_one(monkeypatch):
    monkeypatch.setattr(shutdown, "_ECHO_SECONDS", 60)
    with pytest.raises(KeyboardInterrupt, match="theirs"), HeldSignals() as signals:
        signals.hold(KeyboardInterrupt("theirs"))
        signal.raise_signal(signal.SIGINT)


def test_output_that_is_lost_without_a_signal_still_raises(monkeypatch):
    monkeypatch.setattr(shutdown, "_ECHO_SECONDS", 0)
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open(writer, "wb", buffering=0) as output,
        contextlib.redirect_stdout(output),
        HeldSignals(),
        pytest.raises(BrokenPipeError),
    ):
        sys.stdout.write(b"text")
