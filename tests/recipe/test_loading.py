"""Models are loaded with the class that TRL picks, since vLLM's weight sync goes by the parameters' names."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import create_model_from_path

from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.chat.models import base_model, load_model
from agentenv_trl.recipe import Run, configure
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


def test_a_whole_vision_model_trains_only_its_text_and_is_saved_with_its_processor(tmp_path):
    tiny_qwen3_5(tiny_tokenizer()).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text('{"patch_size": 16}')
    settings = {"model_name_or_path": str(tmp_path / "base"), "output_dir": str(tmp_path / "run"), "use_peft": False}
    with AgentEnv.local("wordle") as env, Run(env, *configure("test", warm_start_steps=1, **settings)) as run:
        run.warm_start()
        frozen = {name for name, weight in run.trainer.model.named_parameters() if not weight.requires_grad}
        assert frozen == {name for name, _ in run.trainer.model.named_parameters() if ".visual." in name} != set()
    assert (tmp_path / "run/warm_start/preprocessor_config.json").read_text() == '{"patch_size": 16}'
