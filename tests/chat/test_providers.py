"""Which servers get the user's key, and what providers add to OpenAI's form of a message."""

import copy
import json

import pytest

from agentenv_trl import AgentEnv, Judge, SetupError, WorldError, evaluate, read_traces
from agentenv_trl.chat.client import Client, ContextFullError, default_key
from agentenv_trl.core import runtime
from tests.agent.support import ADD, ON_THREADS, QUESTION, TASKS, ask
from tests.support.chat_server import by_last_words, chat_server, completion, refusal
from tests.support.worlds import Counter, counter_tasks

GATEWAY = "https://gateway.example/me/openai"
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        *[(url, True) for url in ("https://api.openai.com/v1", "https://EU.api.openai.com", f"{GATEWAY}/")],
        *[(f"http://{host}:8000/v1", True) for host in ("localhost", "127.0.0.1", "[::1]")],
        ("https://gateway.example:443/me/openai", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@other.example/v1", False),
        ("http://localhost.example/v1", False),
        ("https://gateway.example/me/other", False),
        ("http://gateway.example/me/openai", False),
    ],
)
def test_openais_key_is_only_for_openai_the_named_server_and_this_machine(url, gets_it, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_BASE_URL", GATEWAY)
    assert default_key(url) == ("secret" if gets_it else "")


@pytest.mark.parametrize(
    ("is_local", "key", "sent"),
    [(True, None, "Bearer secret"), (True, "", None), (False, None, None), (False, "k", "Bearer k")],
)
def test_a_server_gets_only_the_key_that_is_meant_for_it(is_local, key, sent, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "secret")
    monkeypatch.setenv("no_proxy", "" if is_local else "*")
    if not is_local:
        monkeypatch.setattr("agentenv_trl.chat.client.is_loopback", lambda host: False)
    with chat_server() as proxy, chat_server(lambda request: refusal(401, "Who?")) as server:
        monkeypatch.setenv("http_proxy", proxy.options["base_url"].removesuffix("/v1"))
        client = Client(server.options["base_url"], key)
        with pytest.raises(SetupError, match="Pass its key as `api_key`"):
            runtime.run(client.complete({}))
        runtime.run(client.close())
    assert (server.keys, proxy.keys) == ([sent], [])


def test_a_judges_verdict_is_read_from_its_text_parts():
    def answer(request):
        verdict = by_last_words(request)
        return completion([THINKING, *({"type": "text", "text": text} for text in (verdict[:5], verdict[5:]))])

    with chat_server(answer) as server:
        assert runtime.run(Judge("Be loud.", **server.options).score(TASKS[0], "Go!!")).reward == 0.2


def signed(number):
    """Every turn makes the same call, with the additions of Gemini, OpenRouter and Mistral."""
    call = {"id": f"theirs{number}", "type": "function", "function": {"name": "add", "arguments": '{"amount": 1}'}}
    return {
        "role": "assistant",
        "content": [THINKING, {"type": "text", "text": "Adding."}],
        "reasoning_details": [{"type": "reasoning.encrypted", "id": call["id"], "data": f"data{number}"}],
        "tool_calls": [call | {"extra_content": {"google": {"thought_signature": f"signature{number}"}}}],
    }


def forgetful_agent(task, endpoint):
    messages = copy.deepcopy(QUESTION)
    for _ in range(3):
        message = ask(endpoint, messages, tools=[ADD]).choices[0].message
        (call,) = message.tool_calls
        messages.append({"role": "assistant", "content": message.content, "tool_calls": [call.model_dump()]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Done."})
    return 1.0


@pytest.mark.parametrize("is_agent", [False, True])
def test_a_served_model_gets_its_turns_back_as_it_sent_them(is_agent, tmp_path):
    def answer(request):
        message = signed(len(request["messages"]) // 2) | {"refusal": None, "annotations": []}
        return 200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]}

    if is_agent:
        env = AgentEnv.agent(forgetful_agent, TASKS, trace_dir=tmp_path, **ON_THREADS)
    else:
        env = AgentEnv.local(Counter, counter_tasks(), trace_dir=tmp_path)
    with chat_server(answer) as server, env:
        evaluate(env, limit=1, rollouts=1, progress=False, **server.options)
    history = server.requests[-1]["messages"][-4:]
    assert history[::2] == [signed(0), signed(1)]
    assert [result["tool_call_id"] for result in history[1::2]] == ["theirs0", "theirs1"]
    (trace,) = read_traces(tmp_path)
    first = trace.transcript().completion[0]
    assert (trace.reward, first["content"], first["reasoning_content"]) == (1, "Adding.", "Hm.")
    assert "signature" not in json.dumps(first)


@pytest.mark.parametrize("padding", [0, 265, 365])
@pytest.mark.parametrize(("status", "words"), [(401, ""), (502, ""), (200, ""), (200, "context length"), (413, "")])
def test_what_a_server_repeats_of_the_key_or_the_url_is_hidden(status, words, padding):
    quoted = f"{words}{' ' * padding} Bearer hush-of-the-key for me:hush@host/v1?token=hush%2Fof%2Bit (hush/of+it) ends"
    with chat_server(lambda request: refusal(status, quoted)) as server:
        url = server.options["base_url"].replace("//", "//me:hush@") + "?token=hush%2Fof%2Bit"
        client = Client(url, "hush-of-the-key", retries=0)
        with pytest.raises((SetupError, WorldError, ContextFullError)) as failure:
            runtime.run(client.complete({}))
        runtime.run(client.close())
    assert "hus" not in str(failure.value)
    assert padding or "Bearer *** for ***:***@host/v1?token=*** (***) ends" in str(failure.value)


@pytest.mark.parametrize("parser", ["json", "python-call-list"])
def test_a_call_that_transformers_serve_cannot_parse_is_malformed_and_stops_nothing(parser):
    """That server answers with the status 400 and its parser's error, which quotes the model."""
    from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

    with pytest.raises(ValueError) as unparsed:
        CONTENT_PARSERS[parser]('{"name": "seed stop context length </tool_call><tool_call>{', {})
    with (
        chat_server(lambda request: (400, {"detail": str(unparsed.value)})) as server,
        AgentEnv.local(Counter, counter_tasks()) as env,
    ):
        result = evaluate(env, **server.options, split="train", limit=2, rollouts=1)
    assert (result.summary.endings, len(server.requests)) == ({"malformed": 2}, 2)
