"""GRPO under real, colocated vLLM. Opt in with `make test-vllm`, or with `pytest --real-vllm` on a GPU."""

import functools
import itertools
import os
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer, chat_template_utils

from agentenv_trl import AgentEnv, World, expert_dataset, tool
from tests.agents.support import ask, said
from tests.support.real_vllm import CPU_BUILD, LOCAL_ONLY
from tests.support.training import END, make_trainer, tiny_model, tiny_tokenizer
from tests.support.worlds import counter_tasks


class Coin(World):
    @tool
    def toss(self, side: int) -> str:
        """Toss."""
        if len(self.calls) == 1:
            self.finish()
        return "ok"

    def score(self, reply):
        return sum(call.arguments == {"side": 1} for call in self.calls) / 2

    def expert(self, rng):
        while True:
            yield "toss", {"side": rng.randint(0, 1)}


@pytest.fixture
def real_vllm(request, monkeypatch):
    if not request.config.getoption("--real-vllm"):
        pytest.skip("needs --real-vllm")
    # All of the environment is restored: TRL sets RANK and the like for vLLM, which later tests would inherit.
    environment = mock.patch.dict(os.environ, LOCAL_ONLY | ({} if torch.cuda.is_available() else CPU_BUILD))
    environment.start()
    request.addfinalizer(environment.stop)
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    # vLLM would round the weights to 16 bits, whose noise could hide a log-probability that is out of place.
    engine = functools.partial(vllm_generation.LLM, enforce_eager=True, dtype="float32")
    monkeypatch.setattr(vllm_generation, "LLM", engine)
    if not torch.cuda.is_available():  # the CPU build packs its weights, after which they cannot be synced

        def unpacked(layer, *args, **kwargs):
            layer.cpu_linear = torch.nn.functional.linear

        monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", unpacked)


def rambling_model(env, tokenizer, folder):
    """It was never shown an end token after a call, so only the stop string can end its turns."""
    games = expert_dataset(env, tokenizer, 64)
    end, ramble = tokenizer.eos_token_id, tokenizer.encode("\n")[0]
    games = games.map(lambda game: {"labels": [ramble if label == end else label for label in game["labels"]]})
    model = tiny_model(tokenizer, width=64)
    config = SFTConfig(
        folder,
        max_steps=250,
        learning_rate=8e-3,
        per_device_train_batch_size=4,
        save_strategy="no",
        bf16=False,
        disable_tqdm=True,
    )
    trainer = SFTTrainer(model, config, train_dataset=games, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(folder)
    return str(folder)


@pytest.mark.timeout(900)
def test_turns_stop_at_the_call_and_importance_ratios_are_near_one(real_vllm, tmp_path):
    tokenizer = tiny_tokenizer("qwen2_5", tags_are_tokens=False)
    with AgentEnv.local(Coin, counter_tasks()) as env:
        trainer = make_trainer(
            env,
            None,
            model=rambling_model(env, tokenizer, tmp_path),
            tokenizer=tokenizer,
            trainer_kwargs={"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")},
            rollouts=16,
            num_generations=8,
            steps=3,
            learning_rate=1e-3,
            temperature=0.7,
            use_cpu=not torch.cuda.is_available(),
            use_vllm=True,
            vllm_max_model_length=1024,
            max_completion_length=200,
            mask_truncated_completions=True,
        )
        trainer.train()
        tools = env.episode("to-3").tools
    run, template = trainer.run, chat_template_utils.get_training_chat_template(tokenizer)
    whole = [rollout for rollout in run.rollouts if rollout.results == ["ok", "ok"] and len(rollout.completion) == 4]
    assert len(whole) >= 0.8 * len(run.rollouts)
    for rollout in whole:
        messages = rollout.prompt + rollout.completion
        rendered = tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False)
        assert run.decode(rollout.prompt_ids + rollout.ids) + "\n" == rendered
        spans = itertools.groupby(zip(rollout.ids, rollout.loss_mask, strict=True), key=lambda pair: pair[1])
        sampled = [run.decode([token for token, _ in pairs]) for trained, pairs in spans if trained]
        assert [text.endswith("</tool_call>") and END not in text for text in sampled] == [True, True]
    for log in trainer.state.log_history[:3]:
        ratios = [log[f"sampling/raw_importance_sampling_ratio/{name}"] for name in ("min", "mean", "max")]
        print(f"step {log['step']}: importance ratios {ratios}, {len(whole)} of {len(run.rollouts)} games whole")
        assert ratios == pytest.approx([1, 1, 1], abs=0.01)
        assert log["grad_norm"] > 0


@pytest.mark.timeout(900)
def test_an_agents_stop_strings_and_segments_keep_importance_ratios_near_one(real_vllm, tmp_path):
    replies = []

    def run(task, endpoint):
        first = said(ask(endpoint, task.messages, stop=["a", "e"]))
        second = said(ask(endpoint, [*task.messages, first, {"role": "user", "content": "More."}], max_tokens=8))
        replies.append(first["content"])
        return len(first["content"] + second["content"])

    tiny_model(tokenizer := tiny_tokenizer("qwen2_5"), width=64).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with AgentEnv.agent(run, counter_tasks()) as env:
        on_cpu, vllm = not torch.cuda.is_available(), {"use_vllm": True, "vllm_max_model_length": 1024}
        options = {"rollouts": 16, "num_generations": 8, "steps": 2, "max_completion_length": 200, "use_cpu": on_cpu}
        trainer = make_trainer(env, None, model=str(tmp_path), tokenizer=tokenizer, **options, **vllm)
        trainer.train()
    assert len(replies) == 32 and not set("".join(replies)) & set("ae")
    for log in trainer.state.log_history[:2]:
        ratios = [log[f"sampling/raw_importance_sampling_ratio/{name}"] for name in ("min", "mean", "max")]
        print(f"step {log['step']}: importance ratios {ratios}, {log['segments']} segments")
        assert ratios == pytest.approx([1, 1, 1], abs=0.01)
        assert log["segments"] > 1.5 and log["grad_norm"] > 0
