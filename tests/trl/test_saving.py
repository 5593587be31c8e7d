"""Whatever stops training, going on gives the weights of a run that never stopped."""

import contextlib
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from agentenv_trl import SetupError, WorldError
from agentenv_trl.core import shutdown
from agentenv_trl.rollout.health import TooManyFaultsError
from agentenv_trl.trl import saving
from tests.support.disks import room_for
from tests.support.ranks import run_two_ranks
from tests.support.stopping import STEPS, Training, checkpoints, sending

pytestmark = pytest.mark.usefixtures("ctrl_c")


@pytest.fixture(scope="module")
def never_stopped(tmp_path_factory):
    with Training(tmp_path_factory.mktemp("whole")) as training:
        result = training.train()
        assert training.trainer.state.stateful_callbacks["agentenv_trl.adaptive_sampling"]["streaks"]
        assert any(entry.get("grad_norm") for entry in training.trainer.state.log_history)
        return result


def resumed(folder):
    with Training(folder) as training:
        return training.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("event", "step", "number", "saved"),
    [
        ("rollout", 3, signal.SIGINT, 3),
        ("rollout", 2, signal.SIGHUP, 2),  # The next epoch has begun.
        ("on_substep_end", 3, signal.SIGTERM, 3),  # Half of a gradient is there.
        ("on_pre_optimizer_step", 2, signal.SIGINT, 3),
    ],
)
def test_a_signal_saves_the_last_whole_step(event, step, number, saved, never_stopped, tmp_path, caplog):
    with Training(tmp_path) as training:
        handlers = list(map(signal.getsignal, signal.valid_signals()))
        training.at(event, step, sending(number))
        with pytest.raises((KeyboardInterrupt, SystemExit)) as stopped:
            training.train()
        assert list(map(signal.getsignal, signal.valid_signals())) == handlers
    assert getattr(stopped.value, "code", 130) == 128 + number
    assert checkpoints(tmp_path) == [saved]
    assert f"Step {saved} is saved in {tmp_path}/checkpoint-{saved}." in caplog.text
    assert torch.equal(resumed(tmp_path), never_stopped)


def test_a_notebook_goes_on_with_the_trainer_that_it_interrupted(never_stopped, tmp_path):
    with Training(tmp_path) as training:
        training.at("on_substep_end", 3, sending(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            training.train()
        assert torch.equal(training.train(resume_from_checkpoint=True), never_stopped)


def test_a_signal_in_the_first_step_has_nothing_to_save(tmp_path, caplog):
    with Training(tmp_path) as training:
        training.at("rollout", 0, sending(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            training.train()
        assert not checkpoints(tmp_path) and "is saved" not in caplog.text
        with pytest.raises(SetupError, match="none to resume"):
            training.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(("echo_seconds", "saved"), [(0, []), (1000, [1])], ids=["by hand", "by a launcher"])
def test_a_second_ctrl_c_stops_at_once_unless_it_only_echoes_the_first(echo_seconds, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(shutdown, "_ECHO_SECONDS", echo_seconds)
    with Training(tmp_path) as training:
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGINT)
        training.at("on_pre_optimizer_step", 0, lambda: [signal.raise_signal(number) for number in numbers])
        with pytest.raises(KeyboardInterrupt):
            training.train()
    assert checkpoints(tmp_path) == saved


@pytest.mark.parametrize(("connect", "number"), [(os.pipe, signal.SIGINT), (os.openpty, signal.SIGHUP)])
def test_a_signal_that_takes_the_output_with_it_still_saves(connect, number, tmp_path, monkeypatch):
    reader, writer = connect()
    # Closing the file flushes it, as Python does at exit.
    with (
        open(writer, "w") as output,
        Training(tmp_path, disable_tqdm=False) as training,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", output)
        training.at("on_pre_optimizer_step", 1, lambda: (signal.raise_signal(number), os.close(reader)))
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            training.train()
        assert sys.stdout is sys.stderr is output
    assert checkpoints(tmp_path) == [2]


def test_a_programs_own_handler_still_decides_whether_it_ends(tmp_path):
    heard = []
    signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    with Training(tmp_path, steps=2) as training:
        training.at("on_substep_end", 1, lambda: signal.raise_signal(signal.SIGINT))
        training.train()
        assert (heard, training.trainer.state.global_step) == ([signal.SIGINT], 2)


def test_too_many_faults_save_the_last_step_too(tmp_path):
    def outage():
        if training.trainer.state.global_step:
            raise WorldError("the database is down")

    with Training(tmp_path, steps=9, rollouts=8, keywords={"adaptive_sampling": False}, ranks=2) as training:
        training.on_score = outage
        with pytest.raises(TooManyFaultsError, match="Step 3 is saved"):
            training.train()
    assert checkpoints(tmp_path) == [3]


@pytest.mark.parametrize(
    ("settings", "saves", "left"),
    [
        ({"save_strategy": "steps", "save_steps": 500}, [2, 4, STEPS], [STEPS]),
        ({"save_strategy": "steps", "save_steps": 3}, [2, 3, STEPS], [3, STEPS]),
        ({"save_strategy": "no"}, [], []),
    ],
)
def test_it_saves_every_ten_minutes_and_those_do_not_pile_up(settings, saves, left, tmp_path, monkeypatch):
    with Training(tmp_path, {"save_minutes": 10}, **settings) as training:
        assert (saves_of(training, monkeypatch), checkpoints(tmp_path)) == (saves, left)


def saves_of(training, monkeypatch, seconds_to_save=0):
    """The steps at which it saves, if each takes six minutes."""
    trainer, saved = training.trainer, []
    clock = SimpleNamespace(monotonic=lambda: 360 * trainer.state.global_step + seconds_to_save * len(saved))
    monkeypatch.setattr(saving, "time", clock)
    monkeypatch.setattr(trainer, "create_model_card", lambda **_: saved.append(trainer.state.global_step))
    training.train()
    return saved


def test_the_trainer_saves_by_time_only_if_asked(tmp_path, monkeypatch):
    with Training(tmp_path, steps=3, save_strategy="steps", save_steps=500) as training:
        assert saves_of(training, monkeypatch) == [3]


def test_a_slow_save_makes_the_clock_wait_twenty_times_as_long(tmp_path, monkeypatch):
    with Training(tmp_path, {"save_minutes": 1}, save_strategy="steps", save_steps=500) as training:
        assert saves_of(training, monkeypatch, seconds_to_save=50) == [1, 4, STEPS]


def test_the_clock_saves_between_best_checkpoints_and_deletes_none_of_them(tmp_path, monkeypatch):
    with Training(tmp_path, {"save_minutes": 1}, steps=4, save_strategy="steps") as training:
        trainer, losses = training.trainer, {1: 3, 2: 2, 3: 1, 4: 5}
        best = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": False}
        vars(trainer.args).update(best, eval_strategy="steps", eval_steps=1)
        monkeypatch.setattr(trainer, "evaluate", lambda **_: {"eval_loss": losses[trainer.state.global_step]})
        assert saves_of(training, monkeypatch) == checkpoints(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize("minutes", [-1, float("nan"), "5"])
def test_save_minutes_is_checked(minutes, tmp_path):
    with pytest.raises(SetupError, match="save_minutes"):
        Training(tmp_path, keywords={"save_minutes": minutes})


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt"])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays(file, never_stopped, tmp_path):
    with Training(tmp_path, save_strategy="steps", save_steps=1, save_total_limit=1) as training:
        disk, size = contextlib.ExitStack(), (tmp_path / "checkpoint-2" / file).stat
        training.at("on_step_end", 3, lambda: disk.enter_context(room_for(size().st_size * 3 // 4)))
        with pytest.raises(OSError) as stopped, disk:
            training.train()
    assert stopped.match(r"(?s)Could not write .*checkpoint-3: it is larger than this disk.*Step 2 is saved")
    assert checkpoints(tmp_path) == [2]
    (tmp_path / "checkpoint-4").mkdir()  # A kill leaves such a one.
    assert torch.equal(resumed(tmp_path), never_stopped)


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_on_both(tmp_path):
    run_two_ranks("tests.trl.stopped_ranks", tmp_path, "ddp", "fsdp")
    for sharding in ("ddp", "fsdp"):
        assert len(list((tmp_path / sharding / "cut/checkpoint-3").glob("rng_state_*.pth"))) == 2
