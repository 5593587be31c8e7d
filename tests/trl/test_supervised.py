"""The warm start learns with `SFTTrainer`'s gradient, from fewer tokens."""

import pytest
import torch
from trl import SFTConfig, SFTTrainer

from agentenv_trl import AgentEnv, expert_dataset
from agentenv_trl.recipe.options import CHECKPOINTING
from agentenv_trl.trl.supervised import WarmStartTrainer
from tests.support.models import tiny
from tests.support.replay import gradients_of
from tests.support.training import tiny_tokenizer


@pytest.fixture(scope="module")
def games():
    with AgentEnv.local("inventory") as env:
        return expert_dataset(env, tiny_tokenizer(), 4)


def one_step(kind, family, games, folder, **settings):
    tokenizer, tokens = tiny_tokenizer(), []
    settings = {"per_device_train_batch_size": 4, CHECKPOINTING: False} | settings
    config = SFTConfig(folder, max_steps=1, max_length=None, use_cpu=True, bf16=False, save_strategy="no", **settings)
    trainer = kind(tiny(family, len(tokenizer)), config, train_dataset=games, processing_class=tokenizer)
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    gradient = torch.cat([each.flatten() for each in gradients_of(trainer).steps[0].values()])
    return trainer.state.log_history[-1]["train_loss"], gradient, tokens[-1]


@pytest.mark.parametrize(
    ("family", "settings", "shares"),
    [
        ("qwen3", {}, True),
        ("qwen3", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, True),
        ("lfm2", {CHECKPOINTING: True}, True),
        ("qwen3_moe", {}, False),
    ],
)
def test_the_gradient_is_sft_trainers_own(family, settings, shares, games, tmp_path):
    ours, trls = (one_step(kind, family, games, tmp_path, **settings) for kind in (WarmStartTrainer, SFTTrainer))
    assert ours[0] == pytest.approx(trls[0], rel=1e-4)
    assert (ours[1] - trls[1]).norm() < 1e-3 * trls[1].norm()
    assert (ours[2] < 0.8 * trls[2]) == shares
