"""The Wordle recipe under real vLLM. Opt in with `make test-vllm`."""

import gc
import json
import os
import shutil
import weakref

import pytest
import torch

from agentenv_trl import AgentEnv, read_traces
from agentenv_trl.recipe import Run, configure
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.ranks import run_two_ranks
from tests.support.recipes import SMALL, run_recipe

pytestmark = pytest.mark.timeout(900)
# At this learning rate one step moves the policy so far that an engine with stale weights is seen at once.
TWO_STEPS = {"use_vllm": True, "vllm_fallback": False, "learning_rate": 0.001, "max_completion_length": 96}
TWO_STEPS |= {"per_device_train_batch_size": 32, "num_generations": 8, "use_cpu": not torch.cuda.is_available()}
THEIR_STOPS = json.dumps({"stop": ["</tool_call>", "<done>", "guess"]})


@pytest.fixture(scope="module")
def warm_start(request, tmp_path_factory):
    """A tiny model that knows the form of a guess."""
    if not request.config.getoption("--real-vllm"):
        pytest.skip("needs --real-vllm")
    folder = tmp_path_factory.mktemp("first")
    run_recipe("grpo_wordle", output_dir=folder, warm_start_steps=80, warm_start_batch_size=8, max_steps=1)
    return folder / "warm_start"


@pytest.fixture
def folder(warm_start, tmp_path):
    shutil.copytree(warm_start, tmp_path / "run/warm_start")
    return tmp_path / "run"


def assert_two_synced_steps(folder):
    logs = [log for log in json.loads((folder / "trainer_state.json").read_text())["log_history"] if "loss" in log]
    assert [log["grad_norm"] > 0 for log in logs] == [True, True]
    for log in logs:
        ratios = [log[f"sampling/raw_importance_sampling_ratio/{name}"] for name in ("min", "max")]
        print(f"step {log['step']}: importance ratios {ratios}")
        assert ratios == pytest.approx([1, 1], abs=0.01)
    first_step = [trace for trace in read_traces(folder) if (trace.phase, trace.step) == ("train", 0)]
    assert sum(len(trace.transcript().calls) > 1 for trace in first_step) > len(first_step) / 2


def test_colocated(real_vllm, folder, monkeypatch):
    from vllm import LLMEngine

    stops, add_request = set(), LLMEngine.add_request

    def watched(self, request_id, prompt, params, *args, **kwargs):
        stops.add(tuple(params.stop))
        return add_request(self, request_id, prompt, params, *args, **kwargs)

    monkeypatch.setattr(LLMEngine, "add_request", watched)
    run_recipe("grpo_wordle", output_dir=folder, model="scratch", generation_kwargs=THEIR_STOPS, **TWO_STEPS)
    assert_two_synced_steps(folder)
    assert stops == {("</tool_call>",)}


def test_server_mode(real_vllm_server, warm_start, folder, monkeypatch):
    from trl.generation.vllm_client import VLLMClient

    stops, post = set(), VLLMClient._post

    def watched(self, url, **request):
        if url.endswith(("/completions", "/generate")):
            stops.add(tuple(request["json"].get("sampling_params", request["json"])["stop"]))
        return post(self, url, **request)

    monkeypatch.setattr(VLLMClient, "_post", watched)
    server = {"vllm_mode": "server", "vllm_server_base_url": real_vllm_server(warm_start)}
    run_recipe("grpo_wordle", output_dir=folder, model="scratch", generation_kwargs=THEIR_STOPS, **server, **TWO_STEPS)
    assert_two_synced_steps(folder)
    assert stops == {("</tool_call>",)}


def test_without_a_sync_the_ratios_give_it_away(real_vllm, folder, monkeypatch):
    monkeypatch.setattr("trl.generation.vllm_generation.VLLMGeneration.sync_weights", lambda self: None)
    run_recipe("grpo_wordle", output_dir=folder, model="scratch", **TWO_STEPS)
    second = [log for log in json.loads((folder / "trainer_state.json").read_text())["log_history"] if "loss" in log][1]
    assert second["sampling/raw_importance_sampling_ratio/min"] < 0.9


def test_leaving_a_run_frees_both_models_and_the_next_run_starts(real_vllm, folder):
    settings = SMALL | TWO_STEPS | {"model_name_or_path": "scratch", "output_dir": str(folder)}
    for _ in range(2):
        with AgentEnv.local("wordle", reduced_tasks()) as env, Run(env, *configure("test", **settings)) as run:
            run.evaluate("before")
            worker = run.trainer.vllm_generation.llm.llm_engine.model_executor.driver_worker
            weights = [weakref.ref(next(model.parameters())) for model in (run.trainer.model, worker.get_model())]
            del worker
            assert gc.get_freeze_count() and "RANK" in os.environ
        assert [weight() for weight in weights] == [None, None]
        assert not ({"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} & set(os.environ))
        assert not torch.distributed.is_initialized()


def test_leaving_a_run_on_two_ranks_keeps_their_process_group(vllm_as_installed, tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs a GPU for each rank")
    run_two_ranks("tests.recipe.two_vllms", tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["before"]["games"] == 8
