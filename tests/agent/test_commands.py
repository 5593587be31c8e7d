"""`check`, `eval`, `train`, traces and the report, for an agent."""

import contextlib
import itertools
import json
import subprocess
import sys

import openai
import pytest

from agentenv_trl import AgentEnv, SetupError, check, evaluate, good_episodes, read_traces, report
from agentenv_trl.inspect.reports.transcripts import _rollout
from agentenv_trl.worlds.wordle import reduced_tasks
from recipes.grpo_wordle_agent import play_wordle
from tests.agent.support import ADD, CALL, QUESTION, TASKS, ask, said, train_agent, train_env
from tests.agent.test_frameworks import with_openai
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.recipes import ROOT
from tests.support.training import tiny_model, tiny_tokenizer
from tests.support.wordle_player import wordle_player

_counter = itertools.count()
_PLAIN_CRASH = "crashes", "warning", "All runs with plain replies crashed (1), the first with TypeError"
_CALL_CRASH = "crashes", "warning", "All runs with calls crashed (1), the first with ZeroDivisionError"


def _catches_a_refusal(task, endpoint):
    with contextlib.suppress(openai.BadRequestError):
        ask(endpoint, n=2)
    return bool(ask(endpoint))


@pytest.mark.parametrize(
    ("run", "name", "status", "words"),
    [
        (lambda task, endpoint: 1, "episodes", "failed", "endpoint.base_url"),
        (lambda task, endpoint: task.missing, "episodes", "failed", "AttributeError"),
        (lambda task, endpoint: ask(endpoint, n=2), "episodes", "failed", "n=2"),
        (_catches_a_refusal, "requests", "failed", "n=2"),
        (lambda task, endpoint: ask(endpoint) and None, "episodes", "failed", "every path"),
        (lambda task, endpoint: ask(endpoint).missing, "crashes", "warning", "All runs crashed"),
        (lambda task, endpoint: bool(ask(endpoint, tools=[ADD]).choices[0].message.tool_calls[0]), *_PLAIN_CRASH),
        (lambda task, endpoint: 1 / (not ask(endpoint, tools=[ADD]).choices[0].message.tool_calls), *_CALL_CRASH),
        (lambda task, endpoint: ask(endpoint) and -1, "crashes", "failed", "crash_reward"),
        (lambda task, endpoint: ask(endpoint) and next(_counter), "determinism", "warning", "another way"),
    ],
)
def test_check_finds_what_would_spoil_a_run(run, name, status, words):
    with AgentEnv.agent(run, TASKS) as env:
        finding = check(env)[name]
        assert not env.counts
    assert finding.status == status and words in str(finding)


@pytest.mark.parametrize(("context", "status"), [(4096, "passed"), (16, "failed")])
def test_check_measures_the_first_request_against_the_context(context, status):
    model = tiny_model(tokenizer := tiny_tokenizer())
    model.config.max_position_embeddings = context
    with AgentEnv.agent(with_openai, TASKS) as env, pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentenv_trl.chat.renderer.load_config_and_tokenizer", lambda *_: (model.config, tokenizer))
        assert check(env, "tiny")["template"].status == status


def test_a_local_model_is_evaluated_on_an_agent_as_on_the_world(tmp_path):
    model, tokenizer = wordle_player()
    options = {"tokenizer": tokenizer, "temperature": 0, "rollouts": 1, "progress": False}
    with AgentEnv.agent(play_wordle, reduced_tasks()) as agent, AgentEnv.local("wordle", reduced_tasks()) as world:
        ours, theirs = evaluate(agent, model, output=tmp_path, **options), evaluate(world, model, **options)
        assert evaluate(agent, model, output=tmp_path, **options).resumed == 16
    assert [each.reward for each in ours.results] == [each.reward for each in theirs.results]
    assert 0 < ours.summary.solve_rate.value < 1


def test_a_served_model_is_evaluated_on_an_agent():
    def answer(request):
        return "5" if request["messages"][-1]["role"] == "tool" else CALL + CALL

    with chat_server(answer) as server, AgentEnv.agent(with_openai, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, temperature=0.5, progress=False).results
    assert result.solved
    request = server.requests[-1]
    assert (request["model"], request["temperature"], request["tools"]) == ("mock", 0.5, [ADD])
    assert server.requests[0]["max_tokens"] == 32_768
    _, turn, *results = request["messages"]
    assert [call["id"] for call in turn["tool_calls"]] == [each["tool_call_id"] for each in results]
    assert {call["type"] for call in turn["tool_calls"]} == {"function"}


def test_a_resumed_evaluation_keeps_its_budget(tmp_path):
    with chat_server(lambda request: "5") as server, AgentEnv.agent(with_openai, TASKS) as env:
        options = {**server.options, "output": tmp_path, "progress": False}
        evaluate(env, rollouts=1, max_completion_length=4096, **options)
        assert not evaluate(env, rollouts=2, **options).mixed
        stored = json.loads((tmp_path / "eval.json").read_text())
        stored["made_from"]["release"] = None
        (tmp_path / "eval.json").write_text(json.dumps(stored))
        (change,) = evaluate(env, rollouts=3, allow_changes=True, **options).mixed
    assert "another release" in change and [request["max_tokens"] for request in server.requests] == [4096] * 3


def test_an_agent_in_a_mix_raises_no_worlds_budget():
    table = AgentEnv.from_dataset([{"question": "What is 1 + 4?", "answer": 5}], reward="numeric")
    parts = {"agent": AgentEnv.agent(with_openai, TASKS), "table": table}
    with chat_server(lambda request: "5") as server, AgentEnv.mix(parts) as env:
        evaluate(env, **server.options, rollouts=1, progress=False)
    assert [request["max_tokens"] for request in server.requests] == [4096] * 2


def test_an_agents_budget_may_be_more_than_a_provider_allows_one_reply():
    def answer(request):
        return refusal(400, "max_tokens is too large: 32768.") if request.get("max_tokens", 0) > 16_384 else "5"

    with chat_server(answer) as server, AgentEnv.agent(with_openai, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, progress=False).results
    assert result.solved


@pytest.mark.parametrize("response", [refusal(400, "maximum context length"), completion(CALL)])
def test_a_served_model_runs_out_of_tokens_as_in_training(response):
    def answer(request):
        return response if len(request["messages"]) > 1 else CALL

    with chat_server(answer) as server, AgentEnv.agent(with_openai, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, max_completion_length=50, progress=False).results
    assert (result.ending, result.reward) == ("token_budget", 0)


def test_a_served_model_pays_for_the_last_message_of_each_new_history_as_in_training():
    def run(task, endpoint):
        for page in range(9):
            ask(endpoint, [{"role": "user", "content": f"{page} " * 200}])
        return 1

    def answer(request):
        status, body = completion("5")
        return status, body | {"usage": {"prompt_tokens": 400, "completion_tokens": 1}}

    with chat_server(answer) as server, AgentEnv.agent(run, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, max_completion_length=1000, progress=False).results
    assert (result.ending, result.reward, len(server.requests)) == ("token_budget", 0, 4)


def test_a_served_model_does_not_pay_for_the_template_of_a_new_history():
    def run(task, endpoint):
        return all(ask(endpoint, [{"role": "user", "content": f"{n}+1?"}]) for n in range(10))

    def answer(request):
        status, body = completion("5")
        return status, body | {"usage": {"prompt_tokens": 34, "completion_tokens": 2}}

    with chat_server(answer) as server, AgentEnv.agent(run, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, max_completion_length=100, progress=False).results
    assert result.reward == 1


def test_traces_and_the_report_show_calls_rewrites_and_crashes(tmp_path):
    def run(task, endpoint):
        reward = with_openai(task, endpoint)
        summary = said(ask(endpoint, [*QUESTION, {"role": "user", "content": "Sum up."}]))
        return reward / int(summary["content"])

    train_agent(run, lambda rollout: [CALL, "5", "10"[rollout]], {"trace_dir": tmp_path})
    won, crashed = read_traces(tmp_path)
    transcript = won.transcript()
    assert (transcript.prompt, transcript.tools) == (QUESTION, [ADD])
    assert [(call["name"], call["result"]) for call in transcript.calls] == [("add", "5")]
    assert transcript.completion[3] == {"role": "user", "content": "Sum up.", "follows": 1}
    assert [kind for kind, _ in _rollout(won)["blocks"]] == [
        "call",
        "result",
        "assistant",
        "history",
        "user",
        "assistant",
    ]
    assert crashed.ending == "crashed" and "ZeroDivisionError" in crashed.transcript().reason
    assert "Crashed: ZeroDivisionError" in report(tmp_path).read_text("utf-8")
    (good,) = good_episodes(tmp_path)
    assert [message["role"] for message in good["messages"]] == ["user", "assistant", "tool", "assistant"]


def test_an_agent_and_a_world_train_in_one_batch():
    mix = AgentEnv.mix(
        {"agent": AgentEnv.agent(with_openai, TASKS), "world": AgentEnv.local("wordle", reduced_tasks()[:1])}
    )
    trained = train_env(mix, ["5"], rollouts=4, trainer_kwargs={"turn_advantages": True})
    assert (trained.run.log["reward/agent"], trained.run.log["reward/world"]) == (1, 0)
    trained.assert_loss_is_on_the_sampled_tokens()


def make_env(size=3, level=1):
    return AgentEnv.agent(with_openai, TASKS)


def test_naming_the_agent_in_place_of_its_environment_is_explained():
    with pytest.raises(SetupError, match=r"AgentEnv\.agent\(run, tasks\)"):
        AgentEnv.open("recipes.grpo_wordle_agent:play_wordle")
    with pytest.raises(TypeError, match="sise"):
        AgentEnv.open(f"{__name__}:make_env", sise=4)


def test_the_train_command_takes_a_file_with_an_agent(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "from recipes.grpo_wordle_agent import *\n"
        "env = AgentEnv.agent(play_wordle, reduced_tasks())\n"
    )
    sizes = "--max_steps 2 --warm_start_steps 2 --eval_games 4 --base_games 0 --per_device_train_batch_size 8"
    command = [sys.executable, "-m", "agentenv_trl", "train", "mine.py:env", "--output_dir", "run", *sizes.split()]
    done = subprocess.run([*command, "--model", "scratch"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Playing 200 games for the warm start" in done.stdout
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["steps"] == 2 and summary["warm_start"]["games"] and (tmp_path / "run/report.html").exists()
    assert {trace.fault for trace in read_traces(tmp_path / "run")} == {None}
