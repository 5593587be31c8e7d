"""The fast learning step gives TRL's own gradient, for less work."""

import random

import pytest
import torch
from peft import LoraConfig

from agentenv_trl import AgentGRPOTrainer
from agentenv_trl.recipe.options import CHECKPOINTING
from agentenv_trl.trl.adapter import BatchRow
from agentenv_trl.trl.learning.regrouping import DIVISORS, deal
from tests.support.models import tiny
from tests.support.replay import dice_env, dice_script, train_both
from tests.support.training import call, make_trainer, tiny_tokenizer

TOLERANCE = 1e-4
LORA = {
    "peft_config": LoraConfig(
        r=8, lora_alpha=8, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
}


def model(kind="llama", **options):
    return tiny(kind, len(tiny_tokenizer()), **options)


def notices(caplog):
    return [text for text in caplog.messages if text.startswith(("Learning a", "Computing a shared"))]


def assert_same_gradient(env=None, policy=None, **options):
    with env or dice_env() as env:
        trainer, error = train_both(env, policy or model(), **{"gradient_accumulation_steps": 3} | options)
    assert error < TOLERANCE
    assert any(gradient.any() for step in trainer.gradients for gradient in step.values())
    return trainer


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("loss_type", DIVISORS)
def test_every_gradient_is_trls_own(loss_type, seed, caplog):
    """The first case of each loss type has every feature at once, and the second a random choice of them."""
    rng = random.Random(f"{loss_type} {seed}")

    def choose(*values):
        return rng.choice(values) if seed else values[0]

    accumulation, per_generation = choose((3, 3), (1, 1), (2, 4), (4, 2), (2, 3))
    trainer = assert_same_gradient(
        dice_env(rng.random(), equal=0.3),
        loss_type=loss_type,
        steps=4,
        gradient_accumulation_steps=accumulation,
        steps_per_generation=per_generation,
        rollouts=choose(8, 4),
        num_iterations=choose(2, 1),
        trainer_kwargs=choose(LORA, {}),
        importance_sampling_level=choose("token", "sequence"),
        scale_rewards=choose("group", "batch", "none"),
        temperature=choose(0.7, 1.0),
        pad_to_multiple_of=choose(None, 8),
        **{CHECKPOINTING: choose(True, False)},
    )
    assert seed or None in trainer.run.rewards
    assert (trainer._scorer.shares_prefixes, trainer._skips_rollouts(), notices(caplog)) == (True, True, [])


def brevity(completion_ids, **columns):
    return [-len(ids) / 100 for ids in completion_ids]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_group_is_equal_only_if_the_users_rewards_are_too(aggregation):
    trainer = assert_same_gradient(
        dice_env(equal=1), trainer_kwargs={"reward_funcs": [brevity]}, multi_objective_aggregation=aggregation
    )
    assert any(rollout.advantage for rollout in trainer.run.rollouts)


def test_truncated_rollouts_that_are_masked():
    assert_same_gradient(mask_truncated_completions=True, max_completion_length=120, loss_type="bnpo")


def test_conversations_of_several_segments():
    def script(view):
        turn = dice_script(view)
        return f"<think>\nWell {view.row % 2}.\n</think>\n\nBye." if turn == "Bye." else turn

    env = dice_env(turns=["Again."])
    trainer = assert_same_gradient(env, script=script, reference="ours", chat_template_kwargs={}, num_iterations=2)
    assert trainer.state.log_history[0]["segments"] > 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"beta": 0.1, "trainer_kwargs": LORA}, "the KL term"),
        ({"entropy_coef": 0.1}, "the entropy bonus"),
        ({"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
    ],
)
def test_where_equal_groups_have_a_gradient_they_stay_and_it_is_said_once(settings, reason, caplog):
    trainer = assert_same_gradient(dice_env(equal=0), **settings)
    [notice] = notices(caplog)
    assert ("Learning also from groups with equal rewards" in notice, reason in notice) == (True, True)
    assert trainer._scorer.shares_prefixes


def test_a_reference_model_of_its_own(tmp_path):
    model().save_pretrained(tmp_path)
    assert assert_same_gradient(dice_env(equal=0), str(tmp_path), beta=0.1).ref_model is not None


def test_no_prefix_is_shared_where_padding_changes_trls_own_results(caplog):
    trainer = assert_same_gradient(policy=model("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0), steps=1)
    assert ["would differ from TRL's" in notice for notice in notices(caplog)] == [True]
    assert (trainer._scorer.shares_prefixes, trainer._skips_rollouts()) == (False, True)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
def test_with_a_kl_term_a_group_still_shares_a_micro_batch_where_the_loss_allows(loss_type):
    settings = {"beta": 0.1, "trainer_kwargs": LORA, "loss_type": loss_type, "gradient_accumulation_steps": 4}
    trainer = assert_same_gradient(dice_env(equal=0), **settings)
    groups = [len(set(batch["group"].tolist())) for batch in trainer._buffered_inputs]
    assert (groups == [1] * 4) == (loss_type != "bnpo")


def test_positions_that_depend_on_the_batch_keep_trls_batches(caplog):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 420}
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 4.0, **factors}
    assert_same_gradient(dice_env(equal=0), model(rope_parameters=rope), steps=1)
    assert ["the batch's longest row" in notice for notice in notices(caplog)] == [True, True]


def test_log_probabilities_within_a_sampling_mask():
    """vLLM gives the candidates that each token was drawn from, with -1 as padding."""
    with dice_env() as env:
        trainer = make_trainer(env, dice_script, model=model())
    ids, loss_mask = torch.arange(20, 32).repeat(2, 1), torch.tensor([[1, 0, 1, 1, 1], [1, 1, 0, 1, 0]])
    ids[1, -2] = 7
    candidates = torch.stack([ids[:, -5:], ids[:, -5:] + 40, torch.full((2, 5), -1)], dim=2)
    arguments = trainer.model, ids, torch.ones_like(ids), 5
    with torch.no_grad():
        expected = trainer._get_per_token_logps_and_entropies(*arguments, sampling_mask=candidates)[0]
        found = trainer._scorer.score(*arguments, loss_mask=loss_mask, candidates=candidates)[0]
    assert expected.min() > -4
    torch.testing.assert_close(found, expected * loss_mask)


def overriding(trainer, name, change):
    original = getattr(trainer, name)
    setattr(trainer, name, lambda *arguments: change(original(*arguments)))


def test_rewards_that_a_subclass_changes_still_teach():
    with dice_env(equal=1) as env:
        trainer = make_trainer(env, [call("earn", amount=1, note="")])
        overriding(trainer, "_calculate_rewards", lambda rewards: rewards + torch.arange(4)[:, None])
        overriding(trainer, "_generate_and_score_completions", lambda batch: batch | {"notes": ["any"] * 4})
        trainer.train()
    assert trainer.run.batches[0]["advantages"].sign().tolist() == [-1, 1, -1, 1]


def test_an_override_of_prepare_inputs_sees_trls_own_batches(caplog):
    with dice_env(equal=1) as env:
        trainer, sizes = make_trainer(env, dice_script, gradient_accumulation_steps=2), []
        overriding(trainer, "_prepare_inputs", lambda batch: sizes.append(len(batch["advantages"])) or batch)
        trainer.train()
    assert (sizes, len(notices(caplog))) == ([4, 4], 1)


def test_a_kl_term_that_is_turned_on_later_counts_every_rollout(caplog):
    with dice_env(equal=1) as env:
        trainer = make_trainer(env, dice_script, model=model(), trainer_kwargs=LORA)
        trainer.beta = 0.1
        trainer.train()
    assert len(trainer._buffered_inputs[0]["advantages"]) == 4
    assert "the KL term" in notices(caplog)[0]


@pytest.mark.parametrize("method", ["compute_loss", "_compute_loss"])
def test_a_loss_of_the_users_own_sees_every_rollout(method, caplog):
    with dice_env() as env:
        trainer, seen = make_trainer(env, dice_script, rollouts=16), []
        original = getattr(trainer, method)

        def own(policy, inputs, **options):
            seen.append(len(inputs["advantages"]))
            return original(policy, inputs, **options)

        setattr(trainer, method, own)
        trainer.train()
    assert seen == [16]
    assert notices(caplog) == ["Learning as TRL does, from every token, because the loss was overridden."]


def test_the_loss_of_an_experimental_trainer_counts_as_overridden():
    from trl.experimental.gmpo import GMPOTrainer

    class Both(AgentGRPOTrainer, GMPOTrainer):
        pass

    assert object.__new__(Both)._override_of("loss") == "the loss was overridden"


@pytest.mark.parametrize("script", [dice_script, [call("earn", amount=-1, note="")]], ids=["equal", "unscored"])
def test_a_step_with_nothing_to_learn_gives_zeros(script):
    with dice_env(equal=1) as env:
        trainer, error = train_both(env, model(), script, gradient_accumulation_steps=2)
    assert (error, trainer.state.global_step, trainer.run.log["grad_norm"]) == (0, 2, 0)
    assert trainer.run.log["entropy"] > 0


def test_only_the_tokens_that_matter_are_computed():
    def script(view):
        return call("earn", amount=0.7 if "Equal" in view.text else view.row % 2, note="") if not view.turn else "Bye."

    def computed(fast_learning):
        with dice_env(seed=1, equal=0.5) as env:
            keywords = {"trainer_kwargs": {"fast_learning": fast_learning}, "gradient_accumulation_steps": 2}
            trainer, counts = make_trainer(env, script, rollouts=8, num_generations=4, **keywords), []
            for module in (trainer.model.get_input_embeddings(), trainer.model):
                module.register_forward_hook(
                    lambda _, __, out: (
                        counts.append(getattr(out, "log_probs", out).shape[:2].numel())
                        if torch.is_grad_enabled()
                        else None
                    )
                )
            trainer.train()
        return sum(counts[::2]), sum(counts[1::2]), trainer.run.rollouts

    run, scored, rollouts = computed(True)
    teaching = [rollout for rollout in rollouts if rollout.advantage]
    sequences = [(*rollout.prompt_ids, *rollout.ids[:-1]) for rollout in teaching]
    assert len(teaching) == 8
    assert run == len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})
    assert scored == sum(sum(rollout.loss_mask) for rollout in teaching)
    assert computed(False)[0] >= sum(len(rollout.prompt_ids) + len(rollout.ids) for rollout in rollouts)


def test_ranks_get_as_many_rows_and_tokens_and_whole_groups():
    lengths = [400, 400, 50, 50]
    rows = [
        BatchRow({"group": torch.tensor(group), "prompt_mask": torch.ones(9), "completion_ids": torch.ones(length)})
        for group, length in enumerate(lengths)
        for _ in range(4)
    ]
    assert [[int(row.own("group")) for row in chunk] for chunk in deal(rows, 2)] == [
        [0] * 4 + [2] * 4,
        [1] * 4 + [3] * 4,
    ]
    assert sorted(map(len, deal(rows[:13], 4))) == [3, 3, 3, 4]
