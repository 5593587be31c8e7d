"""What holds in all three APIs: structured output, images, and the words of a refusal."""

import contextlib
import json

import openai
import pytest
from pydantic import BaseModel

from agentenv_trl import AgentEnv, SetupError, evaluate, read_traces
from agentenv_trl.agent.anthropic_messages import AnthropicMessages
from agentenv_trl.agent.endpoint import Answer
from agentenv_trl.agent.history import History
from agentenv_trl.agent.responses import Responses
from agentenv_trl.chat.messages import LEFT_OUT, data_url
from agentenv_trl.chat.requests import ClientRequest, Reply, RequestError
from agentenv_trl.core.content import assistant_message
from tests.agent.support import (
    ADD,
    CALL,
    ON_THREADS,
    QUESTION,
    TASKS,
    Speller,
    anthropic_of,
    ask,
    client_of,
    said,
    seen,
    train_agent,
)
from tests.agent.test_anthropic_messages import TOOLS, create
from tests.agent.test_responses import FLAT_ADD, MATHS, PATCH, respond
from tests.support.chat_server import chat_server, refusal
from tests.support.vision import grey, llava

SHOWN, RETURNED = data_url(grey(10)), data_url(grey(200))


class Sum(BaseModel):
    total: int


def test_the_model_is_shown_the_schema_of_its_reply():
    def parsed(endpoint):
        client, model = client_of(endpoint), {"model": endpoint.model}
        chat = client.chat.completions.parse(**model, messages=QUESTION, response_format=Sum)
        response = client.responses.parse(**model, input=QUESTION, instructions="Be brief.", text_format=Sum)
        message = anthropic_of(endpoint).messages.parse(**model, messages=QUESTION, max_tokens=99, output_format=Sum)
        ask(endpoint, response_format={"type": "json_object"})
        return [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]

    sums, trained = seen(parsed, ['{"total": 5}'])
    assert sums == [Sum(total=5)] * 3
    systems = [text.partition("<|im_end|>")[0] for text in trained.texts()]
    assert [('"total"' in each, "as JSON" in each) for each in systems] == [(True, True)] * 3 + [(False, True)]
    assert systems[1].startswith("<|im_start|>system\nBe brief.\n\n")
    trained.assert_loss_is_on_the_sampled_tokens()


def chat_with_images(task, endpoint, first=SHOWN):
    def parts(text, url):
        return [{"type": "text", "text": text}, *([{"type": "image_url", "image_url": {"url": url}}] if url else [])]

    history = [{"role": "user", "content": parts("Look.", first)}]
    message = ask(endpoint, history, tools=[ADD]).choices[0].message
    history += [
        message,
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts("Here.", RETURNED)},
    ]
    return float(said(ask(endpoint, history, tools=[ADD]))["content"] == "5")


def responses_with_images(task, endpoint):
    def parts(text, url):
        return [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": url}]

    history = [{"role": "user", "content": parts("Look.", SHOWN)}]
    (call,) = respond(endpoint, history, tools=[FLAT_ADD]).output
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": parts("Here.", RETURNED)}]
    return float(respond(endpoint, history, tools=[FLAT_ADD]).output_text == "5")


def messages_with_images(task, endpoint):
    def parts(text, url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return [{"type": "text", "text": text}, {"type": "image", "source": source}]

    history = [{"role": "user", "content": parts("Look.", SHOWN)}]
    (call,) = create(endpoint, history, tools=TOOLS).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": parts("Here.", RETURNED)}
    history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return float(create(endpoint, history, tools=TOOLS).content[0].text == "5")


def shades(images):
    return [image.getpixel((0, 0))[0] for image in images]


@pytest.mark.parametrize("run", [chat_with_images, responses_with_images, messages_with_images])
def test_a_vision_model_sees_an_agents_images_and_learns_with_them(run, tmp_path):
    given, parts, pixels = [], llava(), []
    parts["model"].model.vision_tower.register_forward_hook(lambda _, __, output: pixels.append(len(output[0])))

    def turns(rollout):
        return [CALL, "56"[rollout]]

    options = {"trace_dir": tmp_path}
    trained = train_agent(run, turns, options, on_request=lambda each: given.append(shades(each.images)), **parts)
    assert trained.run.rewards == [1, 0] and trained.run.log["grad_norm"] > 0
    assert {tuple(each) for each in given} == {(10,), (10, 200)} and set(pixels) == {4}
    (text,) = trained.texts()
    assert text.count("<|image_pad|>") == 8 and len(list(read_traces(tmp_path))) == 2
    trained.assert_loss_is_on_the_sampled_tokens()


def test_a_sampler_that_takes_no_images_hands_the_batch_to_lockstep(monkeypatch):
    monkeypatch.setattr(Speller, "takes_images", False)

    def run(task, endpoint):
        ask(endpoint, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": SHOWN}}]}], max_tokens=2)
        return 1

    trained = train_agent(run, ["5"], **llava())
    assert trained.run.trainer._vllm_met_images and not any(trained.logs)
    assert trained.run.rewards == [1, 1] and trained.texts()[0].count("<|image_pad|>") >= 4


def only_a_returned_image(task, endpoint):
    return chat_with_images(task, endpoint, first=None)


def test_a_model_that_cannot_see_does_without_an_image_that_it_asked_for_but_not_without_the_tasks():
    trained = train_agent(only_a_returned_image, [CALL, "5"])
    assert trained.run.rewards == [1, 1] and f"Here.\n{LEFT_OUT}" in trained.texts()[0]
    with pytest.raises(SetupError, match="reads only text"):
        train_agent(chat_with_images, [CALL, "5"])


PDF = "data:application/pdf;base64,AAAA"


def chat_with_a_file(endpoint):
    message = ask(endpoint, tools=[ADD]).choices[0].message
    file = {"type": "file", "file": {"file_data": PDF}}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [file]}
    return said(ask(endpoint, [*QUESTION, message, result], tools=[ADD]))["content"]


def responses_with_a_file(endpoint):
    (call,) = respond(endpoint, QUESTION, tools=[FLAT_ADD]).output
    file = {"type": "input_file", "file_data": PDF}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": [file]}
    return respond(endpoint, [*QUESTION, call, result], tools=[FLAT_ADD]).output_text


def messages_with_a_file(endpoint):
    (call,) = create(endpoint, QUESTION, tools=TOOLS).content
    file = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [file]}
    history = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return create(endpoint, history, tools=TOOLS).content[0].text


@pytest.mark.parametrize("agent", [chat_with_a_file, responses_with_a_file, messages_with_a_file])
def test_a_file_that_the_models_own_call_returns_is_left_out(agent):
    answer, trained = seen(agent, [CALL, "5"])
    (text,) = trained.texts()
    assert answer == "5" and "<tool_response>\n[file left out]\n</tool_response>" in text


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_file_is_refused_in_the_task_and_in_a_turn_of_the_models(role):
    messages = [*QUESTION, {"role": role, "content": [{"type": "file", "file": {"file_data": PDF}}]}]
    with pytest.raises(RequestError, match="no part of the type 'file'"):
        ClientRequest.read({"model": "policy", "messages": messages})


@pytest.mark.parametrize(("run", "can_see"), [(messages_with_images, True), (only_a_returned_image, False)])
def test_a_served_model_is_sent_the_images_that_it_takes(run, can_see):
    def answer(request):
        if not can_see and "image_url" in json.dumps(request):
            return refusal(400, "This is no vision model.")
        return "5" if len(request["messages"]) > 1 else CALL

    with chat_server(answer) as server, AgentEnv.agent(run, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, progress=False).results
    sent = json.dumps(server.requests[-1])
    assert result.solved and (SHOWN in sent, RETURNED in sent, LEFT_OUT in sent) == (can_see, can_see, not can_see)


@pytest.mark.parametrize(
    ("options", "text", "code"),
    [({}, "word " * 9000, "context_length_exceeded"), ({"max_turns": 1}, "?", "max_turns_exceeded")],
    ids=["tokens", "turns"],
)
def test_a_refusal_that_no_retry_can_mend_has_the_words_by_which_litellm_gives_up(options, text, code):
    errors = []

    def run(task, endpoint):
        ask(endpoint)
        for send in (ask, respond):
            with pytest.raises(openai.BadRequestError) as error:
                send(endpoint, [{"role": "user", "content": text}])
            errors.append((error.value.code, "this model's maximum context length is" in str(error.value).lower()))
        return 0

    train_agent(run, ["5"], ON_THREADS | options)
    assert errors == [(code, True)] * 4


def test_a_program_that_only_exits_when_it_is_refused_stops_training():
    def run(task, endpoint):
        with contextlib.suppress(openai.BadRequestError):
            respond(endpoint, tools=[{"type": "web_search"}])
        return 0

    with pytest.raises(SetupError, match="web_search"):
        train_agent(run, ["5"])


def _with_a_wrong_value(node):
    """Copies of a request, each with one part replaced or left out."""
    yield from (None, 1, "x", [], {}, [1], [{}], {"type": []})
    if isinstance(node, dict):
        for key, value in node.items():
            yield {name: each for name, each in node.items() if name != key}
            yield from (node | {key: other} for other in _with_a_wrong_value(value))
    elif isinstance(node, list):
        for at, value in enumerate(node):
            yield from ([*node[:at], other, *node[at + 1 :]] for other in _with_a_wrong_value(value))


_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": SHOWN.partition(",")[2]}}
_FORMAT = {"type": "json_schema", "description": "A sum.", "schema": {"type": "object"}}
_FULL_REQUESTS = {
    Responses: {
        "instructions": "Hi.",
        "previous_response_id": None,
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": SHOWN}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
            {"type": "function_call", "call_id": "1", "name": "add", "namespace": "maths", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+x"},
            {"type": "function_call_output", "call_id": "1", "output": "5"},
        ],
        "tools": [MATHS, PATCH],
        "tool_choice": {"type": "custom", "name": "patch"},
        "text": {"format": _FORMAT},
    },
    AnthropicMessages: {
        "system": [{"type": "text", "text": "Hi."}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_IMAGE]}]},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "tool", "name": "add"},
        "thinking": {"type": "adaptive"},
        "thread": {"type": "create", "previous_message_id": None},
        "stop_sequences": ["x"],
        "output_config": {"format": _FORMAT},
    },
}


@pytest.mark.parametrize("kind", _FULL_REQUESTS)
def test_a_request_with_any_part_wrong_is_answered_or_refused(kind):
    """Any other exception would stop training, or reach the client as a status 500 that it retries."""
    answer = Answer.of(Reply(assistant_message("So.", [("patch", 1), ("maths__add", {})]) | {"thinking": "Hm."}), 0)

    def is_answered(fields):
        try:
            request = ClientRequest.read((api := kind()).read(fields))
            History().read(request, str)
        except RequestError:
            return False
        return all(api.events(api.write(answer, request, fields), request))

    whole = _FULL_REQUESTS[kind] | {"model": "policy"}
    assert is_answered(whole) and set(map(is_answered, _with_a_wrong_value(whole))) == {True, False}
