"""Run by `test_saving.py` on each of two processes. A signal reaches the second alone."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from accelerate import PartialState

from tests.support.cpu_cards import take_cpus_for_cards
from tests.support.stopping import Training, checkpoints, sending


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


if __name__ == "__main__":
    take_cpus_for_cards()
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP would be given the numbers of cards.
    for sharding in sys.argv[2:]:
        main(Path(sys.argv[1], sharding), sharding)
