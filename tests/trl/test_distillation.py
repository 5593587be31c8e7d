"""A teacher adds TRL's own distillation gradient to TRL's own GRPO gradient."""

import copy
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from agentenv_trl import SetupError
from agentenv_trl.chat import client
from agentenv_trl.core.errors import TeacherError
from agentenv_trl.recipe.options import CHECKPOINTING
from agentenv_trl.trl.distillation import served
from agentenv_trl.trl.learning.layout import as_row
from tests.support.distillation import distil_both, flat, teacher_model, teacher_server
from tests.support.models import tiny, tiny_qwen3_5
from tests.support.replay import dice_env, dice_script, gradients_of
from tests.support.training import make_trainer, tiny_tokenizer

LORA = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def student(kind="llama"):
    return tiny(kind, len(tiny_tokenizer()))


def gradient(teacher, model=None, script=dice_script, env=None, ours=None, **config):
    torch.manual_seed(0)
    with env or dice_env() as env:
        keywords = {"teacher": teacher, "world_weight": 0, **(ours or {})}
        trainer = make_trainer(
            env, script, model=model or student(), trainer_kwargs=keywords, max_grad_norm=0, **config
        )
        return flat(gradients_of(trainer).steps[0]), trainer


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (("llama", "llama"), {}),
        (("llama", "llama"), {"ours": {"fast_learning": False}, "loss_type": "grpo"}),
        (("llama", "gemma2"), {"temperature": 0.7, "loss_type": "bnpo", "trainer_kwargs": {"peft_config": LORA}}),
        (("qwen3_5_text", "qwen3_5_moe_text"), {CHECKPOINTING: True}),
        (("qwen3_moe", "gemma4_text"), {}),
    ],
)
def test_the_gradient_is_grpos_plus_the_weight_times_that_of_distillation(kinds, options, caplog):
    with dice_env() as env:
        trainer, error = distil_both(env, student(kinds[0]), teacher_model(kinds[1]), weight=0.3, **options)
    assert error < 1e-3
    assert trainer.run.log["teacher_kl"] > 0
    assert "The teacher reads" not in caplog.text


def test_a_group_that_all_fails_still_teaches_and_the_teacher_reads_each_prefix_once(caplog):
    teacher, tokens = teacher_model(), []
    teacher.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    found, trainer = gradient(teacher, env=dice_env(equal=1), ours={"world_weight": 1}, num_generations=4)
    sequences = [(*each.prompt_ids, *each.ids[:-1]) for each in trainer.run.rollouts]
    assert found.norm() > 0.01
    assert tokens[-1] == len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})
    assert "taught the model nothing" not in caplog.text


def test_the_student_comes_closer_to_its_teacher():
    with dice_env() as env:
        keywords = {"teacher": teacher_model(), "world_weight": 0}
        sizes = {"steps": 12, "max_completion_length": 12, "learning_rate": 0.02}
        (trainer := make_trainer(env, None, model=student(), trainer_kwargs=keywords, **sizes)).train()
    divergences = [entry["teacher_kl"] for entry in trainer.state.log_history if "teacher_kl" in entry]
    assert divergences[-1] < 0.8 * divergences[0]


def test_segments_are_taught_each_in_its_own_context():
    def script(view):
        turn = dice_script(view)
        return f"<think>\nWell {view.row % 2}.\n</think>\n\nBye." if turn == "Bye." else turn

    teacher, model = teacher_model(), student()

    def run(fast_learning):
        env, ours = dice_env(turns=["Again."]), {"fast_learning": fast_learning}
        return gradient(teacher, copy.deepcopy(model), script, env, ours, chat_template_kwargs={})

    with mock.patch("agentenv_trl.trl.trainer.as_row", wraps=as_row) as laid_out:
        found, trainer = run(True)
    segments = [segment for call in laid_out.call_args_list for segment in call.args[0]]
    assert trainer.run.log["segments"] > 1
    total = count = 0
    for segment in segments:
        taught = torch.tensor([0] * len(segment.context) + segment.completion.loss_mask)[1:].bool()
        ours, theirs = (
            each(torch.tensor([segment.ids])).logits[0, :-1][taught].log_softmax(-1) for each in (model, teacher)
        )
        total, count = total + (ours.exp() * (ours - theirs.detach())).sum(), count + len(ours)
    assert trainer.run.log["teacher_kl"] == pytest.approx(total.item() / count, rel=1e-4)
    assert_close(run(False)[0], found)
    assert_close(found, torch.cat([each.flatten() for each in torch.autograd.grad(total / count, model.parameters())]))


def test_an_adapter_on_the_students_base_teaches_from_the_same_weights_and_is_not_saved(tmp_path):
    student().save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    adapted = get_peft_model(type(student()).from_pretrained(base), copy.deepcopy(LORA))
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    lora = {"peft_config": LORA}
    found, trainer = gradient(
        adapter, str(base), ours=copy.deepcopy(lora), steps=2, save_strategy="steps", save_steps=1
    )
    assert trainer._distiller.teacher._own_model is None
    assert_close(found, gradient(adapted.merge_and_unload(), str(base), ours=copy.deepcopy(lora))[0], 1e-3)
    checkpoint = Path(trainer.args.output_dir, "checkpoint-1")
    assert [path.parent for path in checkpoint.rglob("*.safetensors")] == [checkpoint]
    assert len(load_file(checkpoint / "adapter_model.safetensors")) == len(
        load_file(adapter / "adapter_model.safetensors")
    )


def test_a_teacher_from_a_folder_may_have_a_larger_output_layer(tmp_path):
    padded, plain = teacher_model(), teacher_model()
    padded.resize_token_embeddings(len(tiny_tokenizer()) + 24, mean_resizing=False)
    padded.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_close(gradient(str(tmp_path))[0], gradient(plain)[0])


def test_a_teacher_with_other_tokens_is_refused_before_any_weights_load(tmp_path):
    teacher_model().config.save_pretrained(tmp_path)
    tiny_tokenizer(tags_are_tokens=False).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"'<think>', is not the same.*--teacher"):
        gradient(tmp_path, "no/such-student")
    with pytest.raises(SetupError, match="it has 50 tokens"):
        gradient(tiny("llama", 50), "no/such-student")
    with (
        teacher_server(teacher_model(), tiny_tokenizer(tags_are_tokens=False)) as server,
        pytest.raises(SetupError, match="reads other tokens"),
    ):
        gradient(server.url, "no/such-student")


@pytest.mark.parametrize("weight", [-1, math.nan, "1"])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(SetupError, match="teacher_weight"):
        gradient(teacher_model(), ours={"teacher_weight": weight})


def test_a_served_teacher_gives_the_whole_gradient_if_it_lists_every_token(monkeypatch):
    teacher = teacher_model(initializer_range=0.6)
    expected, _ = gradient(teacher, rollouts=2)
    with teacher_server(teacher, tiny_tokenizer()) as server:
        monkeypatch.setattr(served, "_TOP_TOKENS", len(tiny_tokenizer()))
        whole, _ = gradient(f"{server.url}#teacher", rollouts=2)
    assert_close(whole, expected, 1e-3)


def test_a_served_teachers_other_tokens_count_as_one():
    teacher, model = teacher_model(initializer_range=0.3), student()
    with teacher_server(teacher, tiny_tokenizer()) as server:
        found, trainer = gradient(server.url, copy.deepcopy(model), rollouts=2)
    divergences = []
    for rollout in trainer.run.rollouts:
        ids = torch.tensor(rollout.prompt_ids + rollout.ids)
        taught = torch.tensor([0] * (len(rollout.prompt_ids) - 1) + rollout.loss_mask).bool()
        ours, theirs = (each(ids[None]).logits[0, :-1][taught].double().softmax(-1) for each in (model, teacher))
        listed = torch.zeros_like(ours).scatter(1, torch.cat([theirs.topk(20)[1], ids[1:][taught, None]], dim=1), 1)
        rest, their_rest = ((each * (1 - listed)).sum(1) for each in (ours, theirs.detach()))
        divergences.append((listed * ours * (ours / theirs.detach()).log()).sum(1) + rest * (rest / their_rest).log())
    expected = torch.autograd.grad(torch.cat(divergences).mean(), model.parameters())
    assert_close(found, torch.cat([each.flatten() for each in expected]), 1e-3)


@pytest.mark.parametrize("kind", ["pissa", "text only"])
def test_an_adapter_that_cannot_lie_beside_the_students_gets_weights_of_its_own(kind, tmp_path):
    (tiny_qwen3_5(tiny_tokenizer()) if kind == "text only" else student()).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    lora = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=kind == "pissa" and kind, task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    for name, weight in adapted.named_parameters():
        weight.data += 0.1 * ("lora_B" in name)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    own = LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
    found, expected = (
        gradient(teacher, str(base), ours={"peft_config": copy.deepcopy(own)})[0] for teacher in (adapter, adapted)
    )
    assert_close(found, expected, 1e-2)


def test_options_that_avoid_equal_groups_are_refused():
    with pytest.raises(SetupError, match="teaches from those too"):
        gradient(teacher_model(), ours={"refill": 1})


def test_with_beta_and_several_iterations_in_bf16_the_gradient_is_near_the_exact_one():
    settings = {"ours": {"peft_config": LORA, "world_weight": 1}, "beta": 0.1, "num_iterations": 2}
    exact, rounded = (gradient(teacher_model(), **copy.deepcopy(settings), bf16=bf16)[0] for bf16 in (False, True))
    assert_close(rounded, exact, 0.1)


@pytest.mark.parametrize("failure", ["status", "no logprobs", "nan"])
def test_an_outage_stops_the_run_with_its_last_whole_step(failure, monkeypatch, tmp_path):
    monkeypatch.setattr(client, "_BACKOFF", lambda state: 0)

    def train(output_dir, server, fails, **resuming):
        with dice_env() as env:
            sizes = {"rollouts": 2, "gradient_accumulation_steps": 2, "steps": 3, "output_dir": output_dir}
            keywords = {"teacher": server.url, "world_weight": 0}
            trainer = make_trainer(
                env, dice_script, model=student(), trainer_kwargs=keywords, learning_rate=0.01, **sizes
            )
            # The outage begins between the two micro-batches of the third step.
            server.failure = lambda: fails and trainer._micro_step == 5 and failure
            trainer.train(**resuming)
        return flat(trainer.model.state_dict())

    with teacher_server(teacher_model(), tiny_tokenizer()) as server:
        expected = train(tmp_path / "whole", server, fails=False)
        with pytest.raises(TeacherError, match="Step 2 is saved"):
            train(tmp_path / "cut", server, fails=True)
        server.failure = lambda: None
        assert_close(train(tmp_path / "cut", server, fails=False, resume_from_checkpoint=True), expected)
