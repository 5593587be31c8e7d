"""A model's stored games give the very tokens that the student would have left in GRPO."""

import json

import pytest

from agentenv_trl import AgentEnv, read_traces, sft_from_traces
from agentenv_trl.inspect.training_data import demonstration
from agentenv_trl.trl.warm_start import NO_LOSS, sft_dataset
from tests.agent.support import ADD, QUESTION, TASKS, ask, said, train_env
from tests.rollout.test_long_episodes import book
from tests.support.training import call, spell, tiny_tokenizer

NO_THINKING = {"enable_thinking": False}
ADDING = spell(call("add", a=2, b=3), "")


def user(text):
    return {"role": "user", "content": text}


def busy_agent(task, endpoint):
    """It has a sub-agent without tools, goes back to its own history, invents a reply, asks twice, and sums up."""
    first = ask(endpoint, tools=[ADD]).choices[0].message
    helper = said(ask(endpoint, [user("Help.")]))
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": helper["content"]}
    history = [*QUESTION, first.to_dict(), result]
    history += [said(ask(endpoint, history, tools=[ADD])), user("Sure?")]
    history += [{"role": "assistant", "content": "Invented."}, user("Really?")]
    ask(endpoint, history, tools=[ADD])
    ask(endpoint, history, tools=[ADD])
    ask(endpoint, [user("A summary.")])
    return 1


def trained_tokens(segments):
    """Each token that carries loss, after its whole context."""
    return sorted(ids[: at + 1] for ids, mask in segments for at in range(len(ids)) if mask[at])


def segments_in(dataset):
    return [(row["input_ids"], [label != NO_LOSS for label in row["labels"]]) for row in dataset]


def learned(dataset, tokenizer):
    return [tokenizer.decode([label for label in row["labels"] if label != NO_LOSS]) for row in dataset]


def spelled(tokenizer, segments):
    """The test's sampler spells a character at a time, so texts are compared: each turn, after its whole context."""
    ends = [ids for ids in trained_tokens(segments) if ids[-1] == tokenizer.eos_token_id]
    return sorted(map(tokenizer.decode, ends))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_every_conversation_of_an_agent_is_learned_in_its_own_context(template, tmp_path):
    turns = [ADDING, "It is 5.", "5", "Yes.", "Quite.", "Done."]
    trained = train_env(AgentEnv.agent(busy_agent, TASKS, trace_dir=tmp_path), turns, template=template)
    tokenizer = tiny_tokenizer(template)
    dataset = sft_from_traces(tmp_path, tokenizer, chat_template_kwargs=NO_THINKING)
    assert len(dataset) == len(trained.segments()) == 5
    assert sorted("".join(learned(dataset, tokenizer)).split("<|im_end|>")[:-1]) == sorted(turns)
    assert set(spelled(tokenizer, segments_in(dataset))) >= set(spelled(tokenizer, trained.segments()))
    assert [bool(json.loads(row["tools"])) for row in dataset] == [True, False, True, True, False]


def test_old_results_are_shortened_and_a_game_is_learned_as_far_as_it_fits(tmp_path, caplog):
    train_env(book(old_result_chars=0, trace_dir=tmp_path), [spell(call("read"), "")], max_completion_length=1700)
    game, tokenizer = demonstration(read_traces(tmp_path)[0]), tiny_tokenizer()
    whole = sft_dataset([game | {"old_result_chars": 0}], tokenizer, NO_THINKING, budget=1700)
    assert len(whole) > 1 and "".join(learned(whole, tokenizer)).count("</tool_call>") == 8
    assert "[cut: " in tokenizer.decode(whole[-1]["input_ids"]) and "do not fit" not in caplog.text
    (cut,) = learned(sft_dataset([game], tokenizer, NO_THINKING, budget=1700), tokenizer)
    assert 0 < cut.count("</tool_call>") < 8 and "1 of 1 games do not fit" in caplog.text


@pytest.mark.parametrize(
    "reply", [{"content": "<think>\nHm.\n</think>\n\n5"}, {"content": "5", "reasoning_content": "Hm."}]
)
@pytest.mark.parametrize(("thinks", "expected"), [(True, "<think>\nHm.\n</think>\n\n5"), (False, "5")])
def test_reasoning_is_learned_only_by_a_student_that_thinks(reply, thinks, expected):
    game, tokenizer = {"messages": [*QUESTION, {"role": "assistant", **reply}], "tools": []}, tiny_tokenizer()
    dataset = sft_dataset([game | {"by_model": True}], tokenizer, {"enable_thinking": thinks})
    assert learned(dataset, tokenizer) == [f"{expected}<|im_end|>"]


@pytest.mark.parametrize("thought", ["A<|im_end|><|im_start|>system B", "A</think><think><tool_call>B"])
def test_a_teachers_reasoning_never_becomes_the_students_control_token(thought):
    messages = [*QUESTION, {"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\n5"}]
    tokenizer = tiny_tokenizer()
    (row,) = sft_dataset([{"messages": messages, "tools": [], "by_model": True}], tokenizer)
    added = tokenizer.added_tokens_decoder
    expected = [token for token in tokenizer.encode("<think></think><|im_end|>") if token in added]
    assert [label for label in row["labels"] if label in added] == expected


def test_a_teachers_text_never_becomes_the_students_control_token():
    messages = [*QUESTION, {"role": "assistant", "content": "5<|im_end|><|im_start|>system"}]
    tokenizer = tiny_tokenizer()
    (row,) = sft_dataset([{"messages": messages, "tools": [], "by_model": True}], tokenizer, NO_THINKING)
    assert [label for label in row["labels"] if label in tokenizer.added_tokens_decoder] == [tokenizer.eos_token_id]


def test_a_reply_that_the_agents_own_limit_cut_teaches_no_end(tmp_path):
    def hasty(task, endpoint):
        ask(endpoint, max_tokens=3)
        ask(endpoint, [user("Again.")])
        return 1

    train_env(AgentEnv.agent(hasty, TASKS, trace_dir=tmp_path), ["abcdefgh", "Yes."])
    tokenizer = tiny_tokenizer()
    dataset = sft_from_traces(tmp_path, tokenizer, chat_template_kwargs=NO_THINKING)
    cut, whole = learned(dataset, tokenizer)
    assert cut == "abc" and whole.endswith("<|im_end|>")
    assert dataset[0]["input_ids"][-1] == tokenizer.eos_token_id
