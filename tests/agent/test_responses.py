"""The Responses API as OpenAI's own client sees it."""

import json

import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.agent.support import ADD, CALL, QUESTION, THINKING, THOUGHT, client_of, seen

FLAT_ADD = {"type": "function", "strict": False, **ADD["function"]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: DIFF"},
}
MATHS = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": [FLAT_ADD]}


def respond(endpoint, given=QUESTION, **fields):
    with client_of(endpoint) as client:
        return client.responses.create(**{"model": endpoint.model, "input": given} | fields)


def post(endpoint, **fields):
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    return httpx.post(f"{endpoint.base_url}/responses", json={"model": endpoint.model} | fields, headers=headers)


def call_of(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def results_of(response):
    calls = [item for item in response.output if item.type.endswith("_call")]
    return [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in calls]


def test_a_response_and_its_stream_fit_openais_types_and_say_the_same():
    fields = {"input": "What is 2 + 3?", "tools": [FLAT_ADD, PATCH]}

    def both(endpoint):
        counted = client_of(endpoint).responses.input_tokens.count(model=endpoint.model, **fields)
        with client_of(endpoint).responses.stream(model=endpoint.model, **fields) as stream:
            final = stream.get_final_response()
        return counted, final, post(endpoint, **fields).json(), post(endpoint, **fields, stream=True).text

    turn = f"{THOUGHT}Twice.\n{CALL}\n{call_of('patch', {'input': '+x'})}"
    (counted, final, whole, stream), trained = seen(both, [turn], **THINKING)
    response = Response.model_validate(whole)
    for each in (response, final):
        reasoning, _, call, custom = each.output
        assert (reasoning.content[0].text.strip(), each.output_text) == ("I should add.", "Twice.")
        assert (json.loads(call.arguments), custom.input) == ({"a": 2, "b": 3}, "+x")
    ids, mask = trained.segments()[0]
    assert (response.usage.input_tokens, response.usage.total_tokens) == (mask.index(1), len(ids))
    assert counted.input_tokens == mask.index(1)
    read = TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert deltas == [reasoning.content[0].text, "Twice.", call.arguments, "+x"]


@pytest.mark.parametrize("way", ["items", "no reasoning", "references", "previous"])
def test_each_way_of_sending_a_reply_back_continues_its_segment(way):
    """The turns are those of a coding agent: a function in a namespace, and a custom tool, used well and badly."""
    fields = {"instructions": "Be brief.", "tools": [MATHS, PATCH]}

    def play(endpoint):
        history, made = (
            [{"role": "developer", "content": [{"type": "input_text", "text": "No guesses."}]}, *QUESTION],
            [],
        )
        response = respond(endpoint, history, **fields)
        while results := results_of(response):
            made += [item for item in response.output if item.type.endswith("_call")]
            kept = [item for item in response.output if way != "no reasoning" or item.type != "reasoning"]
            history += [{"id": item.id} if way == "references" else item.to_dict() for item in kept] + results
            if way == "previous":
                response = respond(endpoint, results, previous_response_id=response.id, **fields)
            else:
                response = respond(endpoint, history, **fields)
        return made

    calls = [CALL.replace("add", "maths__add"), call_of("patch", {"input": "+x"}), call_of("patch", {"diff": 1})]
    turns = [f"{THOUGHT}Look.\n{calls[0]}\n{calls[1]}", THOUGHT + calls[2], f"{THOUGHT}5"]
    (add, good, bad), trained = seen(play, turns, **THINKING)
    assert (add.namespace, add.name, good.input, bad.input) == ("maths", "add", "+x", '{"diff": 1}')
    (text,) = trained.texts()
    assert "Be brief.\n\nNo guesses." in text and "start: DIFF" in text and text.count("Be brief.") == 1
    trained.assert_loss_is_on_the_sampled_tokens()


def test_a_reply_that_is_cut_is_incomplete():
    def both(endpoint):
        return respond(endpoint, max_output_tokens=3), list(respond_streamed(endpoint))[-1].type

    def respond_streamed(endpoint):
        return client_of(endpoint).responses.create(model=endpoint.model, input="?", max_output_tokens=3, stream=True)

    (response, last_event), _ = seen(both, ["abcdefgh"])
    assert (response.output_text, response.incomplete_details.reason) == ("abc", "max_output_tokens")
    assert last_event == "response.incomplete"


REFUSED = [
    ({"tools": [{"type": "web_search"}]}, 400, "web_search"),
    ({"tools": [MATHS | {"tools": [1]}]}, 400, "tool"),
    ({"background": True}, 400, "background"),
    ({"conversation": "conv_1"}, 400, "conversation"),
    ({"previous_response_id": "resp_1"}, 404, "resp_1"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, 404, "msg_1"),
    ({"input": [{"type": "computer_call"}]}, 400, "computer_call"),
    ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]}, 400, "input_file"),
    ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]}, 400, "base64"),
    ({"input": [{"type": "function_call", "call_id": 1, "arguments": {}}]}, 400, "Invalid"),
    ({"input": [{"type": "reasoning", "summary": 1}]}, 400, "Invalid"),
    ({"input": [1]}, 400, "input"),
    ({"input": []}, 400, "at least 1"),
    ({"text": {"format": 1}}, 400, "format"),
    ({"model": "gpt-5"}, 404, "endpoint.model"),
]


def test_what_cannot_be_served_is_refused_by_name():
    def refusals(endpoint):
        for fields, status, words in REFUSED:
            with pytest.raises(openai.APIStatusError, match=words) as error:
                respond(endpoint, extra_body=fields)
            assert (error.value.status_code, error.value.type) == (status, "invalid_request_error")
        return respond(endpoint, store=False, include=["reasoning.encrypted_content"], reasoning={"effort": "low"})

    assert seen(refusals, ["5"])[0].output_text == "5"
