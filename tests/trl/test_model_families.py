"""Each family of models learns with TRL's own gradient in each set-up, and with no fallback."""

import pytest
import torch
from peft import LoraConfig

from agentenv_trl.chat.models import evaluation_mode
from agentenv_trl.recipe.options import CHECKPOINTING
from agentenv_trl.recipe.trainable import freeze_towers
from agentenv_trl.sampling.transformers import why_no_cache
from tests.support.models import FAMILIES, tiny, tiny_gemma4, tiny_qwen3_5
from tests.support.replay import dice_env, dice_script, train_both
from tests.support.training import tiny_tokenizer

LORA = {"peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")}
SET_UPS = {
    "accumulation": {"gradient_accumulation_steps": 2},
    "LoRA, beta and checkpointing": {"trainer_kwargs": LORA, "beta": 0.1, CHECKPOINTING: True},
}
NEWER = ["gemma2", "gemma4_text", "gpt_oss", "qwen3_moe", "lfm2", "qwen3_5_text"]


def model(kind):
    return tiny(kind, len(tiny_tokenizer()))


def train(policy, caplog, **options):
    with dice_env(equal=0.2) as env:
        trainer, error = train_both(env, policy, **{"steps": 1} | options)
    assert any(gradient.any() for gradient in trainer.gradients[0].values())
    assert trainer._scorer.shares_prefixes, caplog.text
    return trainer, error


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_gradient_is_trls_own(kind, set_up, caplog):
    trainer, error = train(model(kind), caplog, **SET_UPS[set_up])
    assert error < 1e-3
    assert trainer._skips_rollouts() == (not trainer.beta and not trainer.aux_loss_enabled)


@pytest.mark.parametrize("kind", NEWER)
def test_in_bf16_the_gradient_is_as_close_to_the_exact_one_as_trls(kind, caplog):
    def flat(steps):
        return torch.cat([each.flatten() for each in steps[0].values()])

    exact, (rounded, _) = flat(train(model(kind), caplog)[0].gradients), train(model(kind), caplog, bf16=True)
    ours, trls = ((flat(steps) - exact).norm() for steps in (rounded.gradients, rounded.reference_gradients))
    assert 1e-4 * exact.norm() < ours < 2 * trls


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_equal_groups_are_skipped_only_without_the_loss_that_balances_experts(kind, caplog):
    trainer, _ = train(model(kind), caplog)
    assert (trainer.run.log["aux_loss"] > 1, "router_aux_loss_coef=0" in caplog.text) == (True, True)
    trainer, error = train(model(kind), caplog, router_aux_loss_coef=0, gradient_accumulation_steps=2)
    assert (trainer._skips_rollouts(), error < 1e-3) == (True, True)


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "gemma4_text"])
def test_conversations_of_several_segments(kind, caplog):
    def script(view):
        turn = dice_script(view)
        return f"<think>\nWell {view.row % 2}.\n</think>\n\nBye." if turn == "Bye." else turn

    with dice_env(equal=0, turns=["Again."]) as env:
        trainer, error = train_both(env, model(kind), script, reference="ours", chat_template_kwargs={}, steps=1)
    assert (trainer.run.log["segments"] > 1, trainer._scorer.shares_prefixes, error < 1e-3) == (True, True, True)


@pytest.mark.parametrize("build", [tiny_qwen3_5, tiny_gemma4])
def test_a_text_model_inside_a_vision_model(build, caplog):
    policy = freeze_towers(build(tiny_tokenizer()))
    with evaluation_mode(policy):
        assert why_no_cache(policy) is None
    assert train(policy, caplog)[1] < 1e-3
