"""A run keeps its work through a signal and a full disk, and does not make the same warm start twice."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from transformers import Trainer

from agentenv_trl import AgentEnv, read_traces
from agentenv_trl.recipe import Run, configure, warm_start
from agentenv_trl.recipe import run as run_module
from agentenv_trl.recipe.folder import identify, warm_start_key
from agentenv_trl.runs.summaries import write_summary
from tests.recipe.test_train_command import command, flags, summary
from tests.support.disks import room_for
from tests.support.recipes import ROOT, SMALL
from tests.support.stopping import checkpoints
from tests.support.worlds import WAIT

pytestmark = pytest.mark.usefixtures("ctrl_c")

# Its function takes no parameters. The rollouts of the third step hang, in worker processes.
MINE = """
import os, threading
from pathlib import Path
from agentenv_trl import AgentEnv, Task, World

class Game(World):
    def score(self, reply):
        steps = Path("outputs/train/traces/steps.csv")
        if os.environ.get("HANGS") and steps.exists() and len(steps.read_text().splitlines()) == 3:
            os.write(1, b"\\nhanging\\n")
            threading.Event().wait()
        return len(reply or "") % 2

def env():
    return AgentEnv.local(Game, [Task(id=str(n), prompt=f"Say {n}.") for n in range(4)], runner="processes")
"""


@contextlib.contextmanager
def started(**settings):
    settings = SMALL | {"base_games": 0, "eval_games": 2, "warm_start_games": 12} | settings
    with AgentEnv.local("catch") as env, Run(env, *configure("game", **settings)) as run:
        yield run


def warmed_up(**settings):
    with started(**settings) as run:
        run.warm_start()
        return run.folder


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    with started(output_dir=str(tmp_path_factory.mktemp("first"))) as run:
        run.warm_start()
        run.train()
        return run.folder


@pytest.fixture
def folder(first_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(first_run, tmp_path / "outputs/game")


@pytest.mark.slow
def test_ctrl_c_saves_and_the_same_command_goes_on(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    words = ["train", "mine.py:env", *flags(model=tiny, max_steps=4, max_completion_length=3, warm_start_steps=0)]
    words += ["--disable_tqdm", "false"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    variables = os.environ | {"HANGS": "1", "PYTHONPATH": str(ROOT)}
    program = [sys.executable, "-m", "agentenv_trl", *words]
    with subprocess.Popen(program, env=variables, start_new_session=True, **output) as process:
        try:
            assert "hanging\n" in process.stdout
            os.killpg(process.pid, signal.SIGINT)  # A terminal sends it to the whole group.
            said = process.communicate(timeout=4 * WAIT)[0]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in said
    assert said.splitlines()[-2:] == [
        "Step 2 is saved in outputs/train/checkpoint-2.",
        "Stopped. Run the same command again to go on.",
    ]
    assert "\nSaving step 2." in said
    folder = tmp_path / "outputs/train"
    assert checkpoints(folder) == [2]

    assert command(*words) == 0
    said = capsys.readouterr().out
    assert said.index("Plan for") < said.index("resuming from outputs/train/checkpoint-2")
    assert "agentenv-trl export outputs/train " in said
    assert "huggingface.co/None" not in (folder / "README.md").read_text("utf-8")
    assert summary(folder)["steps"] == 4
    played = [trace for trace in read_traces(folder, superseded=True) if trace.phase == "train"]
    assert len(played) == 4 * summary(folder)["rollouts_per_step"]  # No step was played twice.


# The first game after training interrupts the process whose id it finds, and never ends.
STOPPED_IN_AN_EVALUATION = """
import contextlib, os, signal, threading
from pathlib import Path
from agentenv_trl import AgentEnv, Task, World

class Game(World):
    def score(self, reply):
        here = Path(__file__).parent
        if (here / "outputs/train/trainer_state.json").exists():
            with contextlib.suppress(FileNotFoundError):
                os.kill(int((here / "pid").rename(here / "used").read_text()), signal.SIGINT)
                threading.Event().wait()
        return len(reply or "") % 2

def env():
    tasks = [Task(id=str(n), prompt=f"Say {n}.") for n in range(4)]
    return AgentEnv.local(Game, tasks, runner="processes", score_timeout=None)
"""


def test_ctrl_c_waits_for_no_game_of_an_evaluation_and_the_same_command_finishes(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "evaluated.py").write_text(STOPPED_IN_AN_EVALUATION)
    (tmp_path / "pid").write_text(str(os.getpid()))
    monkeypatch.chdir(tmp_path)
    sizes = flags(model=tiny, max_steps=1, max_completion_length=3, warm_start_steps=0, eval_games=2)
    assert command("train", "evaluated.py:env", *sizes) == 130
    assert "Run the same command again" in capsys.readouterr().err
    assert "after" not in summary(folder := tmp_path / "outputs/train")
    assert command("train", "evaluated.py:env", *sizes) == 0
    assert "has all its steps" in capsys.readouterr().out and summary(folder)["after"]["games"] == 2


def test_a_signal_in_the_warm_starts_last_save_leaves_it_finished(first_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save = warm_start.save_policy
    monkeypatch.setattr(warm_start, "save_policy", lambda *both: (signal.raise_signal(signal.SIGTERM), save(*both)))
    with pytest.raises(SystemExit, match="143"):
        warmed_up()
    folder = tmp_path / "outputs/game"
    assert summary(folder)["warm_start"] == summary(first_run)["warm_start"]
    assert [each.name for each in folder.iterdir() if each.is_dir()] == ["warm_start"]


def test_a_run_saves_every_ten_minutes_and_says_once_that_it_borrows_a_template(tiny, tmp_path, caplog):
    (tiny / "chat_template.jinja").unlink()
    with started(model_name_or_path=str(tiny), output_dir=str(tmp_path / "run"), warm_start_steps=1) as run:
        run.warm_start()
        assert run.trainer.save_minutes == 10
    assert caplog.text.count("has no chat template for tool calls") == 1


@pytest.mark.parametrize("step", [2, SMALL["warm_start_steps"]])
def test_a_stopped_warm_start_goes_on_to_the_same_weights(step, first_run, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    learn, steps = Trainer.training_step, []

    def learn_and_stop(trainer, *arguments):
        steps.append(trainer.state.global_step + 1)
        if steps[-1] == step:
            signal.raise_signal(signal.SIGTERM)
        return learn(trainer, *arguments)

    monkeypatch.setattr(Trainer, "training_step", learn_and_stop)
    with pytest.raises(SystemExit, match="143"):
        warmed_up()
    assert "Run the same command again" in caplog.text
    folder = warmed_up()
    assert f"resuming from step {step}" in capsys.readouterr().out and steps == [1, 2, 3]
    assert weights(folder / "warm_start") == weights(first_run / "warm_start")
    assert sorted(each.name for each in folder.iterdir() if each.is_dir()) == ["warm_start"]


@pytest.mark.parametrize("resume", ["false", "outputs/game/checkpoint-2"])
def test_a_run_that_was_told_where_to_begin_says_how_to_go_on_from_its_stop(resume, folder, capsys, caplog):
    with pytest.raises(KeyboardInterrupt), started(resume_from_checkpoint=resume, max_steps=3) as run:
        run.warm_start()
        run.train()
        raise KeyboardInterrupt
    advice, _, place = caplog.messages[-1].partition(", and with --output_dir ")
    assert advice == "Stopped. To go on, run the same command without --resume_from_checkpoint"
    assert place == ("outputs/game-2" if resume == "false" else "outputs/game")
    way_on = "without --resume_from_checkpoint, and pass --output_dir outputs/game --allow_changes true"
    assert (way_on in capsys.readouterr().out) == (resume == "false")
    with started(output_dir=place, max_steps=3) as run:
        run.train()
    assert f"{place}/checkpoint-3 has all its steps" in capsys.readouterr().out


@pytest.mark.parametrize("resume", ["false", "outputs/game/checkpoint-2"])
def test_such_a_run_keeps_its_command_until_it_has_saved_something(resume, folder, caplog):
    with pytest.raises(KeyboardInterrupt), started(resume_from_checkpoint=resume, output_dir="new"):
        raise KeyboardInterrupt
    assert caplog.messages[-1] == "Stopped. Run the same command again to go on."


def test_a_model_from_scratch_has_trls_card_with_no_base(first_run):
    card = (first_run / "README.md").read_text("utf-8")
    assert "trained with GRPO" in card and "base_model" not in card and "[None]" not in card


def test_another_learning_rate_takes_the_same_warm_start(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(warm_start, "supervise", None)
        others = [warmed_up(learning_rate=1e-5), warmed_up(temperature=0.5, output_dir="elsewhere")]
    assert [each.name for each in others] == ["game-2", "elsewhere"]
    for other in others:
        assert weights(other / "warm_start") == weights(folder / "warm_start")
        assert summary(other)["warm_start"]["loss"] == summary(folder)["warm_start"]["loss"]
    other = warmed_up(warm_start_learning_rate=1e-5, output_dir="slower")
    assert weights(other / "warm_start") != weights(folder / "warm_start")


TEACHER = {"teacher": "some/teacher"}


@pytest.mark.parametrize(
    ("both", "change", "is_same"),
    [
        ({}, {"num_generations": 4, "beta": 0.1, "eval_games": 3, "refill": 1, "max_steps": 9}, True),
        ({}, {"max_completion_length": 99, "top_p": 0.5}, True),
        ({}, TEACHER | {"teacher_games": 0}, True),
        (TEACHER, {"teacher_weight": 0.5, "learning_rate": 1e-5}, True),
        ({}, {"seed": 1}, False),
        ({}, {"chat_template_kwargs": {}}, False),
        ({}, {"warm_start_steps": 4}, False),
        ({}, {"use_peft": True}, False),
        ({}, {"model_init_kwargs": {"revision": "old"}}, False),
        ({}, {"world": "wordle"}, False),
        ({}, TEACHER, False),
        (TEACHER, {"temperature": 0.5}, False),
        ({"warm_start_traces": "games"}, {"max_completion_length": 99}, False),
        ({"warm_start_traces": "games"}, {"stored": "more games"}, False),
    ],
    ids=str,
)
def test_a_warm_start_is_the_same_unless_something_that_it_reads_differs(both, change, is_same, tmp_path, monkeypatch):
    def key(world="catch", stored="", **settings):
        (tmp_path / "games/episodes-rank0.jsonl").write_text(stored)
        options, config = configure("game", **SMALL | settings)
        with AgentEnv.local(world) as env:
            models = {"model": "its content"} | (
                {"teacher": "its"} if options.teacher and options.teacher_games else {}
            )
            return warm_start_key(identify(env, env, options, config), options, config, models)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "games").mkdir()
    assert (key(**both) == key(**both | change)) == is_same


def test_a_finished_run_keeps_its_best_model_when_it_is_run_again(tiny, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    best |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "use_peft": False, "weight_decay": 1.0}
    for _ in range(2):
        with started(**best, model_name_or_path=str(tiny), output_dir=str(tmp_path / "run"), warm_start_steps=0) as run:
            run.trainer.evaluate = lambda trainer=run.trainer, **_: {"eval_step": trainer.state.global_step}
            run.train()
        assert weights(run.folder) == weights(run.folder / "checkpoint-1") != weights(run.folder / "checkpoint-2")


def test_a_full_disk_leaves_the_earlier_model_and_summary_whole(folder, monkeypatch):
    before, save = weights(folder), run_module.save_policy

    def save_on_a_full_disk(*arguments):
        with room_for(len(before) // 2):
            save(*arguments)

    with started(max_steps=3, weight_decay=1.0, allow_changes=True) as run:
        with (
            monkeypatch.context() as patch,
            pytest.raises(OSError, match="write outputs/game: it is larger"),
        ):
            patch.setattr(run_module, "save_policy", save_on_a_full_disk)
            run.train()
        assert weights(folder) == before and not (folder / "_draft").exists()
        stored = summary(folder)
        with pytest.raises(OSError, match=r"write outputs/game/summary\.json: it is larger"), room_for(100):
            write_summary(run.folder, run.summary)
        assert summary(folder) == stored
        run.train()
    assert weights(folder) == weights(folder / "checkpoint-3") != before
    assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == summary(folder)["steps"] == 3
