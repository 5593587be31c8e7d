"""Our vLLM samplers against TRL's own generation, under real vLLM. Opt in with `make test-vllm`."""

import pytest
import torch
from peft import LoraConfig

from agentenv_trl import AgentEnv
from agentenv_trl.trl.generation import TRLSampler
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.training import make_trainer, train
from tests.support.wordle_player import assert_same_games, greedy_wordle, logprob_errors, wordle_player

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(params=["colocate", "server"])
def set_up(request, tmp_path):
    """A saved model that plays Wordle, its tokenizer, and the settings that put it on vLLM."""
    model, tokenizer = wordle_player()
    for each in (model, tokenizer):
        each.save_pretrained(folder := tmp_path / "model")
    settings = {"use_vllm": True, "vllm_mode": request.param, "use_cpu": not torch.cuda.is_available()}
    if request.param == "server":
        settings["vllm_server_base_url"] = request.getfixturevalue("real_vllm_server")(folder)
    else:
        request.getfixturevalue("real_vllm")
    return str(folder), tokenizer, settings | {"vllm_max_model_length": 512}


def test_greedy_wordle_is_the_same_as_through_trl_and_through_transformers(set_up, caplog, monkeypatch):
    # TRL asks a server for a whole group at once, which vLLM refuses when it is greedy.
    monkeypatch.setattr(TRLSampler, "_usable_group_size", lambda self, prompts: 1)
    folder, tokenizer, settings = set_up
    ours, lockstep = greedy_wordle(folder, tokenizer, **settings)
    assert "lockstep" not in caplog.text
    assert_same_games(ours, lockstep)
    assert logprob_errors(ours).max() < 1e-3
    assert_same_games(ours, greedy_wordle(*wordle_player())[1])


def test_a_seed_gives_the_same_games_again_and_a_group_still_varies(set_up):
    folder, tokenizer, settings = set_up
    options = {"per_device_eval_batch_size": 8, "num_generations": 8, "temperature": 2.0, "max_completion_length": 32}
    with AgentEnv.local("wordle", reduced_tasks()) as env:
        trainer = make_trainer(env, None, model=folder, tokenizer=tokenizer, rollouts=8, **options, **settings)
        assert torch.initial_seed() == trainer.args.seed
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            trainer.evaluate(env.dataset.select([0]))
    first, again, other = ([tuple(each.ids) for each in trainer.run.rollouts[at : at + 8]] for at in (0, 8, 16))
    assert first == again != other
    assert len(set(first)) > 1


def test_with_lora_every_step_samples_from_the_current_weights(set_up, caplog):
    folder, tokenizer, settings = set_up
    lora = {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}
    options = {"rollouts": 16, "num_generations": 8, "steps": 3, "learning_rate": 1e-2, "max_completion_length": 128}
    # vLLM gives the candidates of top-k only on a GPU, and a server only if it was started for that.
    options |= {"top_k": 5} if settings["vllm_mode"] == "colocate" and torch.cuda.is_available() else {}
    with AgentEnv.local("wordle", reduced_tasks()) as env:
        trainer = make_trainer(env, None, model=folder, tokenizer=tokenizer, trainer_kwargs=lora, **options, **settings)
        trainer.train()
    assert "lockstep" not in caplog.text
    assert ("sampling_mask" in trainer.run.batches[0]) == ("top_k" in options)
    for log in trainer.state.log_history[:3]:
        ratios = [log[f"sampling/raw_importance_sampling_ratio/{name}"] for name in ("min", "mean", "max")]
        assert ratios == pytest.approx([1, 1, 1], abs=0.01)
        assert log["grad_norm"] > 0


def test_a_teacher_under_a_real_server_scores_as_it_does_in_this_process(real_vllm_server, tmp_path):
    teacher, tokenizer = wordle_player()
    for each in (teacher, tokenizer):
        each.save_pretrained(folder := tmp_path / "teacher")
    url, divergences = real_vllm_server(folder), []
    for source in (url, str(folder)):
        student, _ = wordle_player()
        student.lm_head.weight.data *= 0.8
        with AgentEnv.local("wordle", reduced_tasks()) as env:
            run = train(env, None, model=student, tokenizer=tokenizer, trainer_kwargs={"teacher": source})
        divergences.append(run.log["teacher_kl"])
    # Counting the unlikely tokens as one can only lower the divergence.
    assert 0.5 * divergences[1] < divergences[0] <= 1.001 * divergences[1]
