"""`old_result_chars`: an episode whose context is full goes on with shorter results."""

import itertools
import json

import pytest

from agentenv_trl import AgentEnv, Task, World, evaluate, tool
from tests.agent.support import train_env
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.training import tiny_model, tiny_tokenizer

READ = '<tool_call>\n{"name":"read","arguments":{}}\n</tool_call>'
PAGES = 8


class Book(World):
    @tool
    def read(self) -> str:
        """Read the next page."""
        if (page := len(self.calls) + 1) == PAGES:
            self.finish()
        return f"Page {page}: " + "7 " * 200 + f"End of {page}."

    def score(self, reply):
        return len(self.calls) / PAGES


def book(**settings):
    return AgentEnv.local(Book, [Task(id="book", prompt="Read it all.")], **settings)


def limited_by(limit):
    model = tiny_model(tiny_tokenizer())
    model.config.max_position_embeddings = 2000 if limit == "context" else 100_000
    one_call = {"model": model, "template": "qwen3"}
    return one_call | {"max_completion_length": 100_000 if limit == "context" else 1700}


@pytest.mark.parametrize("limit", ["context", "budget"])
def test_without_the_option_a_full_context_ends_the_episode(limit):
    run = train_env(book(), [READ], **limited_by(limit)).run
    assert run.rewards[0] < 1 and run.log["out_of_tokens_rate"] == 1


@pytest.mark.parametrize("limit", ["context", "budget"])
@pytest.mark.parametrize(("chars", "kept"), [(0, ""), (7, "Page 1:")])
def test_old_results_are_shortened_and_the_newest_is_kept(limit, chars, kept):
    trained = train_env(book(old_result_chars=chars), [READ], **limited_by(limit))
    assert trained.run.rewards == [1, 1]
    trained.assert_loss_is_on_the_sampled_tokens()
    first, *_, last = trained.texts()
    assert "End of 1." in first and "End of 1." not in last and f"<tool_response>\n{kept}\n[cut: " in last
    for page, (prompt, _) in enumerate(trained.logs[0][0][1:], 1):
        assert f"End of {page}." in trained.run.decode(prompt)
    prompt = len(trained.run.rollouts[0].prompt_ids)
    assert max(len(ids) for ids, _ in trained.segments()) <= (2000 if limit == "context" else prompt + 1700)
    assert all("End of" in result for result in trained.run.rollouts[0].results), "rewards and traces see it all"


def test_an_episode_that_fits_is_left_alone():
    plain, trimming = (train_env(book(old_result_chars=n), [READ], max_completion_length=9000) for n in (None, 0))
    assert plain.segments() == trimming.segments() and len(plain.segments()) == 1


def test_the_models_own_tokens_still_end_an_episode():
    run = train_env(book(old_result_chars=0), ["Hm. " * 100 + READ], max_completion_length=1700).run
    assert run.rewards[0] < 1 and run.log["out_of_tokens_rate"] == 1


@pytest.mark.parametrize("limit", ["context", "budget"])
@pytest.mark.parametrize(("chars", "is_solved"), [(None, False), (0, True)])
def test_a_served_model_gets_the_same_treatment(limit, chars, is_solved):
    def answer(request):
        length = len(json.dumps(request["messages"]))
        if limit == "context" and length > 2500:
            return refusal(400, "maximum context length")
        status, body = completion(READ)
        return status, body | {"usage": {"prompt_tokens": length, "completion_tokens": 10}}

    budget = 100_000 if limit == "context" else 2500
    with chat_server(answer) as server, book(old_result_chars=chars) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, max_completion_length=budget, progress=False).results
    assert result.solved == is_solved


def test_a_limit_on_replies_is_no_limit_on_shortening():
    assert train_env(book(old_result_chars=0, max_turns=1), [READ], **limited_by("budget")).run.rewards == [1, 1]


def test_no_segment_is_started_for_a_few_tokens():
    class Ticker(Book):
        @tool
        def read(self) -> str:
            """Read the next line."""
            return "7 " * 20

    env = AgentEnv.local(Ticker, [Task(id="ticker", prompt="Read on.")], old_result_chars=0)
    assert train_env(env, [READ], max_completion_length=4000).run.log["segments"] <= 4


def shortenings_on_a_server(result, budget, calls):
    """How often a request did not begin with the one before it."""

    class Ticker(Book):
        @tool
        def read(self) -> str:
            """Read on."""
            return result

    def answer(request):
        status, body = completion(READ)
        length = sum(len(message["content"]) + 10 for message in request["messages"])
        return status, body | {"usage": {"prompt_tokens": length, "completion_tokens": 10}}

    task = Task(id="ticker", prompt="Read on.", max_calls=calls)
    with chat_server(answer) as server, AgentEnv.local(Ticker, [task], old_result_chars=0) as env:
        evaluate(env, **server.options, rollouts=1, max_completion_length=budget, progress=False)
    sent = [request["messages"] for request in server.requests]
    return sum(later[: len(earlier)] != earlier for earlier, later in itertools.pairwise(sent))


def test_a_served_models_results_are_not_shortened_for_a_few_tokens():
    assert 1 <= shortenings_on_a_server("7" * 40, budget=2000, calls=100) <= 4


def test_a_served_models_results_are_shortened_no_more_often_than_in_training():
    assert shortenings_on_a_server("7" * 8000, budget=20_000, calls=60) == 16


@pytest.mark.parametrize(("budget", "ending"), [(1000, "reply"), (4000, "token_budget")])
def test_a_served_model_takes_a_cut_turn_again_only_if_training_would_have_made_room(budget, ending):
    def answer(request):
        length = sum(len(message["content"]) + 10 for message in request["messages"])
        turns = [(completion(READ), 10)] * 2 + [(completion("Hm. ", "length"), request["max_tokens"])]
        (status, body), used = [*turns, (completion("Done."), 2)][len(server.requests) - 1]
        return status, body | {"usage": {"prompt_tokens": length, "completion_tokens": used}}

    with chat_server(answer) as server, book(old_result_chars=0) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, max_completion_length=budget, progress=False).results
    assert result.ending == ending
