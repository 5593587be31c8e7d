from types import SimpleNamespace

import pytest

from tests.support.training import tiny_model, tiny_tokenizer


@pytest.fixture
def tiny(tmp_path):
    """The folder of a tiny model that stands for a pretrained one."""
    tiny_tokenizer().save_pretrained(tmp_path / "tiny")
    tiny_model(tiny_tokenizer()).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def card(monkeypatch):
    """A function that makes torch report a GPU. Nothing can run on it."""
    import torch
    from accelerate import PartialState
    from trl import GRPOConfig

    def install(gibibytes, major, taken=0):
        PartialState(cpu=True)
        monkeypatch.setattr(GRPOConfig, "_setup_devices", property(_on_the_cpu))
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        properties = SimpleNamespace(major=major, total_memory=int(gibibytes * 2**30))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        free = int((gibibytes - taken) * 2**30)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, properties.total_memory))
        monkeypatch.setattr("agentenv_trl.recipe.run.vllm_problem", lambda: None)

    def _on_the_cpu(config):
        config.distributed_state, config._n_gpu = PartialState(), 0
        return torch.device("cpu")

    return install
