"""A GPU that cannot be used is named, and a run leaves the process as it found it."""

import gc
import os
import subprocess
import sys
import tomllib
import weakref
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.recipe import Run, configure
from agentenv_trl.recipe import run as run_module
from tests.support.recipes import ROOT, SMALL, run_recipe

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 550.54.15'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_pushed_folder_is_private_unless_the_user_says_otherwise(tmp_path):
    settings = {"use_cpu": True, "push_to_hub": True, "output_dir": str(tmp_path)}
    assert configure("test", **settings)[1].hub_private_repo
    assert not configure("test", hub_private_repo=False, **settings)[1].hub_private_repo


@pytest.mark.parametrize(
    ("cuda", "available", "error"),
    [
        ("13.0", False, RuntimeError(TOO_OLD)),
        ("13.0", True, RuntimeError("CUDA error: no kernel image is available for execution on the device")),
        (None, False, AssertionError("Torch not compiled with CUDA enabled")),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_with_the_fix(cuda, available, error, nvidia_smi, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    with pytest.raises(SetupError) as caught:
        configure("test")
    parts = ("Tesla T4, driver 550.54.15", str(error), "Update the NVIDIA driver", "--use_cpu")
    assert [part for part in parts if part not in str(caught.value)] == []


def test_a_gpu_that_the_user_set_aside_is_no_error(nvidia_smi, monkeypatch):
    assert configure("test", use_cpu=True)[0].from_scratch
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert configure("test")[0].from_scratch


def test_the_number_of_threads_is_the_users(tiny, tmp_path):
    with mock.patch.object(torch, "set_num_threads") as set_threads:
        run_recipe("grpo_wordle", output_dir=tmp_path / "run", model=tiny, max_steps=1)
    set_threads.assert_not_called()


@pytest.fixture
def freezing_vllm(monkeypatch):
    """Starts as vLLM does under TRL, by freezing the heap and setting the rendezvous, and then fails."""

    def start(**settings):
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_PORT="29999")
        gc.freeze()
        raise RuntimeError("no room")

    monkeypatch.setattr(run_module, "vllm_problem", lambda: None)
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", start)


def test_the_fallback_holds_one_policy_at_a_time(freezing_vllm, tiny, tmp_path, monkeypatch, capsys):
    policies, alive_at_each_load, load = [], [], run_module.load_policy

    def watched(*arguments):
        alive_at_each_load.append(sum(policy() is not None for policy in policies))
        model = load(*arguments)
        policies.append(weakref.ref(model))
        return model

    monkeypatch.setattr(run_module, "load_policy", watched)
    settings = SMALL | {"model_name_or_path": str(tiny), "output_dir": str(tmp_path / "run"), "use_vllm": True}
    with AgentEnv.local("wordle") as env, Run(env, *configure("test", **settings)) as run:
        assert not run.trainer.args.use_vllm
    assert alive_at_each_load == [0, 0]
    assert [policy() for policy in policies] == [None, None]
    assert (gc.get_freeze_count(), {"RANK", "WORLD_SIZE", "MASTER_PORT"} & set(os.environ)) == (0, set())
    assert "vLLM cannot start: RuntimeError: no room" in capsys.readouterr().out


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_an_interrupted_run_lets_go_of_its_model(tiny, tmp_path):
    settings = SMALL | {"model_name_or_path": str(tiny), "output_dir": str(tmp_path / "run")}
    with AgentEnv.local("wordle") as env:
        with pytest.raises(KeyboardInterrupt) as kept, Run(env, *configure("test", **settings)) as run:
            model = weakref.ref(run.trainer.model)
            run.trainer.training_step = interrupt
            run.train()
        assert kept.traceback and model() is None


def installed(folder, name, version, source=""):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.slow
def test_a_vllm_that_cannot_be_imported_and_the_torchao_of_colab_stop_no_run(tiny, tmp_path):
    installed(tmp_path, "vllm", "0.35.0", "raise ImportError('libcudart.so.13: cannot open shared object file')")
    installed(tmp_path, "torchao", "0.10.0")
    flags = [part for key, value in SMALL.items() for part in (f"--{key}", str(value))]
    command = [sys.executable, "-m", "agentenv_trl", "train", "wordle", "--model", tiny, "--use_vllm", *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    assert "vLLM cannot start: it is installed, but importing it raised ImportError: libcudart" in done.stdout
    assert (tmp_path / "outputs/train/adapter_model.safetensors").exists()


def test_pip_replaces_a_peft_that_refuses_the_torchao_of_colab():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert "0.21.2" not in next(each for each in declared if each.name == "peft").specifier
