"""The recipes at sizes too small to learn: what they write, and how they resume. Learning is in benchmarks/."""

import json
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentenv_trl import SetupError, read_traces, serving
from agentenv_trl.recipe import Options, parse_command_line, save_run
from agentenv_trl.recipe.options import hardware_defaults
from tests.support.recipes import ROOT, SMALL, run_recipe
from tests.support.training import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_accelerate_launch_writes_everything_and_ends_with_the_difference(tmp_path):
    (tmp_path / "small.yaml").write_text(json.dumps({**SMALL, "max_steps": 9, "use_cpu": False}))
    launch = [sys.executable, "-m", "accelerate.commands.launch", ROOT / "recipes/grpo_wordle.py"]
    command = [*launch, "--config", "small.yaml", "--max_steps", "2", "--model", "scratch"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    folder = tmp_path / "outputs/wordle"
    assert "This is a demonstration" in printed
    assert "report.html\n" in printed and printed.splitlines()[-1].startswith("With GRPO, the ")
    assert (summary(folder)["steps"], summary(folder)["before"]["games"], summary(folder)["after"]["games"]) == (
        2,
        8,
        8,
    )
    assert (folder / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert len(AutoTokenizer.from_pretrained(folder)) == AutoModelForCausalLM.from_pretrained(folder).config.vocab_size
    assert [trace.phase for trace in read_traces(folder)] == ["eval"] * 8 + ["train"] * 16 + ["eval"] * 8


def test_a_run_resumes_and_another_never_overwrites_it(tmp_path, capsys):
    run_recipe("grpo_wordle", output_dir=tmp_path)
    first, warm = summary(tmp_path), (tmp_path / "warm_start/model.safetensors").stat().st_mtime_ns
    (tmp_path / "checkpoint-99").mkdir()  # cut short
    run_recipe("grpo_wordle", output_dir=tmp_path, max_steps=3)
    assert f"resuming from {tmp_path / 'checkpoint-2'}" in capsys.readouterr().out
    assert (summary(tmp_path)["steps"], summary(tmp_path)["before"]) == (3, first["before"])
    assert (tmp_path / "warm_start/model.safetensors").stat().st_mtime_ns == warm
    assert [trace.step for trace in read_traces(tmp_path) if trace.phase == "train"] == [0] * 8 + [1] * 8 + [2] * 8
    finished = summary(tmp_path), (tmp_path / "model.safetensors").read_bytes()
    run_recipe("grpo_wordle", output_dir=tmp_path, max_steps=3)
    assert (summary(tmp_path), (tmp_path / "model.safetensors").read_bytes()) == finished
    for other in ({"seed": 1}, {"resume_from_checkpoint": False}):
        with pytest.raises(SystemExit):
            run_recipe("grpo_wordle", output_dir=tmp_path, **other)
    assert "seed was 42" in capsys.readouterr().err

    save_run(tmp_path, str(tmp_path.with_name("copy")))
    assert summary(tmp_path.with_name("copy")) == summary(tmp_path)


def test_the_default_folder_gets_a_number_for_another_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (1, 2):
        run_recipe("grpo_wordle", seed=seed)
    assert [summary(tmp_path / "outputs" / name)["settings"]["seed"] for name in ("wordle", "wordle-2")] == [1, 2]


def test_a_pretrained_model_gets_a_template_and_one_adapter_and_falls_back_from_vllm(tmp_path, capsys):
    tokenizer = tiny_tokenizer(None)
    tokenizer.save_pretrained(tmp_path / "base")
    tiny_model(tokenizer).save_pretrained(tmp_path / "base")
    folder = tmp_path / "out"
    with mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", side_effect=RuntimeError("no room")):
        run_recipe("grpo_wordle", output_dir=folder, model=tmp_path / "base", use_vllm=True, beta=0.1)
    assert "vLLM cannot start" in capsys.readouterr().out
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tmp_path / "base")
    assert "<tool_call>" in AutoTokenizer.from_pretrained(folder).chat_template
    trained = (folder / "adapter_model.safetensors").read_bytes()
    run_recipe("grpo_wordle", output_dir=folder, model=tmp_path / "base", beta=0.1)
    assert (folder / "adapter_model.safetensors").read_bytes() == trained


def test_the_multi_world_recipe_takes_a_url_too(tmp_path):
    with serving(ROOT / "examples/counter") as url:
        run_recipe("grpo_multi_env", output_dir=tmp_path, env_url=url, eval_games=10)
    worlds = {name.partition("/")[2] for name in summary(tmp_path)["after"] if name.startswith("solve_rate/")}
    assert worlds == {"wordle", "sudoku", "grid", "catch", "remote1"}


def test_the_wordle_recipe_plays_on_a_server(tmp_path):
    with serving("wordle") as url:
        run_recipe("grpo_wordle", output_dir=tmp_path, env_url=url)
    assert (summary(tmp_path)["steps"], summary(tmp_path)["after"]["unscored_rate"]) == (2, 0)


def test_the_agent_recipe_trains_through_the_openai_client(tmp_path):
    run_recipe("grpo_wordle_agent", output_dir=tmp_path, warm_start_steps=60, warm_start_batch_size=8)
    after = summary(tmp_path)["after"]
    assert (summary(tmp_path)["steps"], after["games"], after["unscored_rate"]) == (2, 8, 0)
    played = [trace for trace in read_traces(tmp_path) if trace.phase == "train"]
    assert "crashed" not in {trace.ending for trace in played}
    assert any(trace.transcript().calls for trace in played)


def test_your_own_world_needs_no_expert_and_no_eval_split(tmp_path, capsys):
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "prompt": "Count to 3.", "config": {"target": 3}}\n')
    run_recipe(
        "grpo", source="tests.support.worlds:Counter", tasks=tmp_path / "tasks.jsonl", output_dir=tmp_path / "out"
    )
    assert "no expert" in capsys.readouterr().out
    assert (summary(tmp_path / "out")["steps"], summary(tmp_path / "out")["eval_split"]) == (2, "train")


def test_a_broken_world_is_caught_before_any_model_loads(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "prompt": "The config has no target."}\n')
    with pytest.raises((SetupError, SystemExit), match="KeyError"):
        run_recipe(
            "grpo",
            source="tests.support.worlds:Counter",
            tasks=tmp_path / "tasks.jsonl",
            output_dir=tmp_path,
            model="no/such",
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_the_file_which_beats_the_defaults(tmp_path, encoding):
    (tmp_path / "run.yaml").write_text(
        "learning_rate: 1e-5\r\nmax_steps: 7\r\nmodel: scratch\r\n", encoding, newline=""
    )
    options, config = parse_command_line("x", Options, argv=[f"--config={tmp_path / 'run.yaml'}", "--max_steps", "8"])
    assert (config.learning_rate, config.max_steps, options.eval_games >= 500) == (1e-5, 8, True)


def test_an_unknown_setting_gets_the_nearest_name(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("max_step: 7")
    with pytest.raises(SystemExit):
        parse_command_line("x", Options, argv=["--config", str(tmp_path / "run.yaml")])
    assert "Did you mean 'max_steps'" in capsys.readouterr().err


def test_a_switch_needs_no_value(tmp_path):
    flags = ["--bf16", "--use_cpu", "--output_dir", str(tmp_path), "--fast_learning", "false"]
    options, config = parse_command_line("x", Options, argv=flags)
    assert (config.bf16, options.fast_learning) == (True, False)


@pytest.mark.parametrize(("major", "gigabytes", "precision", "batch"), [(7, 15, "fp16", 4), (9, 80, "bf16", 16)])
def test_defaults_for_a_t4_and_a_larger_gpu(monkeypatch, major, gigabytes, precision, batch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    gpu = SimpleNamespace(major=major, total_memory=gigabytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    defaults = hardware_defaults("")
    assert [name for name in ("bf16", "fp16") if defaults[name]] == [precision]
    assert (defaults["model_name_or_path"], defaults["vllm_mode"]) == ("Qwen/Qwen3-1.7B", "colocate")
    assert defaults["per_device_train_batch_size"] == batch


@pytest.mark.parametrize(("name", "machines"), [("multi_gpu", 1), ("multi_node", 2)])
def test_accelerate_reads_our_configs(name, machines):
    config = load_config_from_file(str(ROOT / "recipes/accelerate" / f"{name}.yaml"))
    assert (config.distributed_type, config.num_machines) == ("MULTI_GPU", machines)
