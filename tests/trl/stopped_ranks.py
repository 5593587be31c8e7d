"""Run by `test_saving.py` on each of two processes. A signal reaches the second alone."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from accelerate import PartialState

from agentenv_trl.core import shutdown
from agentenv_trl.trl.checkpoints import last_whole_checkpoint
from tests.support.cpu_cards import take_cpus_for_cards
from tests.support.stopping import Training, checkpoints, sending
from tests.support.worlds import WAIT


def main(folder, sharding):
    config = {"ranks": 2, "use_cpu": False} | ({"fsdp": True} if sharding == "fsdp" else {})
    with Training(folder / "whole", **config) as training:
        expected = training.train()
    with Training(folder / "cut", **config) as training:
        action = sending(signal.SIGTERM) if PartialState().process_index == 1 else lambda: None
        if sharding == "fsdp":  # Each turn is a collective call, so the ranks stop before the next.
            training.on_score = lambda: training.trainer.state.global_step == 3 and training.ended.wait()
            samplers = training.trainer._open_sampler

            def open_sampler(rollouts):
                if training.trainer.state.global_step == 3:
                    action()
                return samplers(rollouts)

            training.trainer._open_sampler = open_sampler
        else:  # A rollout hangs on each rank, so the first cannot learn of the signal from a collective call.
            training.at("rollout", 3, action)
        with pytest.raises(SystemExit, match="143"):
            training.train()
    assert checkpoints(folder / "cut") == [3]
    with Training(folder / "cut", **config) as training:
        torch.testing.assert_close(training.train(resume_from_checkpoint=True), expected, atol=0, rtol=0)


def ctrl_c_while_learning(folder):
    """The first rank hears of it from a collective call. A real save lasts until the relay has heard of it too."""
    with Training(folder, ranks=2, use_cpu=False) as training:
        save = training.trainer.save_model

        def save_slowly(*arguments, **keywords):
            for thread in threading.enumerate():
                if thread.name == "agentenv-relay":
                    thread.join()
            save(*arguments, **keywords)

        training.trainer.save_model = save_slowly
        if not PartialState().is_main_process:
            training.at("on_substep_end", 1, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            training.train()
    assert last_whole_checkpoint(folder) == str(folder / "checkpoint-1")


def lost_output(folder):
    """The first rank's output fails before it hears of the signal."""
    reader, writer = os.pipe()
    with Training(folder, ranks=2, use_cpu=False) as training, open(writer, "w", buffering=1) as output:
        action = (lambda: os.close(reader)) if PartialState().is_main_process else sending(signal.SIGINT)
        training.at("on_pre_optimizer_step", 1, action)
        with pytest.raises(KeyboardInterrupt), contextlib.redirect_stdout(output):
            training.train()
    assert last_whole_checkpoint(folder) == str(folder / "checkpoint-2")


if __name__ == "__main__":
    take_cpus_for_cards()
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP would be given the numbers of cards.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ctrl_c_while_learning(Path(sys.argv[1], "ctrl_c"))
    shutdown._ECHO_SECONDS = WAIT  # On a loaded machine the relay may take longer than a second.
    lost_output(Path(sys.argv[1], "lost_output"))
    for sharding in sys.argv[2:]:
        main(Path(sys.argv[1], sharding), sharding)
