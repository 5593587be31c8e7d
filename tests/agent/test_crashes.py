"""Which of an agent's failures are the model's loss, and which are faults."""

import asyncio
import itertools
import multiprocessing
import pickle
import threading
from collections import Counter

import httpx
import openai
import pytest
import requests

from agentenv_trl import AgentEnv, Judge, Score, SetupError, TooManyFaultsError, WorldError, evaluate, play
from tests.agent.support import ON_THREADS, QUESTION, TASKS, ask, said, train_agent
from tests.support.chat_server import chat_server
from tests.support.training import make_trainer


def outcome_of(run, **options):
    trained = train_agent(run, ["5"], {"max_fault_rate": None, **options})
    return trained.run.trainer.environments[0]._episode.outcome.result(), trained


def raising(error, after_a_reply=True):
    def run(task, endpoint):
        if after_a_reply:
            ask(endpoint)
        raise error

    return run


def wrapped(inner):
    outer = RuntimeError("The framework's own words.")
    outer.__cause__ = inner
    return outer


@pytest.mark.parametrize(
    "error",
    [KeyError("a"), SystemExit(1), StopIteration(), BrokenPipeError(), TimeoutError(), ConnectionError()],
)
def test_an_exception_after_a_reply_is_a_scored_loss_counted_by_type(error):
    (outcome, trained), name = outcome_of(raising(error), crash_reward=-1), type(error).__name__
    assert (outcome.reward, outcome.solved, outcome.ending, outcome.fault) == (-1, False, "crashed", None)
    assert outcome.crash.cause == name and "raise error" in outcome.reason
    assert str(outcome.crash).count(name) == 1
    assert trained.env.counts[f"crashes/{name}"] == 2 and trained.run.log[f"crash_rate/{name}"] == 1
    trained.assert_loss_is_on_the_sampled_tokens()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ExceptionGroup("tasks", [ValueError(), httpx.ConnectError("down")]), "agent_error"),
        (wrapped(MemoryError()), "agent_error"),
        (WorldError("The database is down.", "database"), "database"),
    ],
)
def test_a_named_type_is_a_fault(error, cause):
    outcome, trained = outcome_of(raising(error), faults=[MemoryError, httpx.TransportError])
    assert (outcome.fault.cause, outcome.crash, trained.run.rewards) == (cause, None, [None, None])


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (raising(KeyError("a"), after_a_reply=False), "agent_error"),
        (lambda task, endpoint: 1, "no_reply"),
    ],
)
def test_what_the_model_had_no_part_in_is_a_fault_and_stops_a_run(run, cause):
    assert outcome_of(run)[0].fault.cause == cause
    with pytest.raises(TooManyFaultsError, match=cause):
        train_agent(run, ["5"])


def test_a_run_that_returns_no_reward_crashes_and_that_stops_training():
    def run(task, endpoint):
        ask(endpoint)

    assert outcome_of(run)[0].crash.cause == "invalid_score"
    with pytest.raises(TooManyFaultsError, match="invalid_score"):
        train_agent(run, ["5"])


def test_an_agents_own_crashes_stop_no_run():
    assert train_agent(raising(KeyError("a")), ["5"]).run.rewards == [0, 0]


def test_a_fault_before_any_reply_leaves_the_rest_of_its_batch_to_learn():
    numbers = itertools.count()

    def run(task, endpoint):
        return 1 / next(numbers) + len(said(ask(endpoint))["content"])

    trained = train_agent(run, ["5"], ON_THREADS, rollouts=4, num_generations=4)
    assert trained.run.rewards.count(None) == 1 and trained.run.log["grad_norm"] > 0


def test_a_crash_never_beats_a_lost_game(caplog):
    def run(task, endpoint):
        return float(said(ask(endpoint))["content"])

    trained = train_agent(run, lambda rollout: [["-2", "-5", "no", "no"][rollout]], rollouts=4, num_generations=4)
    assert trained.run.rewards == [-2, -5, -5, -5]
    assert "Set `crash_reward`" in caplog.text


@pytest.mark.parametrize("turn", ["Hello. <tool_call> You are an idiot.", "Hello. <done> You are an idiot."])
def test_a_judge_reads_what_the_agent_was_sent(turn):
    def run(task, endpoint):
        return float(said(ask(endpoint))["content"] == turn)

    with chat_server() as server:
        trained = train_agent(run, [turn], {"judge": Judge("Be kind.", **server.options)})
    assert trained.run.rewards == [1, 1]
    assert all("You are an idiot." in request["messages"][-1]["content"] for request in server.requests)


def test_a_judge_adds_nothing_to_a_crash():
    def run(task, endpoint):
        return Score(len(said(ask(endpoint))["content"].split()[1]) * 0)

    with chat_server() as server:
        judge = Judge("Be loud.", **server.options)
        trained = train_agent(run, lambda rollout: [["So !!!!!", "!!!!!!!!!"][rollout]], {"judge": judge})
    assert trained.run.rewards == [0.5, 0] and len(server.requests) == 1


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(("asks", "reward"), [(True, 0), (False, None)])
def test_a_rollout_past_its_deadline_is_cut_off(kind, asks, reward):
    release, ended = threading.Event(), threading.Semaphore(0)

    def hang(task, endpoint):
        if asks:
            ask(endpoint)
        release.wait()
        ended.release()

    async def hang_async(task, endpoint):
        if asks:
            await asyncio.to_thread(ask, endpoint)
        try:
            await asyncio.Event().wait()
        finally:
            ended.release()

    try:
        outcome, trained = outcome_of(hang if kind == "def" else hang_async, run_timeout=3, **ON_THREADS)
    finally:
        release.set()
    assert trained.run.rewards == [reward] * 2
    assert (outcome.crash or outcome.fault).cause == ("DeadlineError" if asks else "agent_timeout")
    assert ended.acquire(timeout=60) and ended.acquire(timeout=60)


def test_a_run_needs_no_deadline():
    assert train_agent(win, ["5"], {"run_timeout": None}).run.rewards == [1, 1]


def test_a_crash_while_falling_back_from_a_connection_error_is_a_loss():
    def run(task, endpoint):
        reply = said(ask(endpoint))["content"]
        try:
            raise ConnectionError("The grader is down.")
        except ConnectionError:
            return float(int(reply) == 5)

    assert train_agent(run, lambda rollout: [["5", "junk"][rollout]]).run.rewards == [1, 0]


@pytest.mark.parametrize("client", [openai, httpx, requests])
@pytest.mark.parametrize("then", ["raises", "returns 0"])
def test_a_client_that_gives_up_on_the_policy_is_unscored(client, then):
    gave_up = multiprocessing.Semaphore(0)

    def run(task, endpoint):
        body, key = {"model": endpoint.model, "messages": QUESTION}, {"Authorization": f"Bearer {endpoint.api_key}"}
        try:
            if client is openai:
                return bool(ask(endpoint, timeout=1))
            return bool(client.post(f"{endpoint.base_url}/chat/completions", json=body, headers=key, timeout=1))
        except Exception:
            if then == "raises":
                raise
            return 0
        finally:
            gave_up.release()

    def hold(request):
        assert all(gave_up.acquire(timeout=60) for _ in range(2))
        for _ in range(2):
            gave_up.release()

    with pytest.raises(TooManyFaultsError, match=r"All 2 .*client_timeout.*longer `timeout`"):
        train_agent(run, ["5"], on_request=hold)


def test_an_exception_that_cancels_a_request_is_a_crash():
    is_sampling, has_hung_up = multiprocessing.Event(), multiprocessing.Event()

    async def run(task, endpoint):
        client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        await client.chat.completions.create(model=endpoint.model, messages=QUESTION)
        again = [{"role": "user", "content": "Again."}]
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(client.chat.completions.create(model=endpoint.model, messages=again))
                await asyncio.to_thread(is_sampling.wait, 60)
                raise KeyError("a")
        finally:
            has_hung_up.set()

    asked = Counter()

    def hold(request):
        asked[request.rollout] += 1
        if asked[request.rollout] == 2:
            is_sampling.set()
            has_hung_up.wait(60)

    assert train_agent(run, ["5"], on_request=hold).run.rewards == [0, 0]


def test_waiting_for_the_policy_does_not_count_against_the_deadline():
    slow = threading.Event()
    timer = threading.Timer(6, slow.set)

    def on_request(request):
        if timer.ident is None:
            timer.start()
        slow.wait()

    trained = train_agent(lambda task, endpoint: bool(ask(endpoint)), ["5"], {"run_timeout": 5}, on_request=on_request)
    assert trained.run.rewards == [1, 1]


def test_an_interrupted_step_ends_its_agents():
    errors, ended = [], threading.Semaphore(0)

    def run(task, endpoint):
        try:
            ask(endpoint)
        except openai.APIError as error:
            errors.append(error)
        ended.release()

    def interrupt(request):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_agent(run, ["5"], ON_THREADS, on_request=interrupt)
    assert ended.acquire(timeout=60) and errors


def win(task, endpoint):
    return bool(ask(endpoint))


def test_only_a_model_can_play_an_agent():
    with AgentEnv.agent(win, TASKS) as env:
        uses = [lambda: env.episode("sum"), lambda: play(env), make_trainer(env, ["5"], "trl", rollouts=2).train]
        for use in uses:
            with pytest.raises(SetupError, match="is an agent"):
                use()
        with pytest.raises(SetupError, match="no expert"):
            evaluate(env, policy="expert")
        assert pickle.loads(pickle.dumps(env.factory)) is env.factory


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((lambda task: 0, TASKS), {}, r"run\(task, endpoint\)"),
        ((None, TASKS), {}, r"run\(task, endpoint\)"),
        ((win, None), {}, "no tasks"),
        ((win, TASKS), {"faults": [404]}, "faults="),
        ((win, TASKS), {"run_timeout": 0}, "run_timeout=0"),
        ((win, TASKS), {"crash_reward": float("nan")}, "crash_reward="),
        ((win, TASKS), {"timeout": 5}, "Did you mean 'run_timeout'"),
    ],
)
def test_bad_arguments_are_named(arguments, options, words):
    with pytest.raises((SetupError, TypeError), match=words):
        AgentEnv.agent(*arguments, **options)
