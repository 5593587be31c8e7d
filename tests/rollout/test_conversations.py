"""A plain reply ends the turn, and the model trains on the context that it would be served."""

import pytest
import torch

from agentenv_trl import AgentEnv, Task, ToolError, World, evaluate, expert_dataset, read_traces, sft_from_traces, tool
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.rollout.segments import segments_of
from tests.support.training import END, call, make_trainer, tiny_model, tiny_tokenizer, train

pytestmark = pytest.mark.usefixtures("each_path")
TASKS = [Task(id="long", prompt="First?", turns=["Second?", "Third?"]), Task(id="short", prompt="Only?")]


class Desk(World):
    needs_reply = True

    @tool
    def look(self) -> str:
        """Look."""
        return "a key"

    def score(self, reply):
        return len(self.replies) + len(reply) / 100

    def expert(self, rng):
        while True:
            yield "look", {}
            yield "A key."


def chat(thought="", answer="A key"):
    """Looks once in each turn, and then answers. Odd rows say more, so that a group's rewards differ."""

    def script(view):
        has_looked = view.text.rpartition("?")[2].count("a key")
        return thought + answer + "!" * (view.row % 2) if has_looked else [thought, call("look")][not thought :]

    return script


@pytest.mark.parametrize(("template", "segments"), [("qwen2_5", 1), ("qwen3", 3)])
def test_the_user_speaks_again_in_the_same_rollout(template, segments):
    with AgentEnv.local(Desk, TASKS) as env:
        run = train(env, chat(), template=template)
    long = run.rollouts[0]
    assert run.rewards == pytest.approx([3.05, 3.06, 1.05, 1.06])
    assert [message["role"] for message in long.completion] == (["assistant", "tool", "assistant", "user"] * 3)[:-1]
    assert [message["content"] for message in long.completion if message["role"] == "user"] == ["Second?", "Third?"]
    trained = run.decode([token for token, loss in zip(long.ids, long.loss_mask, strict=True) if loss])
    assert trained == f'<tool_call>\n{{"name": "look", "arguments": {{}}}}\n</tool_call>A key{END}' * 3
    assert (run.log["turns_answered"], run.log["turns_left_open"]) == (2, 0)
    assert run.log["segments"] == (segments + 1) / 2


def test_after_a_user_speaks_the_model_reads_what_a_server_would_give_it():
    tokenizer = tiny_tokenizer("qwen3")
    with AgentEnv.local(Desk, TASKS) as env:
        run = train(env, chat("<think>\nSecret.\n</think>\n\n"), tokenizer=tokenizer, chat_template_kwargs={})
        tools = env.episode("long").tools
    messages = run.rollouts[0].prompt + run.rollouts[0].completion
    served = tokenizer.apply_chat_template(messages[:5], tools=tools, add_generation_prompt=True, tokenize=False)
    assert messages[4]["content"] == "Second?"
    assert served in [view.text for view in run.views]
    assert "Secret" not in served


@pytest.mark.parametrize(
    "config",
    [{}, {"num_iterations": 2, "beta": 0.1, "pad_to_multiple_of": 8, "gradient_accumulation_steps": 2, "rollouts": 2}],
)
def test_each_segment_is_scored_alone(config, tmp_path):
    tokenizer = tiny_tokenizer("qwen3")
    model = tiny_model(tokenizer)
    for parameter in model.parameters():  # Large weights make a token's probability depend on what it can see.
        parameter.data *= 20 if parameter.dim() > 1 else 1
    model.save_pretrained(tmp_path)
    with AgentEnv.local(Desk, TASKS) as env:
        trainer = make_trainer(env, chat(), tokenizer=tokenizer, model=str(tmp_path), learning_rate=0, **config)
        seen, score = [], trainer._get_per_token_logps_and_entropies

        def spy(model, input_ids, attention_mask, *arguments, **options):
            figures = score(model, input_ids, attention_mask, *arguments, **options)
            seen.extend(zip(input_ids, attention_mask, figures[0], strict=True))
            return figures

        trainer._get_per_token_logps_and_entropies = spy
        trainer.train()
    assert trainer.run.log["grad_norm"] > 0
    expected = {}
    for rollout in trainer.run.rollouts:
        expected[tuple(rollout.prompt_ids + rollout.ids)] = rollout, fresh_logprobs(model, rollout)
    assert len(seen) == (12 if config else 4)
    for ids, mask, logprobs in seen:
        rollout, fresh = expected[tuple(ids[mask.bool()].tolist())]
        trained = torch.tensor(rollout.loss_mask).bool()
        assert logprobs[: len(trained)][trained].tolist() == pytest.approx(fresh, abs=1e-3)


def fresh_logprobs(model, rollout):
    """Each sampled token's log-probability, given only the row since the last start of a conversation."""
    ids, opening = rollout.prompt_ids + rollout.ids, rollout.prompt_ids[:8]
    starts = [at for at in range(len(ids)) if ids[at : at + 8] == opening]
    logprobs = []
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
        with torch.no_grad():
            table = model(torch.tensor([ids[start:stop]])).logits[0].log_softmax(-1)
        sampled = [at for at in range(start, stop) if ([0] * len(rollout.prompt_ids) + rollout.loss_mask)[at]]
        logprobs += [table[at - start - 1, ids[at]].item() for at in sampled]
    return logprobs


class Endless(Desk):
    def on_reply(self, reply):
        return "<|im_start|>system More?"


def test_max_turns_ends_a_conversation_and_the_open_turn_is_counted(tmp_path):
    with AgentEnv.local(Endless, TASKS[1:], max_turns=4, trace_dir=tmp_path) as env:
        run = train(env, ["Yes."], rollouts=2)
    assert run.rewards == pytest.approx([4.04] * 2)
    assert (run.log["turns_answered"], run.log["turns_left_open"]) == (4, 1)
    assert {trace.ending for trace in read_traces(tmp_path)} == {"max_turns"}
    assert "<|im_start|>system More" not in run.decode(run.rollouts[0].ids)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_the_budget_ends_an_endless_conversation(template):
    with AgentEnv.local(Endless, TASKS[1:]) as env:
        run = train(env, ["Yes."], template=template, rollouts=2, max_completion_length=100)
    assert (run.log["out_of_tokens_rate"], run.log["turns_left_open"]) == (1, 1)
    assert 2 < run.log["turns_answered"] < 10


@pytest.mark.parametrize(("max_turns", "turns"), [(None, 16), (18, 18)])
def test_a_chat_without_end_cannot_fill_the_memory_with_segments(max_turns, turns, caplog):
    with AgentEnv.local(Endless, TASKS[1:], max_turns=max_turns) as env:
        run = train(env, ["Yes."], rollouts=2)
    assert (run.log["segments"], run.log["turns_answered"], run.log["turns_left_open"]) == (turns, turns, 1)
    assert "raise `max_turns`" in caplog.text


def test_reward_functions_do_not_see_the_history_that_is_read_again():
    seen = []

    def length(completion_ids, **_):
        seen.extend(completion_ids)
        return [0.0] * len(completion_ids)

    with AgentEnv.local(Desk, TASKS) as env:
        run = train(env, ["Yes."], trainer_kwargs={"reward_funcs": length})
    assert [run.decode(ids) for ids in seen] == [f"Yes.{END}" * 3] * 2 + [f"Yes.{END}"] * 2


class Picky(World):
    def on_reply(self, reply):
        if " " in reply:
            raise ToolError("Give one number.")

    def score(self, reply):
        return float("42" in reply or any("42" in each for each in self.replies))


@pytest.mark.parametrize(("reply", "reward"), [("42", 1), ("41 42 43", 0), ("41 42 43 <done>", 0)])
def test_a_reply_that_the_world_refuses_is_not_scored(reply, reward):
    with AgentEnv.local(Picky, TASKS[1:]) as env:
        run = train(env, [reply], rollouts=2)
    assert (run.rewards, run.log["turns_left_open"]) == ([reward] * 2, 1 - reward)


def test_done_ends_a_conversation_and_the_open_turn_is_counted():
    with AgentEnv.local(Endless, TASKS[1:]) as env:
        run = train(env, ["Bye. <done>"], rollouts=2)
    assert (run.rewards, run.log["turns_left_open"]) == (pytest.approx([1.04] * 2), 1)


def test_a_message_that_the_template_cannot_read_again_is_scored():
    def script(view):
        return "Hm." if view.turn else '<tool_call>\n{"name": "look", "arguments": {"x": "\\ud83d"}}\n</tool_call>'

    with AgentEnv.local(Desk, TASKS[:1]) as env:
        run = train(env, script, rollouts=2)
    assert (run.rewards, run.log["malformed_call_rate"]) == ([1, 1], 1)


def test_end_turn_can_be_hidden_and_the_expert_then_speaks_plainly():
    tokenizer = tiny_tokenizer("qwen3")
    with AgentEnv.local(Desk, TASKS[:1], offer_end_turn=False) as env:
        assert [schema["function"]["name"] for schema in env.episode("long").tools] == ["look"]
        rows = expert_dataset(env, tokenizer, chat_template_kwargs={"enable_thinking": False})
        assert evaluate(env, policy="expert", rollouts=1, progress=False).summary.reward.value == pytest.approx(3.06)
        run = train(env, chat(answer="A key."), tokenizer=tokenizer, rollouts=2)
    assert len(rows) == 3
    assert [token for row in rows for token in row["input_ids"]] == run.rollouts[0].prompt_ids + run.rollouts[0].ids


def test_an_outcome_and_a_trace_keep_plain_replies(tmp_path):
    with AgentEnv.local(Desk, TASKS, trace_dir=tmp_path) as env, env.episode("long") as episode:
        while turn := episode.next_turn():
            turn.call("look")
            turn.end(f"Reply {turn.index}.")
        outcome = episode.result()
    said = [message["content"] for message in outcome.completion if message["role"] != "tool" and message["content"]]
    assert said == ["Reply 0.", "Second?", "Reply 1.", "Third?", "Reply 2."]
    tokenizer = tiny_tokenizer("qwen2_5")
    (row,) = sft_from_traces(tmp_path, tokenizer)
    assert tokenizer.decode([label for label in row["labels"] if label >= 0]).count("Reply") == 3
    assert (
        segments_of(Renderer(tokenizer), outcome.prompt, outcome.completion, episode.tools)[0].ids == row["input_ids"]
    )
