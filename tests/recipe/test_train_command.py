"""`agentenv-trl train`, and what it shares with the recipes: flags, evaluations, trackers and the saved folder."""

import importlib.metadata
import json
import os
import runpy
import sqlite3
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from agentenv_trl import AgentEnv, SetupError, Task, read_traces, serving
from agentenv_trl.backends.openenv.sessions import OpenEnvOptions as ServerOptions
from agentenv_trl.chat.models import load_model
from agentenv_trl.cli import main
from agentenv_trl.recipe import SourceOptions, parse_command_line
from agentenv_trl.recipe.evaluations import evaluation_rows
from agentenv_trl.runs.stats import summarize
from tests.support.a2e_host import Host
from tests.support.models import tiny_qwen3_5
from tests.support.recipes import ROOT, SMALL, run_recipe
from tests.support.training import tiny_tokenizer
from tests.support.worlds import Counter

COUNTER = ROOT / "examples/counter"


def flags(**settings):
    return [part for key, value in (SMALL | settings).items() for part in (f"--{key}", str(value))]


def command(*words):
    with pytest.raises(SystemExit) as caught:
        main([str(word) for word in words])
    return caught.value.code


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_version(capsys):
    assert command("--version") == 0
    assert capsys.readouterr().out == f"agentenv-trl {importlib.metadata.version('agentenv-trl')}\n"


@pytest.mark.parametrize("recipe", [None, "grpo", "grpo_wordle", "grpo_multi_env"])
def test_help_fits_one_screen(recipe, capsys):
    with pytest.raises(SystemExit) as caught:
        run_recipe(recipe, "--help") if recipe else main(["train", "--help"])
    shown = capsys.readouterr().out
    assert (caught.value.code, len(shown.splitlines()) <= 24, max(map(len, shown.splitlines())) <= 80) == (
        0,
        True,
        True,
    )
    assert [flag for flag in ("--model", "-o ", "--config", "--eval_games", "--help-all") if flag not in shown] == []


def test_the_long_help_has_the_flags_of_trl(capsys):
    assert command("train", "--help-all") == 0
    assert "--vllm_server_base_url" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name what to train on"),
        (["wordle", "--max_step", "3"], "Did you mean '--max_steps'"),
        (["wordle", "-o", "tool_timeout"], "NAME=VALUE"),
        (["wordle", "-o", "tool_timout=5"], "Did you mean 'tool_timeout'"),
        (["wordle", "--model", "/no/such/folder"], "Cannot load the model"),
        (["wordle", "--sampler", "fast"], "invalid choice"),
        (["wordel"], "Did you mean 'wordle'"),
    ],
)
def test_bad_input_is_one_message(words, message, tmp_path, capsys):
    assert command("train", *words, *flags(output_dir=tmp_path)) in (1, 2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb"])
def test_a_tracker_that_is_not_installed_is_refused_before_any_work(tracker, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("agentenv_trl.recipe.run.get_available_reporting_integrations", list)
    assert command("train", "wordle", *flags(output_dir=tmp_path, report_to=tracker)) == 1
    assert f"pip install {tracker}" in capsys.readouterr().err
    assert not (tmp_path / "warm_start").exists()


def test_the_source_and_options_may_stand_anywhere(tmp_path):
    (tmp_path / "run.yaml").write_text("option: [tool_timeout=1, reset_retries=0]\nsource: sudoku")
    words = [
        "-o",
        "tool_timeout=5",
        "--max-steps",
        "3",
        "wordle",
        "--option=token=123",
        "--config",
        f"{tmp_path}/run.yaml",
    ]
    options, config = parse_command_line("x", SourceOptions, argv=words)
    assert (options.source, config.max_steps) == ("wordle", 3)
    assert options.env_keywords(split="a") == {"split": "a", "tool_timeout": 5, "reset_retries": 0, "token": "123"}


def test_it_evaluates_on_the_held_out_split_with_intervals(tmp_path, capsys):
    assert command("train", COUNTER, *flags(output_dir=tmp_path, warm_start_steps=40, max_completion_length=64)) == 0
    printed, figures = capsys.readouterr().out, summary(tmp_path)
    for name, step in (("before", 0), ("after", 2)):
        games = [trace for trace in read_traces(tmp_path) if (trace.phase, trace.step) == ("eval", step)]
        expected = summarize(games)
        assert {trace.split for trace in games} == {"eval"}
        for figure, estimate in (("solve_rate", expected.solve_rate), ("reward", expected.reward)):
            assert [figures[name][figure], *figures[name]["intervals"][figure]] == pytest.approx(list(estimate))
        assert "reward {:.3f} {:.3f} to {:.3f}".format(*expected.reward) in " ".join(printed.split())
    assert figures["eval_split"] == "eval"


def test_each_world_of_a_mix_has_its_own_interval_and_gets_the_options(tmp_path):
    run_recipe("grpo_multi_env", "-o", f"trace_dir={tmp_path}/kept", output_dir=tmp_path, max_steps=1)
    assert {"solve_rate/wordle", "reward/grid", "unscored_rate"} <= set(summary(tmp_path)["after"]["intervals"])
    assert (tmp_path / "kept").is_dir()


def test_each_world_of_a_mix_is_evaluated_on_its_own_held_out_split():
    def world(*splits):
        return AgentEnv.local(Counter, [Task(id=split, prompt="Count.", split=split) for split in splits])

    with AgentEnv.mix({"a": world("train", "eval", "test"), "b": world("train", "test"), "c": world("train")}) as env:
        assert sorted(evaluation_rows(env, 6)["task_id"]) == ["a/eval"] * 2 + ["b/test"] * 2 + ["c/train"] * 2


def test_the_mix_keeps_every_option_of_a_server_from_its_local_worlds():
    assert runpy.run_path(str(ROOT / "recipes/grpo_multi_env.py"))["FOR_SERVERS"] == set(ServerOptions.model_fields)


def test_traces_outside_the_output_folder_get_their_report(tmp_path):
    assert command("train", COUNTER, "-o", f"trace_dir={tmp_path}/elsewhere", *flags(output_dir=tmp_path / "run")) == 0
    assert (tmp_path / "elsewhere/report.html").is_file()


def test_it_trains_on_an_a2e_host(tmp_path):
    (tmp_path / "tasks.csv").write_text("id,prompt\nt,Count to 3.")
    (tmp_path / "moves.py").write_text('def add(amount: int) -> None:\n    """Add to the counter."""')
    with Host() as host:
        words = ["--tasks", tmp_path / "tasks.csv", "-o", f"actions={tmp_path}/moves.py:add"]
        assert command("train", f"a2e:{host.url}", *words, *flags(output_dir=tmp_path / "run")) == 0
    assert (summary(tmp_path / "run")["steps"], summary(tmp_path / "run")["after"]["unscored_rate"]) == (2, 0)


def test_a_server_gets_its_token_and_the_summary_does_not(tmp_path):
    with serving(COUNTER, token="first-secret") as url:
        assert command("train", url, "-o", "token=first-secret", *flags(output_dir=tmp_path)) == 0
    assert summary(tmp_path)["after"]["unscored_rate"] == 0
    assert "first-secret" not in (tmp_path / "summary.json").read_text()


def test_an_option_that_changes_the_world_makes_another_run(tmp_path):
    run_recipe("grpo_wordle", output_dir=tmp_path)
    run_recipe("grpo_wordle", "-o", "tool_timeout=5", output_dir=tmp_path)
    with pytest.raises(SetupError, match=r"holds another run \(world_kwargs.expert_lapses changed"):
        run_recipe("grpo_wordle", "-o", 'world_kwargs={"expert_lapses": 0}', output_dir=tmp_path)


def test_a_summary_without_intervals_or_options_resumes(tmp_path, capsys):
    run_recipe("grpo_wordle", output_dir=tmp_path)
    older = summary(tmp_path)
    del older["plan"], older["made_from"], older["before"]["intervals"]
    (tmp_path / "summary.json").write_text(json.dumps(older | {"version": 1}))
    run_recipe("grpo_wordle", output_dir=tmp_path)
    assert "These games were played earlier" in capsys.readouterr().out
    run_recipe("grpo_wordle", output_dir=tmp_path, max_steps=3)
    assert summary(tmp_path)["steps"] == 3
    assert older["before"].items() <= summary(tmp_path)["earlier"][0]["before"].items()


@pytest.mark.parametrize("kind", ["scratch", "adapter", "whole", "vision adapter"])
@pytest.mark.slow
def test_the_saved_folder_loads_and_plays_from_anywhere(kind, tiny, tmp_path, monkeypatch, capsys):
    if kind == "vision adapter":
        tiny_qwen3_5(tiny_tokenizer()).save_pretrained(tiny)
    monkeypatch.chdir(tmp_path)
    model = {"model": "scratch" if kind == "scratch" else "tiny", "use_peft": "adapter" in kind}
    assert command("train", COUNTER, *flags(output_dir="run", max_steps=1, **model)) == 0
    monkeypatch.chdir(tiny)
    auto, ids = AutoModelForImageTextToText if "vision" in kind else AutoModelForCausalLM, torch.tensor([[5, 6, 7]])
    assert torch.equal(auto.from_pretrained(tmp_path / "run")(ids).logits, load_model(tmp_path / "run")(ids).logits)
    assert not [
        name for name, _ in load_model(tmp_path / "run").named_parameters() if "visual" in name and "lora" in name
    ]
    playing = ["--limit", 1, "--rollouts", 1, "--max-completion-length", 8]
    assert command("eval", COUNTER, "--model", tmp_path / "run", *playing) == 0


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_checkpoint_of_the_text_only_class_resumes_with_its_weights(use_peft, tiny, tmp_path, monkeypatch):
    tiny_qwen3_5(tiny_tokenizer()).save_pretrained(tiny)
    settings = {"model": tiny, "output_dir": tmp_path / "run", "warm_start_steps": 0, "use_peft": use_peft}
    with monkeypatch.context() as older:
        older.setattr(
            "agentenv_trl.recipe.policy.load_model", lambda name, **_: AutoModelForCausalLM.from_pretrained(name)
        )
        run_recipe("grpo_wordle", max_steps=1, **settings)
    run_recipe("grpo_wordle", max_steps=2, **settings)
    first, second = (load_model(tmp_path / f"run/checkpoint-{step}").state_dict() for step in (1, 2))
    assert list(first) == list(second)


@pytest.mark.slow
def test_under_accelerate_both_trackers_show_our_metrics_in_the_output_folder(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("trackio")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "-m", "agentenv_trl", "train", "wordle"]
    environment = {name: value for name, value in os.environ.items() if name != "TRACKIO_DIR"}
    (tmp_path / "both.yaml").write_text("report_to: [tensorboard, trackio]")
    words = [*launch, *flags(output_dir="run", config="both.yaml")]
    subprocess.run(words, cwd=tmp_path, env=environment, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "both.yaml"}

    board = events.EventAccumulator(str(tmp_path / "run/runs")).Reload()
    steps = {name: [point.step for point in board.Scalars(name)] for name in ("train/solve_rate", "eval/solve_rate")}
    assert steps == {"train/solve_rate": [1, 2], "eval/solve_rate": [0, 2]}

    (database,) = (tmp_path / "run/trackio").glob("*.db")
    rows = sqlite3.connect(database).execute("SELECT run_name, metrics FROM metrics ORDER BY step").fetchall()
    logs = [json.loads(metrics) for _, metrics in rows]
    assert {name for name, _ in rows} == {"run"}
    assert {name: [log["train/global_step"] for log in logs if name in log] for name in steps} == steps
