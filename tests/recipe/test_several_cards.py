"""A machine with two GPUs, as far as a CPU can stand for one: a process for each, one card alone, and sharding."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from agentenv_trl.recipe.cards import processes_wanted
from tests.support.ranks import run_two_ranks
from tests.support.recipes import SMALL, run_recipe
from tests.support.training import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux trains on several GPUs")

TWO_CARDS = """
import torch
from agentenv_trl.cli import main

torch.cuda.device_count = lambda: 2
main()
"""
RANKS_THAT_WAIT = """
import os, signal, sys

if "RANK" not in os.environ:
    from agentenv_trl.recipe.cards import start_again

    sys.modules[start_again.__module__]._GRACE_SECONDS = 0.5
    sys.exit(start_again(2, uses_server=False))
if sys.argv[1:] == ["a rank fails, and the other is stuck"]:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
os.write(1, b"waiting\\n")
while True:
    signal.pause()
"""


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.slow
def test_the_train_command_starts_a_process_for_each_card(tmp_path):
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_cpu"]
    command = [sys.executable, "-c", TWO_CARDS, "train", "wordle", *flags]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.startswith("Training on 2 GPUs") and printed.count("Report: ") == 1
    summary = json.loads((tmp_path / "outputs/train/summary.json").read_text())
    assert (summary["steps"], summary["rollouts_per_step"], summary["after"]["games"]) == (2, 16, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("a rank fails", 3),
        ("a rank fails, and the other is stuck", 3),
        ("the command is stopped", 128 + signal.SIGTERM),
    ],
)
def test_the_ranks_meet_on_loopback_and_end_together(ending, code):
    with subprocess.Popen(
        [sys.executable, "-c", RANKS_THAT_WAIT, ending], stdout=subprocess.PIPE, text=True
    ) as command:
        try:
            assert [command.stdout.readline() for _ in range(3)][1:] == ["waiting\n"] * 2
            parent = psutil.Process(command.pid)
            ranks = parent.children()
            assert {each.laddr.ip for each in parent.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
            os.kill(ranks[1].pid, signal.SIGUSR1) if code == 3 else command.terminate()
            assert command.wait() == code
        finally:
            command.terminate()
    assert [rank.is_running() for rank in ranks] == [False, False]


@pytest.mark.parametrize(
    ("given", "variable", "processes"),
    [
        ({}, "UNRELATED", 2),
        ({"use_cpu": True}, "UNRELATED", 1),
        ({"model_init_kwargs": {"device_map": "auto"}}, "UNRELATED", 1),
        ({}, "LOCAL_RANK", 1),
        ({}, "ACCELERATE_USE_CPU", 1),
    ],
)
def test_a_launcher_or_a_setting_that_says_where_to_train_is_obeyed(two_cards, monkeypatch, given, variable, processes):
    monkeypatch.setenv(variable, "0")
    assert processes_wanted(given) == processes


@pytest.mark.slow
def test_a_script_that_was_not_launched_trains_on_one_card_and_says_how_to_use_both(two_cards, tmp_path, capsys):
    run_recipe("grpo_wordle", output_dir=tmp_path, use_cpu=False)
    assert "Training on one of 2 GPUs. To use all, run `agentenv-trl train`" in capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["rollouts_per_step"]) == (2, 8)


# FSDP comes first, since transformers refuses it in a process that has used DeepSpeed.
SHARDINGS = ["fsdp-all", "fsdp-lora", "zero1-lora", "zero2-all", "zero3-all", "zero3-lora"]
CAN_RUN = [case for case in SHARDINGS if "fsdp" in case or importlib.util.find_spec("deepspeed")]


@pytest.fixture(scope="module")
def sharded_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for part in (tiny_tokenizer(), tiny_model(tiny_tokenizer())):
        part.save_pretrained(folder / "tiny")
    run_two_ranks("tests.recipe.sharded", folder, *CAN_RUN)
    return folder


@pytest.mark.slow
@pytest.mark.sharded
@pytest.mark.parametrize("case", SHARDINGS)
def test_a_sharded_run_evaluates_warms_up_trains_resumes_and_saves_a_whole_model(sharded_runs, case):
    if case not in CAN_RUN:
        pytest.skip("needs DeepSpeed")
    folder, file = sharded_runs / case, "adapter_model.safetensors" if "lora" in case else "model.safetensors"
    wrappers = json.loads((folder / "wrappers.json").read_text())
    assert [each.startswith("FSDP" if "fsdp" in case else "DeepSpeed") for each in wrappers] == [True] * 3
    assert {"base", "before", "after"} <= json.loads((folder / "summary.json").read_text()).keys()
    warm, trained = load_file(folder / "warm_start" / file), load_file(folder / file)
    matrices = [name for name, weight in warm.items() if weight.dim() == 2]
    assert matrices and warm.keys() == trained.keys()
    for name in matrices:
        assert warm[name].any()
        torch.testing.assert_close(trained[name], 0.9**2 * warm[name], atol=0, rtol=1e-4)
