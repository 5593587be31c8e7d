"""What the plan counts on `meta` is what a real model holds."""

import itertools

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from trl import GRPOConfig

from agentenv_trl.chat.models import load_model
from agentenv_trl.recipe.memory import GIB, empty_policy, footprint
from agentenv_trl.recipe.options import CHECKPOINTING, Options
from agentenv_trl.recipe.policy import load_policy
from tests.support.models import tiny_qwen3_5
from tests.support.shapes import shape_of
from tests.support.training import tiny_tokenizer

SMALL = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 48}
FAMILIES = {
    "qwen3": lambda: transformers.Qwen3Config(**SMALL),
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**SMALL, **HYBRID),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**SMALL, **EXPERTS),
    "lfm2": lambda: transformers.Lfm2Config(**SMALL, full_attn_idxs=[1], block_auto_adjust_ff_dim=False),
}


def settings(**changes):
    return GRPOConfig(**{"use_cpu": True, "bf16": True} | changes)


def count(model_config, use_peft=True, **changes):
    config = settings(**changes)
    return footprint(empty_policy(model_config, Options(use_peft=use_peft), config), config)


def loaded(model_config, folder, options, config, checkpoint=None):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(model_config).save_pretrained(folder)
    return load_policy(str(folder), options, config, checkpoint)


@pytest.mark.parametrize(
    ("name", "billions", "adapter_millions", "allowance"),
    [("Qwen3-1.7B", 1.721, 34.9, 1.25), ("Qwen3.5-4B", 4.539, 64.9, 2.5), ("Qwen3-30B-A3B", 30.532, 26.7, 1.25)],
)
def test_the_weights_the_tower_and_the_adapter_are_counted(name, billions, adapter_millions, allowance):
    counted = count(shape_of(name))
    assert counted.vllm - allowance * GIB == pytest.approx(2e9 * billions, rel=0.001)
    assert counted.trainer - 1.5 * GIB == pytest.approx(2e9 * billions + 18e6 * adapter_millions, rel=0.001)


def test_all_weights_take_18_bytes_each_and_a_reference_model_4_more():
    plain, with_reference = (count(shape_of("Qwen3-0.6B"), use_peft=False, beta=beta).trainer for beta in (0, 0.1))
    assert (plain - 1.5 * GIB, with_reference - plain) == pytest.approx((18 * 596e6, 4 * 596e6), rel=0.001)


@pytest.mark.parametrize("use_peft", [True, False])
def test_the_model_that_is_counted_is_the_one_that_loads(use_peft, tmp_path):
    def weights(model):
        return {name: (each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()}

    tiny_qwen3_5(tiny_tokenizer()).save_pretrained(tmp_path)
    given = Options(use_peft=use_peft), settings()
    empty = empty_policy(transformers.AutoConfig.from_pretrained(tmp_path), *given)
    assert all(each.is_meta for each in empty.parameters())
    assert weights(empty) == weights(load_policy(str(tmp_path), *given))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rollouts_cache_is_that_of_the_real_model(family):
    model = transformers.AutoModelForCausalLM.from_config(FAMILIES[family]())
    with torch.no_grad():
        cache = model(torch.zeros(1, 20, dtype=torch.long), use_cache=True).past_key_values
    values = [value for layer in cache.layers for value in vars(layer).values()]
    tensors = [each for value in values for each in (value.values() if isinstance(value, dict) else [value])]
    real = sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor) and each.is_floating_point())
    assert count(FAMILIES[family](), bf16=False).rollout(20) == real


def test_layers_of_different_sizes_are_counted_one_by_one():
    sizes = {"head_dim": 16, "global_head_dim": 64, "num_key_value_heads": 1, "num_hidden_layers": 2}
    gemma = transformers.Gemma4TextConfig(layer_types=["sliding_attention", "full_attention"], **sizes)
    assert count(gemma).cached_token == 2 * 2 * (16 + 64)


def peak_of_a_pass(model, tokens):
    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=torch.randint(99, (1, tokens)), use_cache=False, logits_to_keep=1).logits.sum()
        loss.backward()
    model.zero_grad()
    changes = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())))


@pytest.mark.parametrize(("use_peft", "checkpointing"), [(True, True), (False, False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_is_counted_at_no_less_than_its_real_peak(family, use_peft, checkpointing, tmp_path):
    config = settings(**{CHECKPOINTING: checkpointing})
    model = loaded(FAMILIES[family](), tmp_path, Options(use_peft=use_peft, lora_r=2), config).train()
    if checkpointing:
        getattr(model, f"{CHECKPOINTING}_enable")()
    real = (peak_of_a_pass(model, 512) - peak_of_a_pass(model, 256)) / 256
    assert 1 <= footprint(model, config).learned_token / real < 2.2


def adapted(model):
    return {name.partition(".lora_A")[0].partition("layers.")[2] for name in model.state_dict() if "lora_A" in name}


def test_routed_experts_get_no_adapter_and_still_have_none_when_it_is_loaded(tmp_path):
    mixture = transformers.Qwen2MoeConfig(**SMALL, **EXPERTS, shared_expert_intermediate_size=32, mlp_only_layers=[0])
    model = loaded(mixture, tmp_path / "base", Options(), settings())
    assert {"0.mlp.down_proj", "1.mlp.shared_expert.down_proj", "1.self_attn.q_proj"} < adapted(model)
    assert [name for name in adapted(model) if ".experts" in name or name.endswith(".gate")] == []
    model.save_pretrained(tmp_path / "adapter")
    assert adapted(load_model(tmp_path / "adapter")) == adapted(model)


def test_a_checkpoint_with_an_adapter_on_its_experts_resumes_with_it(tmp_path):
    def trained(model):
        return {name: each.shape for name, each in model.named_parameters() if each.requires_grad}

    base = loaded(FAMILIES["qwen3_moe"](), tmp_path / "base", Options(use_peft=False), settings())
    earlier = get_peft_model(base, LoraConfig(r=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    earlier.save_pretrained(tmp_path / "checkpoint")
    resumed = load_policy(str(tmp_path / "base"), Options(), settings(), str(tmp_path / "checkpoint"))
    assert any(".experts" in name for name in trained(earlier))
    assert list(trained(resumed).items()) == list(trained(earlier).items())
    assert resumed.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")
