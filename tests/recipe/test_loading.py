"""Models are loaded with the class that TRL picks, since vLLM's weight sync goes by the parameters' names."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import create_model_from_path

from agentenv_trl import SetupError
from agentenv_trl.rollout.models import base_model, load_model
from tests.support.models import tiny_qwen3_5
from tests.support.training import tiny_model, tiny_tokenizer

IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture(params=[tiny_model, tiny_qwen3_5])
def base(request, tmp_path):
    request.param(tiny_tokenizer()).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_a_model_has_the_parameter_names_that_trl_gives_it(base):
    ours, trls = load_model(base), create_model_from_path(base, device_map=None)
    assert (type(ours), list(ours.state_dict())) == (type(trls), list(trls.state_dict()))
    assert base_model(base) is None


@pytest.mark.parametrize("load", [load_model, AutoModelForCausalLM.from_pretrained])
def test_an_adapter_keeps_its_weights_whichever_class_it_was_trained_on(base, load, tmp_path):
    trained = get_peft_model(load(base), LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    trained.save_pretrained(tmp_path / "adapter")
    loaded = load_model(tmp_path / "adapter")
    assert base_model(str(tmp_path / "adapter")) == base
    assert torch.equal(loaded(input_ids=IDS).logits, trained(input_ids=IDS).logits)


def test_a_config_that_names_no_class_still_loads(tmp_path):
    tiny_model(tiny_tokenizer()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": None}))
    assert type(load_model(tmp_path)).__name__ == "Qwen3ForCausalLM"


def test_a_folder_without_weights_is_named(tmp_path):
    tiny_model(tiny_tokenizer()).config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="Cannot load the weights of"):
        load_model(tmp_path)
