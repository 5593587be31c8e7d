"""The endpoint as OpenAI's own client sees it."""

import asyncio
import json
import threading
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

from agentenv_trl import SetupError
from agentenv_trl.agent.episode import AgentEpisode
from tests.agent.support import (
    ADD,
    CALL,
    ON_THREADS,
    QUESTION,
    THINKING,
    THOUGHT,
    ask,
    client_of,
    said,
    seen,
    train_agent,
)


def test_a_turn_may_hold_reasoning_words_and_several_calls():
    response, trained = seen(lambda e: ask(e, tools=[ADD]), [f"{THOUGHT}Twice.\n{CALL}\n{CALL}"], **THINKING)
    (choice,) = response.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Twice.")
    assert choice.message.reasoning_content.strip() == "I should add."
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"a": 2, "b": 3}] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2
    ((ids, mask),) = trained.segments()
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (mask.index(1), sum(mask), len(ids))


@pytest.mark.parametrize("stop_at_tool_call", [True, False])
def test_a_request_for_one_call_stops_at_the_first(stop_at_tool_call):
    response, trained = seen(
        lambda e: ask(e, tools=[ADD], parallel_tool_calls=False),
        [f"{CALL}\n{CALL}"],
        trainer_kwargs={"stop_at_tool_call": stop_at_tool_call},
    )
    assert len(response.choices[0].message.tool_calls) == 1
    trained.assert_loss_is_on_the_sampled_tokens()


def test_a_stream_gives_the_same_completion():
    def streamed(endpoint):
        fields = {"model": endpoint.model, "messages": QUESTION, "stream_options": {"include_usage": True}}
        tools = [ADD]
        chunks = list(client_of(endpoint).chat.completions.create(**fields, tools=tools, stream=True))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        return state.get_final_completion(), ask(endpoint, tools=tools)

    (one, other), _ = seen(streamed, [f"Twice.\n{CALL}\n{CALL}"])
    parts = [
        (
            each.usage,
            choice.finish_reason,
            choice.message.content,
            [c.function.arguments for c in choice.message.tool_calls],
        )
        for each in (one, other)
        for choice in each.choices
    ]
    assert parts[0] == parts[1]


@pytest.mark.parametrize("stop", ["Observation: ", ["never", "Observation: "]])
def test_a_stop_string_ends_the_reply_but_not_the_reasoning(stop):
    turn = "<think>\nObservation: soon.\n</think>\n\nAct.\nObservation: made up"
    response, trained = seen(lambda e: ask(e, stop=stop), [turn], **THINKING)
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("Act.\n", "stop")
    trained.assert_loss_is_on_the_sampled_tokens()
    assert trained.texts()[0].endswith("Act.\nObservation: <|im_end|>")
    assert trained.run.log["completions/clipped_ratio"] == 0


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_request_may_limit_its_reply(field):
    response, _ = seen(lambda e: ask(e, **{field: 3}), ["abcdefgh"])
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("abc", "length")


@pytest.mark.parametrize(
    ("turn", "fields", "finish_reason"),
    [
        ("<tool_call>\n{oops\n</tool_call>", {"tools": [ADD]}, "stop"),
        (CALL, {}, "stop"),
        (CALL, {"tools": [ADD], "tool_choice": "none"}, "stop"),
        ("Done. <done>", {"tools": [ADD]}, "stop"),
    ],
)
def test_what_is_no_call_reaches_the_agent_as_text(turn, fields, finish_reason):
    response, _ = seen(lambda e: ask(e, **fields), [turn])
    (choice,) = response.choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (turn, None, finish_reason)


def test_a_call_that_was_cut_short_is_not_made():
    response, _ = seen(lambda e: ask(e, tools=[ADD], max_tokens=len(CALL) - 23), [CALL])
    assert (response.choices[0].message.tool_calls, response.choices[0].finish_reason) == (None, "length")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}]}]
UNSUPPORTED = [
    ({"n": 2}, "n"),
    ({"logprobs": True}, "logprobs"),
    ({"response_format": {"type": "grammar"}}, "response_format"),
    ({"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "tool_choice"),
    ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools"),
    ({"messages": IMAGE}, "messages"),
    ({"model": "gpt-4o"}, "model"),
]
INVALID = [({"messages": []}, "messages"), ({"max_tokens": 0}, "max_tokens"), ({"stop": [1]}, "stop.0")]


def test_a_request_that_cannot_be_honoured_gets_openais_form_of_error():
    def errors(endpoint):
        found = []
        for fields, _ in UNSUPPORTED + INVALID:
            with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as error:
                ask(endpoint, **fields)
            found.append((error.value.param, error.value.type))
        ask(endpoint, temperature=0, top_p=0.1, seed=1, n=1, logprobs=False, user="me")
        return found

    found, trained = seen(errors, ["5"])
    assert found == [(param, "invalid_request_error") for _, param in UNSUPPORTED + INVALID]
    trained.assert_loss_is_on_the_sampled_tokens()


@pytest.mark.parametrize(
    ("request_it", "words"),
    [
        (lambda e: ask(e, n=2), "cannot honour n=2"),
        (lambda e: client_of(e).embeddings.create(model=e.model, input="?"), "no POST /v1/embeddings"),
    ],
)
def test_an_agent_that_dies_of_an_unsupported_request_stops_training_and_is_no_loss(request_it, words):
    with pytest.raises(SetupError, match=words):
        train_agent(lambda task, endpoint: ask(endpoint) and request_it(endpoint), ["5"])


def test_odd_bodies_are_refused_or_read():
    deep = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "[" * 500 + "]" * 500}}]}
    bodies = [b"{", b"[]", b"[" * 100_000, b" " * (33 << 20)]
    for messages in ([deep], *([{"role": "user", "content": text}] for text in (" " * (9 << 20), "\ud800"))):
        bodies.append(json.dumps({"model": "policy", "messages": messages}).encode())

    def statuses(endpoint):
        url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {endpoint.api_key}"}
        return [httpx.post(url, content=body, headers=headers).status_code for body in bodies]

    assert seen(statuses, ["5"])[0] == [400, 400, 400, 413, 400, 413, 200]


def test_each_rollout_has_its_own_key_which_dies_with_it():
    endpoints, refused = [], []

    def run(task, endpoint):
        for earlier in endpoints[:2] if len(endpoints) >= 2 else ():
            with pytest.raises(openai.AuthenticationError):
                ask(earlier)
            refused.append(earlier)
        endpoints.append(endpoint)
        port = urlsplit(endpoint.base_url).port
        listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listening if each.laddr.port == port] == ["127.0.0.1"]
        assert [model.id for model in client_of(endpoint).models.list()] == [endpoint.model]
        return float(bool(ask(endpoint)))

    assert train_agent(run, ["5"], ON_THREADS, steps=2).run.rewards == [1] * 4
    assert len({each.api_key for each in endpoints}) == len(refused) == 4
    assert endpoints[0].api_key not in repr(endpoints[0])
    port = urlsplit(endpoints[0].base_url).port
    assert not [
        each for each in psutil.Process().net_connections() if (each.status, each.laddr.port) == ("LISTEN", port)
    ]


def test_a_retry_after_a_timeout_is_not_sampled_again():
    """The sampler holds its first reply until the client's second try has arrived."""
    tries, has_retried = [], threading.Event()

    def on_try(request):
        tries.append(request)
        if request.headers["x-stainless-retry-count"] != "0":
            request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], 60)
            has_retried.set()

    def run(task, endpoint):
        http = openai.DefaultHttpxClient(event_hooks={"request": [on_try]})
        client = client_of(endpoint, timeout=0.2, max_retries=5, http_client=http)
        return float(said(client.chat.completions.create(model=endpoint.model, messages=QUESTION))["content"] == "5")

    trained = train_agent(run, ["5", "6"], ON_THREADS, on_request=lambda request: has_retried.wait(60))
    assert len(tries) > 2 and trained.run.rewards == [1, 1]
    assert [len(requests) for requests in trained.logs[0].values()] == [1, 1]
    trained.assert_loss_is_on_the_sampled_tokens()


@pytest.mark.parametrize(("hang_ups", "replies"), [(1, ["5"]), (2, ["5", "6"])])
def test_a_client_that_hangs_up_gets_the_reply_that_it_missed_and_a_waiting_request_is_dropped(
    hang_ups, replies, monkeypatch
):
    """The sampler holds the first request. A second one, which is another question, is still in the queue."""
    all_hung_up, hung_up, complete = threading.Event(), threading.Semaphore(0), AgentEpisode.complete
    questions = [QUESTION, [{"role": "user", "content": "Never mind."}]][:hang_ups]

    async def watched(*arguments):
        try:
            return await complete(*arguments)
        except asyncio.CancelledError:
            hung_up.release()
            raise

    def hold(request):
        if not all_hung_up.is_set():
            assert all(hung_up.acquire(timeout=60) for _ in range(2 * hang_ups))
            all_hung_up.set()

    def run(task, endpoint):
        for question in questions:
            with pytest.raises(openai.APITimeoutError):
                ask(endpoint, question, timeout=3)
        all_hung_up.wait(60)
        return float([said(ask(endpoint))["content"] for _ in replies] == replies)

    monkeypatch.setattr(AgentEpisode, "complete", watched)
    trained = train_agent(run, ["5", "6"], ON_THREADS, on_request=hold)
    assert trained.run.rewards == [1, 1] and trained.run.log["segments"] == len(replies)


def test_a_retry_of_a_reply_that_was_sent_gets_it_again_and_asking_anew_gets_another():
    def thrice(endpoint):
        headers = [{}, {"x-stainless-retry-count": "1"}, {}]
        return [said(ask(endpoint, extra_headers=each))["content"] for each in headers]

    replies, trained = seen(thrice, ["5", "6"])
    assert replies == ["5", "5", "6"] and len(trained.segments()) == 2
    trained.assert_loss_is_on_the_sampled_tokens()


def test_an_agents_own_limit_on_a_reply_is_not_the_episode_running_out():
    def run(task, endpoint):
        answer = said(ask(endpoint))
        ask(endpoint, [{"role": "user", "content": "Sure?"}], max_tokens=1)
        return float(answer["content"] == "5")

    trained = train_agent(run, lambda rollout: ["56"[rollout], "Yes."], mask_truncated_completions=True)
    log = trained.run.log
    assert log["out_of_tokens_rate"] == log["completions/clipped_ratio"] == 0 and log["grad_norm"] > 0
    trained.assert_loss_is_on_the_sampled_tokens()
