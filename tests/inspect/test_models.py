"""Local and served models are held to what the real trainer does with the same turns."""

import contextlib
import functools
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from peft import LoraConfig, get_peft_model

from agentenv_trl import AgentEnv, SetupError, World, tool
from agentenv_trl.chat import client
from agentenv_trl.inspect.evaluation import evaluate
from agentenv_trl.runs.trace_reader import read_traces
from tests.agent.support import ask, said
from tests.support.chat_server import chat_server
from tests.support.training import View, call, next_turn, spell, tiny_model, tiny_tokenizer, train
from tests.support.worlds import Counter, counter_tasks

STOP = "</tool_call>"
ONE, TWO = call("add", amount=1), call("add", amount=2)
SCRIPTS = {
    "nothing after the end": ([ONE, TWO, ONE], 400),
    "one call to a turn": ([[ONE, TWO, "<done>"], "It is 1."], 400),
    "done with a call": ([["Enough. <done>", ONE], TWO], 400),
    "done alone": ([ONE, "Over. <DONE>"], 400),
    "mistakes": ([call("sub"), call("add", amount="x"), call("add", amount=3)], 900),
    "malformed": ([ONE, "<tool_call>\n{add 2}\n</tool_call>"], 400),
    "a call cut short": ([ONE, TWO], 110),
    "a result that does not fit": ([ONE, TWO], 45),
    "a reply cut short": (["word " * 100], 40),
}
OPTIONS = {"limit": 1, "rollouts": 2, "progress": False, "chat_template_kwargs": {"enable_thinking": False}}


class Listens(Counter):
    def score(self, reply):
        return super().score(reply) + len(reply) / 1000


@functools.cache
def tokenizer():
    return tiny_tokenizer()


def first_episode(tmp_path, play):
    with AgentEnv.local(Listens, counter_tasks(), trace_dir=tmp_path) as env:
        play(env)
    trace = min(read_traces(tmp_path), key=lambda each: each.rollout or 0)  # An evaluation writes each as it ends.
    calls = [(each["name"], each["arguments"], each["result"]) for each in trace.transcript().calls]
    return {"ending": trace.ending, "reward": trace.reward, "calls": calls}, trace.transcript().completion


@pytest.fixture(scope="module", params=SCRIPTS)
def trained(request, tmp_path_factory):
    script, budget = SCRIPTS[request.param]
    runs = []
    episode, messages = first_episode(
        tmp_path_factory.mktemp("train"),
        lambda env: runs.append(train(env, script, rollouts=2, max_completion_length=budget)),
    )
    return script, budget, episode, messages, {view.text for view in runs[0].views}


def written(script, prompt):
    return spell(next_turn(script, View(prompt, 0)), tokenizer().chat_template)


def scripted_model(script, prompts):
    """Real `generate`, with its real stops, on logits that spell the script."""
    model = tiny_model(tokenizer())
    generate = model.generate

    def steered(input_ids, attention_mask, **options):
        texts = [tokenizer().decode(ids[mask.bool()]) for ids, mask in zip(input_ids, attention_mask, strict=True)]
        prompts.update(texts)
        turns = [tokenizer().encode(written(script, text) + tokenizer().eos_token) for text in texts]

        def steer(ids, scores):
            wanted = [turn[min(ids.shape[1] - input_ids.shape[1], len(turn) - 1)] for turn in turns]
            return torch.nn.functional.one_hot(torch.tensor(wanted), scores.shape[1]).log()

        options["logits_processor"] = [steer, *options["logits_processor"]]
        return generate(input_ids=input_ids, attention_mask=attention_mask, **options)

    model.generate = steered
    return model


def test_a_local_model_plays_as_in_training(tmp_path, trained):
    script, budget, *expected = trained
    model = scripted_model(script, prompts := set())
    options = OPTIONS | {"tokenizer": tokenizer(), "max_completion_length": budget}
    assert [*first_episode(tmp_path, lambda env: evaluate(env, model, **options)), prompts] == expected
    assert model.training


def test_saved_models_and_adapters_load(tmp_path):
    tiny_model(tokenizer()).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    model = tiny_model(tokenizer())
    model.name_or_path = str(tmp_path / "base")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=1000)
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")

    def text(folder, name, **options):
        options |= OPTIONS | {"max_completion_length": 12}
        return first_episode(tmp_path / name, lambda env: evaluate(env, tmp_path / folder, **options))[1]

    assert text("base", "a") == text("base", "b") != text("base", "c", seed=1)
    assert text("base", "d", temperature=0) != text("adapter", "e", temperature=0)
    (tmp_path / "empty").mkdir()
    with pytest.raises(SetupError, match="Cannot load the model"):
        text("empty", "f")


def completion(script, request, parses):
    """What a server makes of a scripted turn. One that `parses` does as vLLM's hermes parser does."""
    messages = json.loads(json.dumps(request["messages"]))
    for function in (each["function"] for message in messages for each in message.get("tool_calls", ())):
        function["arguments"] = json.loads(function["arguments"])
    from agentenv_trl.chat.templates import training_template

    options = {"tools": request["tools"], "chat_template": training_template(tokenizer()), "tokenize": False}
    prompt = tokenizer().apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, **options)
    text = written(script, prompt)
    stopped = "stop" in request and STOP in text
    ids = tokenizer().encode(text.partition(STOP)[0] + STOP if stopped else text + tokenizer().eos_token)
    cut = len(ids) > request.get("max_tokens", 10**6)
    ids = ids[: request.get("max_tokens")]
    text = tokenizer().decode(ids, skip_special_tokens=True).removesuffix(STOP if stopped else "")
    message = {"content": text}
    before, tag, body = text.partition("<tool_call>")
    with contextlib.suppress(ValueError):
        if parses and tag:
            parsed = json.loads(body.partition(STOP)[0])
            function = {"name": parsed["name"], "arguments": json.dumps(parsed["arguments"])}
            message = {"content": before.strip() or None, "tool_calls": [{"id": "c", "function": function}]}
    usage = {"prompt_tokens": len(tokenizer().encode(prompt)), "completion_tokens": len(ids)}
    return 200, {"choices": [{"message": message, "finish_reason": "length" if cut else "stop"}], "usage": usage}


@contextlib.contextmanager
def server(answer):
    """Yields its URL and the requests that it got."""
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "served"}]})

        def do_POST(self):
            assert self.path == "/v1/chat/completions"
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                requests.append({**request, "key": self.headers["Authorization"], "headers": str(self.headers)})
                self.reply(*answer(request))

        def reply(self, status, content, pause_ms=1):
            self.send_response(status)
            self.send_header("retry-after-ms", str(pause_ms))
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}", requests
        finally:
            http.shutdown()


def served_episode(tmp_path, answer, **options):
    with server(answer) as (url, requests):
        options = OPTIONS | {"rollouts": 1, "base_url": url} | options
        return first_episode(tmp_path, lambda env: evaluate(env, **options))[0], requests


@pytest.mark.parametrize("parses", [True, False])
def test_a_served_model_plays_as_in_training(tmp_path, trained, parses):
    script, budget, expected, _, _ = trained
    answer = functools.partial(completion, script, parses=parses)
    episode, requests = served_episode(tmp_path, answer, max_completion_length=budget)
    assert episode == expected
    assert len(requests) <= len(episode["calls"]) + (episode["ending"] != "finished")
    assert (requests[0]["model"], requests[0]["stop"], requests[0]["key"]) == ("served", [STOP], None)


def test_a_call_drafted_while_thinking_is_not_run(tmp_path):
    draft = f"<think>Maybe {spell(ONE, '')}? No.</think>"
    answer = functools.partial(completion, [[draft, call("add", amount=3), TWO]], parses=False)
    assert served_episode(tmp_path, answer)[0]["calls"] == [("add", {"amount": 3}, "count = 3")]


@pytest.mark.parametrize("parsed", [True, False])
@pytest.mark.parametrize(
    "value",
    ["[" * 1500, "[" * 1500 + "]" * 1500, "[" * 600 + "]" * 600, json.dumps("[" * 1500)],
    ids=["open", "closed", "deep", "as text"],
)
def test_a_served_call_of_many_brackets_is_malformed(tmp_path, parsed, value):
    class Lists(Counter):
        @tool
        def add(self, amount: list) -> str:
            """Add."""

    arguments = f'{{"amount": {value}}}'
    message = {"content": f'<tool_call>{{"name": "add", "arguments": {arguments}}}{STOP}'}
    if parsed:
        message = {"tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    with (
        server(lambda _: (200, {"choices": [{"message": message}]})) as (url, _),
        AgentEnv.local(Lists, counter_tasks(), trace_dir=tmp_path) as env,
    ):
        evaluate(env, base_url=url, **OPTIONS)
    assert [(trace.ending, trace.reward) for trace in read_traces(tmp_path)] == [("malformed", 0)] * 2


def test_several_calls_in_a_turn_can_be_allowed(tmp_path):
    answer = functools.partial(completion, [[ONE, TWO]], parses=False)
    episode, requests = served_episode(tmp_path, answer, stop_at_tool_call=False)
    assert (episode["reward"], len(requests)) == (1, 1)


def test_a_strict_busy_server_is_accommodated(tmp_path):
    busy = [429, 503]

    def answer(request):
        if busy:
            return busy.pop(), {}
        if unknown := request.keys() & {"top_k", "include_stop_str_in_output", "stop"}:
            return 400, {"error": f"Unknown parameter {min(unknown)}"}
        if "max_tokens" in request:
            return 400, {"error": "max_tokens is not supported. Use max_completion_tokens."}
        return completion([[call("add", amount=3), ONE]], request, parses=False)

    episode, requests = served_episode(tmp_path, answer, api_key="key", output=None)
    assert (episode["reward"], requests[-1]["key"], requests[-1]["max_completion_tokens"]) == (1, "Bearer key", 4096)


def solve(request):
    return completion([call("add", amount=3)], request, parses=True)


@pytest.mark.parametrize("key", [None, "key"])
def test_a_server_gets_none_of_the_users_openai_account(key, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: secret\nauthorization: Bearer secret")
    monkeypatch.setenv("OPENAI_ORG_ID", "secret")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "secret")
    _, (request,) = served_episode(tmp_path, solve, api_key=key)
    assert (request["key"], "secret" in request["headers"]) == (key and "Bearer key", False)


def test_a_long_rate_limit_is_waited_out_at_the_pace_that_the_server_asks_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(client, "_BACKOFF", lambda _: 10**6)  # a client that ignored the header would give up
    busy = [(429, {})] * 40
    episode, requests = served_episode(tmp_path, lambda request: busy.pop() if busy else solve(request))
    assert (episode["reward"], len(requests), caplog.text.count("HTTP 429")) == (1, 41, 1)


def test_a_rate_limit_that_never_lifts_stops_the_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_RATE_LIMIT_SECONDS", 0)
    with pytest.raises(SetupError, match=r"(?s)429.*`concurrency`"):
        served_episode(tmp_path, lambda request: (429, {}))


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "repetition_penalty": 1.1}])
def test_a_server_is_told_every_sampling_setting_so_that_the_models_defaults_do_not_apply(tmp_path, options):
    expected = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1} | options
    assert served_episode(tmp_path, solve, **options)[1][0].items() >= expected.items()


@pytest.mark.parametrize(("field", "spelling"), [("top_p", "`top_p`"), ("top_p", "topP"), ("repetition_penalty", None)])
def test_a_refused_sampling_setting_is_left_out_only_if_it_is_off(tmp_path, field, spelling):
    def answer(request):
        return (400, {"error": f"{spelling or field} is not supported"}) if field in request else solve(request)

    assert served_episode(tmp_path, answer)[0]["reward"] == 1
    with pytest.raises(SetupError, match=f"`{field}`, leave it at 1"):
        served_episode(tmp_path, answer, **{field: 0.9})


def test_a_local_model_gets_the_sampling_settings(tmp_path):
    def text(name, **options):
        options |= OPTIONS | {"max_completion_length": 12, "tokenizer": tokenizer()}
        return first_episode(tmp_path / name, lambda env: evaluate(env, tiny_model(tokenizer()), **options))[1]

    greedy = text("greedy", temperature=0)
    assert text("narrow", top_p=1e-6) == greedy != text("wide")
    assert text("rewarded", temperature=0, repetition_penalty=0.01) != greedy


@pytest.mark.parametrize("options", [{"top_p": 0}, {"top_p": 95}, {"repetition_penalty": 0}])
def test_a_sampling_setting_out_of_range_is_refused(options):
    with pytest.raises(SetupError, match=f"`{min(options)}` must be"):
        evaluate("wordle", policy="random", **options)


def test_a_full_context_is_the_end_of_the_budget(tmp_path):
    def answer(request):
        if "max_tokens" in request or len(request["messages"]) > 1:
            return 400, {"error": "This model's maximum context length is 300 tokens."}
        return completion([ONE], request, parses=True)

    episode, _ = served_episode(tmp_path, answer)
    assert (episode["ending"], len(episode["calls"])) == ("token_budget", 1)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((401, {}), "OPENAI_API_KEY"),
        ((429, {"error": {"code": "insufficient_quota"}}), "Check your quota"),
        ((429, {}, 3_600_000), "Check your quota"),
        ((400, {"error": "auto tool choice requires --tool-call-parser"}), "Start vLLM with"),
        ((400, {"error": "maximum context length"}), "does not fit"),
        ((200, {"choices": [{}]}), "no chat completion"),
        ((200, "hello"), "no JSON object"),
    ],
)
def test_a_failing_server_stops_the_evaluation_and_scores_nothing(tmp_path, reply, words):
    with pytest.raises(SetupError, match=words):
        served_episode(tmp_path, lambda request: reply)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "failure",
    [
        (500, {"error": "out of memory"}),
        (200, {"error": {"message": "The provider is down."}}),
        (200, {"choices": []}),
        (200, {"choices": [{"message": {"content": ""}, "finish_reason": "error"}]}),
    ],
)
@pytest.mark.parametrize("kind", ["table", "agent"])
def test_a_servers_own_failure_is_tried_again_and_is_then_a_fault(failure, kind):
    tries = []

    def answer(request):
        tries.append(question := request["messages"][-1]["content"])
        return failure if question == "down" or tries.count(question) == 1 else "1"

    def run(task, endpoint):
        return float(said(ask(endpoint, task.messages))["content"])

    rows = [{"prompt": word, "id": word} for word in ("down", "shaky")]
    env = AgentEnv.agent(run, rows) if kind == "agent" else AgentEnv.from_dataset(rows, reward=lambda reply, row: 1)
    with chat_server(answer) as mock, env:
        results = evaluate(env, "mock", base_url=mock.options["base_url"], rollouts=1, progress=False).results
    assert [(result.reward, result.fault) for result in results] == [(None, "model_error"), (1, None)]


def test_a_server_that_is_down_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match=r"Cannot reach http://127\.0\.0\.1"):
            evaluate("wordle", base_url=f"http://me:hidden@127.0.0.1:{reserved.getsockname()[1]}")


class Sums(World):
    @tool
    def total(self, items: list[int], label: str) -> int:
        """Add up."""
        return sum(items)

    def score(self, reply):
        return float([(each.arguments, each.result) for each in self.calls] == [({"items": [1, 2], "label": "7"}, "3")])


@pytest.mark.parametrize("parses", [True, False])
def test_arguments_are_read_as_in_training(parses):
    script = [call("total", items="[1, 2]", label="7")]
    with (
        AgentEnv.local(Sums, counter_tasks()) as env,
        server(lambda each: completion(script, each, parses)) as (url, _),
    ):
        assert train(env, script).rewards == [1] * 4
        assert evaluate(env, base_url=url, **OPTIONS).summary.reward.value == 1


def test_a_served_model_hears_the_users_next_turn(tmp_path):
    answer = functools.partial(completion, [ONE, "One so far."], parses=True)
    with AgentEnv.local(Listens, counter_tasks(turns=["Sure?"])) as env, server(answer) as (url, requests):
        assert evaluate(env, base_url=url, **OPTIONS | {"rollouts": 1}).summary.endings == {"reply": 1}
    assert [message["role"] for message in requests[-1]["messages"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert [message["content"] for message in requests[-1]["messages"][-2:]] == ["One so far.", "Sure?"]
