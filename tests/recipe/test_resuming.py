"""A folder's figures belong to the world, tasks and settings that made them."""

import json
import shutil

import pytest
import torch

from agentenv_trl import AgentEnv, SetupError, evaluate, read_traces, serving
from agentenv_trl.recipe import Run, SourceOptions, configure, parse_command_line
from tests.support.recipes import SMALL
from tests.support.worlds import Counter, counter_tasks


def scoring(mark):
    class Game(Counter):
        def score(self, reply):
            return mark

    return Game


def cell(world, tasks=None, **settings):
    """What a notebook's cell does."""
    options, config = configure("game", **SMALL | {"base_games": 0, "save_steps": 1} | settings)
    traces = f"{config.output_dir}/traces"
    if isinstance(world, type):
        env = AgentEnv.local(world, tasks or counter_tasks(), trace_dir=traces)
    else:
        env = AgentEnv.open(world, trace_dir=traces)
    with env, Run(env, options, config) as run:
        run.warm_start()
        run.evaluate("before")
        run.train()
        run.evaluate("after")
        return run


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    return cell(scoring(0.0), output_dir=str(tmp_path_factory.mktemp("finished"))).folder


@pytest.fixture
def folder(finished_once, tmp_path, monkeypatch):
    """A finished run, in which nothing was solved, in the default folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(finished_once, tmp_path / "outputs/game")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def rates(run):
    return [summary(run.folder)[name]["solve_rate"] for name in ("before", "after")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_the_first_release_wrote_it(folder):
    older = summary(folder)
    del older["made_from"], older["run_id"]
    (folder / "summary.json").write_text(json.dumps(older | {"version": 1}))


@pytest.mark.parametrize(
    ("world", "tasks", "said"),
    [
        (scoring(1.0), None, "the source of test_resuming.py changed"),
        (scoring(0.0), counter_tasks(7), "the number of train tasks was 8"),
        ("catch", None, "the world was Game, now Catch"),
    ],
)
def test_a_named_folder_refuses_another_world(world, tasks, said, folder):
    stored = contents(folder)
    for where in ({"output_dir": str(folder)}, {"resume_from_checkpoint": "true"}):
        with pytest.raises(SetupError, match=f"{said}.*--allow_changes true"):
            cell(world, tasks, **where)
    assert contents(folder) == stored


def test_the_default_folder_gives_another_world_a_number_and_the_traces_follow(folder, capsys):
    stored = contents(folder)
    for _ in range(2):
        run = cell(scoring(1.0))
        assert (str(run.folder), rates(run)) == ("outputs/game-2", [1, 1])
        assert "(the source of test_resuming.py changed). This run goes to outputs/game-2" in capsys.readouterr().out
    assert [trace.reward for trace in read_traces(run.folder, superseded=True)] == [1] * 32
    assert contents(folder) == stored

    # A notebook's next cell may still name the first folder as its `trace_dir`.
    env = AgentEnv.local(scoring(1.0), counter_tasks(), trace_dir="outputs/game/traces")
    with env, Run(env, run.options, run.config) as again:
        again.evaluate("once more")
    assert (again.folder, contents(folder)) == (run.folder, stored)
    assert cell(scoring(0.0)).folder.name == "game"


def test_going_on_in_a_changed_world_measures_both_ends_again_and_keeps_the_old_figures(folder, capsys):
    first = summary(folder)
    run = cell(scoring(1.0), max_steps=3, allow_changes=True)
    assert (run.folder.name, rates(run)) == ("game", [1, 1])
    assert "in spite of changes (the source of test_resuming.py changed)" in capsys.readouterr().out
    assert summary(folder)["earlier"] == [
        {
            "until_step": 2,
            "changes": ["the source of test_resuming.py changed"],
            "before": first["before"],
            "after": first["after"],
        }
    ]
    assert {trace.run_number for trace in read_traces(folder)} == {1}


def test_a_variable_that_play_has_changed_makes_another_run(tmp_path, capsys):
    log = []

    class Game(Counter):
        def score(self, reply):
            return log.append("scored") or 0

    cell(Game, output_dir=str(tmp_path))
    with pytest.raises(SetupError, match="holds another run"):
        cell(Game, output_dir=str(tmp_path))
    log.clear()
    cell(Game, output_dir=str(tmp_path))
    assert "holds this run, finished" in capsys.readouterr().out


@pytest.mark.parametrize("setting", [{"entropy_coef": 0.1}, {"shuffle_dataset": False}], ids=str)
def test_any_setting_of_grpo_makes_another_run(folder, setting):
    with pytest.raises(SetupError, match=f"holds another run .{next(iter(setting))} was"):
        cell(scoring(0.0), output_dir=str(folder.rename(folder.with_name("named"))), **setting)


def test_another_release_resumes_the_run_and_measures_it_again(folder, capsys):
    stored = summary(folder)
    stored["made_from"]["release"] = "0.0.1"
    (folder / "summary.json").write_text(json.dumps(stored))
    assert cell(scoring(0.0), max_steps=3).folder.name == "game"
    assert "Another release of agentenv_trl played the world, so `before`" in capsys.readouterr().out
    assert {trace.run for trace in read_traces(folder)} == {stored["run_id"]}


def test_a_summary_of_a_later_release_is_refused(folder):
    (folder / "summary.json").write_text('{"version": 3}')
    with pytest.raises(SetupError, match=r"version 3.*Upgrade"):
        cell(scoring(0.0))


def test_a_change_that_cannot_be_seen_never_shows_as_a_gain(tmp_path, capsys):
    with serving(scoring(0.0), tasks=counter_tasks()) as url:
        cell(url, output_dir=str(tmp_path))
    with serving(scoring(1.0), tasks=counter_tasks()) as url:
        assert rates(cell(url, output_dir=str(tmp_path))) == [0, 0]
        assert "the figures below are of the old world" in capsys.readouterr().out
        assert rates(cell(url, output_dir=str(tmp_path), max_steps=3)) == [1, 1]


def test_a_folder_with_no_record_resumes_and_shows_no_false_gain(folder):
    as_the_first_release_wrote_it(folder)
    with pytest.raises(SetupError, match="the world was Game, now Catch"):
        cell("catch", output_dir=str(folder))
    assert rates(cell(scoring(1.0))) == [0, 0]
    assert summary(folder)["made_from"]["release"] is None
    assert (rates(cell(scoring(1.0), max_steps=3)), summary(folder)["steps"]) == ([1, 1], 3)


def test_a_resumed_run_trains_with_the_settings_that_it_records(folder, capsys):
    first = summary(folder)
    changed = {"learning_rate": 1e-6, "weight_decay": 0.25, "adam_beta2": 0.5, "save_steps": 4, "warm_start_steps": 9}
    cell(scoring(0.0), max_steps=4, allow_changes=True, **changed)
    logs = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    assert [log["learning_rate"] for log in logs if "loss" in log] == pytest.approx([3e-4, 1.5e-4, 5e-7, 2.5e-7])
    group = torch.load(folder / "checkpoint-4/optimizer.pt")["param_groups"][0]
    assert (group["initial_lr"], group["weight_decay"], group["betas"][1]) == (1e-6, 0.25, 0.5)
    assert not (folder / "checkpoint-3").exists()
    settings = summary(folder)["settings"]
    assert (settings["learning_rate"], settings["warm_start_steps"]) == (1e-6, 3)
    assert "warm_start_steps stays 3" in capsys.readouterr().out
    assert summary(folder)["before"] == first["before"]


def test_a_resumed_run_says_when_the_plan_changes_the_size_of_a_step(folder, capsys):
    stored = summary(folder)
    (folder / "summary.json").write_text(json.dumps(stored | {"rollouts_per_step": 128}))
    cell(scoring(0.0), max_steps=3)
    change = f"a step played 128 rollouts, now {stored['rollouts_per_step']}"
    assert change in capsys.readouterr().out
    assert summary(folder)["earlier"] == [{"until_step": 2, "changes": [change]}]


def test_a_finished_run_does_not_record_a_rate_that_it_never_trained_with(folder):
    cell(scoring(0.0), allow_changes=True, learning_rate=1e-6)
    assert summary(folder)["settings"]["learning_rate"] == 3e-4


@pytest.mark.parametrize("setting", [{"epsilon": 0.1}, {"top_p": 0.5}, {"lr_scheduler_type": "constant"}])
def test_any_setting_that_shapes_the_result_makes_another_run(setting, folder):
    assert configure("game", **SMALL | setting)[1].output_dir == "outputs/game-2"


def test_a_setting_that_a_notebook_changes_after_training_makes_another_run(folder):
    options, config = configure("game", **SMALL)
    config.learning_rate = 1e-6
    with AgentEnv.local(scoring(0.0), counter_tasks()) as env:
        assert Run(env, options, config).folder.name == "game-2"


def test_other_weights_of_a_mix_and_another_expert_make_another_run(tmp_path):
    def start(weights, with_expert):
        worlds = {name: AgentEnv.local(Counter, counter_tasks()) for name in "ab"}
        with AgentEnv.mix(worlds, weights) as env, AgentEnv.local(with_expert, counter_tasks()) as teaching:
            Run(env, *configure("game", **SMALL, output_dir=str(tmp_path)), teaching)

    start([1, 1], scoring(0))
    (tmp_path / "warm_start").mkdir()
    with pytest.raises(SetupError, match="a: the dataset was 56 rows"):
        start([1, 3], scoring(0))
    with pytest.raises(SetupError, match=r"in the warm start, the source of test_resuming\.py changed"):
        start([1, 1], scoring(1))


@pytest.mark.parametrize("file", ["trainer_state.json", "model.safetensors", "optimizer.pt"])
def test_a_torn_checkpoint_gives_way_to_the_one_before(file, folder, capsys):
    torn = folder / "checkpoint-2" / file
    torn.write_bytes(torn.read_bytes()[: torn.stat().st_size // 2])
    with pytest.raises(SetupError, match=f"{file} is .*cut short"):
        cell(scoring(0.0), resume_from_checkpoint=str(torn.parent))
    cell(scoring(0.0))
    printed = capsys.readouterr().out
    assert f"Passing over outputs/game/checkpoint-2: {file}" in printed
    assert "resuming from outputs/game/checkpoint-1" in printed
    assert summary(folder)["steps"] == 2


def test_a_run_leaves_an_evaluation_s_folder_alone(tmp_path):
    evaluate("wordle", policy="expert", limit=1, output=tmp_path, progress=False)
    with pytest.raises(SetupError, match="holds an evaluation"):
        configure("game", **SMALL, output_dir=str(tmp_path))


def test_a_repeated_flag_that_takes_several_values_loses_none(tmp_path):
    (tmp_path / "a.yaml").write_text("max_steps: 7\nseed: 1")
    (tmp_path / "b.yaml").write_text("seed: 2")
    words = "--tasks a.csv wordle --tasks b.csv --skip_checks a --skip_checks b --report_to wandb --report_to trackio"
    files = [f"--config={tmp_path / name}" for name in ("a.yaml", "b.yaml")]
    options, config = parse_command_line("x", SourceOptions, argv=words.split() + files)
    assert (options.source, options.tasks, options.skip_checks) == ("wordle", ["a.csv", "b.csv"], ["a", "b"])
    assert (config.report_to, config.max_steps, config.seed) == (["wandb", "trackio"], 7, 2)
    assert parse_command_line("x", SourceOptions, argv=["--tasks", "a.csv"])[0].tasks == "a.csv"
