"""The Messages API as Anthropic's own client sees it."""

import dataclasses

import anthropic
import pytest
from anthropic.types import Message

from tests.agent.support import ADD, CALL, QUESTION, THINKING, THOUGHT, anthropic_of, seen

TOOLS = [{"name": "add", "description": "Add two numbers.", "input_schema": ADD["function"]["parameters"]}]


def create(endpoint, messages=QUESTION, **fields):
    with anthropic_of(endpoint) as client:
        return client.messages.create(**{"model": endpoint.model, "messages": messages, "max_tokens": 999} | fields)


def test_a_message_and_its_stream_fit_anthropics_types_and_say_the_same():
    def both(endpoint):
        client, thinking = anthropic_of(endpoint), {"type": "adaptive"}
        fields = {"model": endpoint.model, "messages": QUESTION, "system": "Hi.", "tools": TOOLS, "thinking": thinking}
        assert [model.id for model in client.models.list()] == [client.models.retrieve(endpoint.model).id]
        with client.messages.stream(**fields, max_tokens=999) as stream:
            return client.messages.count_tokens(**fields), stream.get_final_message(), create(endpoint, **fields)

    (counted, streamed, whole), trained = seen(both, [f"{THOUGHT}Twice.\n{CALL}\n{CALL}"], **THINKING)
    ids, mask = trained.segments()[0]
    for message in (Message.model_validate(whole.to_dict()), streamed):
        thought, text, *calls = message.content
        assert (thought.thinking.strip(), text.text, message.stop_reason) == ("I should add.", "Twice.", "tool_use")
        assert thought.signature and [call.input for call in calls] == [{"a": 2, "b": 3}] * 2
        assert (message.usage.input_tokens, message.usage.output_tokens) == (mask.index(1), sum(mask))
    assert counted.input_tokens == len(ids) - sum(mask)


def test_a_segment_goes_on_through_counting_moved_cache_marks_and_odd_arguments():
    def marked(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    def play(endpoint):
        first = create(endpoint, [{"role": "user", "content": marked("Add.")}], tools=TOOLS, system=marked("Hi."))
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": marked(f"result {at}")}
            for at, call in enumerate(first.content)
        ]
        turn = {"role": "assistant", "content": first.content}
        history = [{"role": "user", "content": "Add."}, turn, {"role": "user", "content": results[::-1]}]
        fields = {"messages": history, "tools": TOOLS, "system": "Hi."}
        counted = anthropic_of(endpoint).messages.count_tokens(model=endpoint.model, **fields)
        assert counted.input_tokens > first.usage.input_tokens
        create(endpoint, **fields)
        return first.content

    odd = '<tool_call>\n{"name":"add","arguments":[2,3]}\n</tool_call>'
    calls, trained = seen(play, [f"{THOUGHT}{CALL}\n{odd}", f"{THOUGHT}5"], **THINKING)
    assert [call.input for call in calls] == [{"a": 2, "b": 3}, {"INVALID_ARGUMENTS": [2, 3]}]
    (text,) = trained.texts()
    assert text.index("result 0") < text.index("result 1")
    trained.assert_loss_is_on_the_sampled_tokens()


def test_the_stop_reason_says_what_ended_the_turn():
    one_call = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "add", "disable_parallel_tool_use": True}}
    asked = [{}, {"max_tokens": 2}, {"stop_sequences": ["c"]}, one_call]
    messages, _ = seen(lambda e: [create(e, **fields) for fields in asked], [*["abcd"] * 3, f"{CALL}\n{CALL}"])
    ends = [(each.stop_reason, each.stop_sequence, len(each.content)) for each in messages]
    assert ends == [("end_turn", None, 1), ("max_tokens", None, 1), ("stop_sequence", "c", 1), ("tool_use", None, 1)]
    assert [each.content[0].text for each in messages[:3]] == ["abcd", "ab", "ab"]


def blocks(role, *content):
    return {"messages": [*QUESTION, {"role": role, "content": list(content)}]}


REFUSED = [
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
    ({"tools": [{"input_schema": {}}]}, "tools"),
    ({"tool_choice": {"type": ["odd"]}}, "tool_choice"),
    ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
    (blocks("assistant", {"type": "text", "text": "It is"}), "last message"),
    (blocks("assistant", {"type": "server_tool_use"}), "server_tool_use"),
    (blocks("user", {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}), "base64"),
    (
        blocks("user", {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}),
        "Invalid",
    ),
    (blocks("user", {"type": "tool_result", "tool_use_id": "1", "content": 1}), "Invalid"),
    (blocks("user", {"type": "document", "source": {"type": "base64"}}), "document"),
    ({"output_config": {"format": 1}}, "format"),
    ({"messages": 1}, "messages"),
    (blocks("user", {"type": "text", "text": "word " * 9000}), "prompt is too long"),
]


def test_a_refusal_has_anthropics_form():
    def refusals(endpoint):
        create(endpoint)
        for fields, words in REFUSED:
            with pytest.raises(anthropic.BadRequestError, match=words) as error:
                create(endpoint, extra_body=fields)
            assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "invalid_request_error")
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            create(dataclasses.replace(endpoint, api_key="another"))
        with pytest.raises(anthropic.NotFoundError, match="anthropic_base_url"):
            create(dataclasses.replace(endpoint, base_url=f"{endpoint.base_url}/v1"))
        with pytest.raises(anthropic.NotFoundError, match="msg_1"):
            create(endpoint, extra_body={"thread": {"type": "continue", "previous_message_id": "msg_1"}})
        return create(endpoint, [{"role": "user", "content": "Again."}])

    assert seen(refusals, ["5"])[0].content[0].text == "5"
