"""The path of a GPU user, with no download: a pretrained model in bf16, LoRA, a warm start and colocated vLLM.

`make test-gpu` runs it on CUDA, with the defaults for that card. `make test-vllm` runs it on vLLM's CPU build.
"""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from agentenv_trl import AgentEnv
from agentenv_trl.chat.models import load_model
from agentenv_trl.recipe import Run, configure
from agentenv_trl.worlds.wordle import reduced_tasks

SIZES = {"eval_games": 16, "base_games": 8, "max_completion_length": 96, "logging_steps": 1, "disable_tqdm": True}


@pytest.mark.timeout(590)
def test_a_few_steps_with_vllm_lora_and_bf16(vllm_as_installed, request, tmp_path):
    on_gpu = torch.cuda.is_available()
    assert on_gpu or not request.config.getoption("--gpu"), "torch cannot use this machine's GPU"
    half = {"bf16": True} if not on_gpu or torch.cuda.get_device_capability()[0] >= 8 else {"fp16": True}
    pretraining = {"model_name_or_path": "scratch", "warm_start_steps": 80, "warm_start_batch_size": 8}
    training = {"model_name_or_path": str(tmp_path / "base/warm_start"), "warm_start_steps": 3, "max_steps": 3}
    training |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2, "learning_rate": 1e-3, **half}
    training |= {"use_vllm": True, "vllm_fallback": False, **SIZES}

    with AgentEnv.local("wordle", reduced_tasks(), world_kwargs={"expert_lapses": 0.5}) as env:
        with Run(env, *configure("test", output_dir=str(tmp_path / "base"), **pretraining)) as run:
            run.warm_start()
        with Run(env, *configure("test", output_dir=str(tmp_path / "run"), **training)) as run:
            run.all_steps(skip_checks=["splits"])
            dtypes = {str(run.trainer.model.dtype), str(run.trainer.vllm_generation.llm.llm_engine.model_config.dtype)}
            device, held = run.trainer.model.device.type, torch.cuda.memory_allocated() if on_gpu else 0

    assert (dtypes, device) == ({"torch.bfloat16" if "bf16" in half else "torch.float16"}, "cuda" if on_gpu else "cpu")
    assert not on_gpu or torch.cuda.memory_allocated() < held / 2, "leaving the run did not free vLLM's cache"
    logs = [
        log for log in json.loads((tmp_path / "run/trainer_state.json").read_text())["log_history"] if "loss" in log
    ]
    # Stale weights would leave the mean importance ratio at 1, and only the size of the differences shows them.
    differences = [log["sampling/sampling_logp_difference/mean"] for log in logs]
    print(f"Mean differences between vLLM's log-probabilities and the trainer's on {device}: {differences}")
    assert max(differences) < 0.02
    assert all(math.isfinite(log["loss"]) and log["grad_norm"] > 0 and log["unscored_rate"] == 0 for log in logs)
    before, after = (load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("run/warm_start", "run"))
    assert not any(torch.equal(before[name], after[name]) for name in before)
    assert load_model(tmp_path / "run").peft_config["default"].r == 32
