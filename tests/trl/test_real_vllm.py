"""GRPO under real vLLM. Opt in with `make test-vllm`, or with `pytest --real-vllm` on a GPU."""

import itertools

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer, chat_template_utils

from agentenv_trl import AgentEnv, World, expert_dataset, read_traces, tool
from agentenv_trl.chat.schemas import as_parameters, shown_schema
from agentenv_trl.core.content import assistant_message
from tests.agent.support import ADD, QUESTION, TASKS, ask, said
from tests.agent.test_frameworks import with_openai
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


def rambling_model(env, tokenizer, folder):
    """It was never shown an end token after a call, so only the stop string can end its turns."""
    games = expert_dataset(env, tokenizer, 64)
    end, ramble = tokenizer.eos_token_id, tokenizer.encode("\n")[0]
    games = games.map(lambda game: {"labels": [ramble if label == end else label for label in game["labels"]]})
    return taught(games, tokenizer, folder)


def taught(games, tokenizer, folder):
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


@pytest.fixture(params=["colocate", "server"])
def train_under_vllm(request):
    """A function that trains an agent for two steps, checks the importance ratios, and gives the logs."""
    start_server = request.getfixturevalue("real_vllm_server" if request.param == "server" else "real_vllm")

    def train(env, model, tokenizer):
        vllm = {"use_vllm": True, "vllm_mode": request.param, "vllm_max_model_length": 1024}
        if start_server:
            vllm["vllm_server_base_url"] = start_server(model)
        sizes = {"rollouts": 16, "num_generations": 16, "steps": 2, "max_completion_length": 300}
        options = {"model": model, "tokenizer": tokenizer, "use_cpu": not torch.cuda.is_available(), "temperature": 0.7}
        with env:
            trainer = make_trainer(env, None, **options, **sizes, **vllm)
            trainer.train()
        for log in (logs := trainer.state.log_history[:2]):
            ratios = [log[f"sampling/raw_importance_sampling_ratio/{name}"] for name in ("min", "mean", "max")]
            print(f"step {log['step']}: importance ratios {ratios}, {log['segments']} segments")
            assert ratios == pytest.approx([1, 1, 1], abs=0.01) and log["grad_norm"] > 0
        return logs

    return train


@pytest.mark.timeout(900)
def test_an_agents_stop_strings_and_segments_keep_importance_ratios_near_one(train_under_vllm, tmp_path):
    replies = []

    def run(task, endpoint):
        first = said(ask(endpoint, task.messages, stop=["a", "e"]))
        second = said(ask(endpoint, [*task.messages, first, {"role": "user", "content": "More."}], max_tokens=8))
        replies.append(first["content"])
        return len(first["content"] + second["content"])

    tiny_model(tokenizer := tiny_tokenizer("qwen2_5"), width=64).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    logs = train_under_vllm(AgentEnv.agent(run, counter_tasks(), runner="threads"), str(tmp_path), tokenizer)
    assert len(replies) == 32 and not set("".join(replies)) & set("ae")
    assert all(log["segments"] > 1.5 for log in logs)


@pytest.mark.timeout(900)
def test_an_agent_gets_both_calls_of_a_turn_although_vllm_stops_at_the_first(train_under_vllm, tmp_path):
    tokenizer = tiny_tokenizer("qwen2_5")
    name, description, parameters = ADD["function"].values()
    tools = [shown_schema(name, description, as_parameters(parameters))]  # The model must learn what it will be shown.
    calls = assistant_message(calls=[("add", {"a": 2, "b": 3}), ("add", {"a": 3, "b": 2})])
    start = [*QUESTION, calls, *[{"role": "tool", "content": "5"}] * 2]
    prompt = tokenizer.apply_chat_template(QUESTION, tools=tools, add_generation_prompt=True, return_dict=False)
    games = [
        tokenizer.apply_chat_template([*start, assistant_message(reply)], tools=tools, return_dict=False)
        for reply in "56" * 8
    ]
    rows = [{"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]} for ids in games]
    model = taught(Dataset.from_list(rows), tokenizer, tmp_path / "model")
    logs = train_under_vllm(AgentEnv.agent(with_openai, TASKS, trace_dir=tmp_path / "traces"), model, tokenizer)
    turns = [trace.transcript().completion[0] for trace in read_traces(tmp_path / "traces")]
    assert sum(turn.get("tool_calls") == calls["tool_calls"] for turn in turns) >= 0.8 * 32
    assert all(log["segments"] == 1 for log in logs)
