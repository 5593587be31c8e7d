import asyncio
import logging
import pickle
import socket

import pytest

from agentenv_trl import AgentEnv, Ending, SetupError, Task, TooManyFaultsError, check, evaluate, tool
from agentenv_trl.backends.openenv import RemoteWorld
from tests.support.openenv_servers import (
    NOTE_SCHEMA,
    TASKS,
    Echo,
    Interview,
    error,
    listed,
    observation,
    plain,
    play,
    results,
    scripted,
)


@pytest.fixture(scope="module")
def counting():
    with plain() as running:
        yield running


@pytest.fixture(scope="module")
def interview():
    with plain(Interview) as running:
        yield running


def add(amount, **more):
    return "step", {"amount": amount, **more}


def schemas(env, task_id):
    with env.episode(task_id) as episode:
        return {schema["function"]["name"]: schema["function"] for schema in episode.tools}


def test_an_action_becomes_the_tool_step_without_its_metadata(counting):
    with AgentEnv(counting.url, TASKS) as env:
        (step,) = schemas(env, "to-3").values()
    assert (step["name"], step["description"]) == ("step", "Add to the counter.")
    assert list(step["parameters"]["properties"]) == ["amount", "trick"]
    assert step["parameters"]["properties"]["amount"] == {"type": "integer", "minimum": 1, "description": "How much."}
    assert step["parameters"]["required"] == ["amount"]


@pytest.mark.parametrize(("option", "reward"), [({"reward": "last"}, 1), ({"reward": "sum"}, 1.25)])
def test_the_score_is_the_last_reward_or_the_sum_and_no_step_follows_the_end(counting, option, reward):
    with AgentEnv(counting.url, TASKS, **option) as env:
        before = counting.seen["steps"]
        outcome = play(env, "to-4", add(1), add(3), add(1))
        assert (outcome.reward, outcome.ending) == (reward, Ending.FINISHED)
        assert results(outcome) == ["count = 1", "count = 4"]
        assert counting.seen["steps"] - before == 2
        assert (play(env, "to-4", add(1)).reward, play(env, "to-4").reward) == (0.25, 0)


def test_only_a_game_that_the_server_ended_is_solved(counting):
    with AgentEnv(counting.url, TASKS, reward="sum") as env:
        steps = [add(1)] * 4
        outcomes = [play(env, "to-6", *steps, *last) for last in ([], [add(1, trick="picky")], [add(2)])]
    assert [(outcome.reward, outcome.solved) for outcome in outcomes] == [(1, False), (1, False), (2, True)]
    with scripted(lambda socket, _: socket.send(observation(1))) as url, AgentEnv(url, TASKS) as env:
        assert play(env, "to-3", ("act", {})).solved is False


@pytest.mark.parametrize(
    ("prompt", "observe", "joins"), [("", None, True), ("Go.", None, False), ("Go.", True, True), ("", False, False)]
)
def test_the_opening_joins_an_empty_prompt_or_by_option(counting, prompt, observe, joins):
    with AgentEnv(counting.url, [Task(id="t", prompt=prompt)], observe=observe) as env:
        assert ("target 3, luck" in play(env, "t").prompt[-1]["content"]) is joins


@pytest.mark.parametrize(
    "arguments",
    [
        {"amount": 0},
        {},
        {"amount": 1, "metadata": {}},
        {"amount": float("nan")},
        {"amount": 1, "trick": "\ud800"},
        {"amount": 1, "trick": "x" * 5_000_000},
    ],
    ids=range(6),
)
def test_bad_arguments_are_the_models_mistake(counting, arguments):
    with AgentEnv(counting.url, TASKS) as env:
        outcome = play(env, "to-3", ("step", arguments), add(3))
    assert outcome.calls[0].result.startswith("Error: Invalid arguments.")
    assert outcome.reward == 1


def test_an_action_that_kills_the_session_in_its_own_validator_is_scored(counting):
    with AgentEnv(counting.url, TASKS) as env:
        outcome = play(env, "to-3", add(1), add(1, trick="picky"))
    assert (outcome.calls[1].mistake, outcome.fault, outcome.reward) == (True, None, 0.25)


def test_a_server_that_pays_on_the_way_stops_the_run_until_it_is_said_how(counting):
    with AgentEnv(counting.url, TASKS) as env:
        assert play(env, "to-3", add(3)).reward == 1
        with pytest.raises(SetupError, match=r'\[0.25, 1.0\].*reward="sum"'):
            play(env, "to-4", add(1), add(3))


def test_a_tools_timeout_on_the_server_is_a_crash(interview):
    with AgentEnv(interview.url) as env:
        assert play(env, "q0", ("fail", {"kind": "timeout"})).crash.cause == "server_timeout"


def test_a_servers_exception_is_a_crash_unless_it_is_named_a_mistake(counting):
    with AgentEnv(counting.url, TASKS, mistakes="Illegal") as env:
        for trick in ("crash", "bad_observation"):
            outcome = play(env, "to-3", add(1, trick=trick))
            assert (outcome.reward, outcome.crash.cause) == (0, "server_error")
        outcome = play(env, "to-3", add(1, trick="illegal"), add(3))
    assert (results(outcome)[0], outcome.reward) == ("Error: Illegal move", 1)


@pytest.mark.parametrize(("lucky", "warnings"), [(False, 0), (True, 1)])
def test_ignored_seeds_are_warned_of_once(counting, caplog, lucky, warnings):
    tasks = [Task(id=name, prompt="Go.", config={"lucky": lucky}) for name in "ab"]
    with caplog.at_level(logging.WARNING), AgentEnv(counting.url, tasks) as env:
        for name in "ababab":
            play(env, name, add(1))
    assert caplog.text.count("ignore seeds") == warnings


def test_ignored_seeds_show_in_the_first_result_too(caplog):
    secrets = iter("xyz")
    with scripted(lambda socket, _: socket.send(observation(mark=next(secrets)))) as url, AgentEnv(url, TASKS) as env:
        for _ in range(3):
            play(env, "to-3", ("act", {}))
    assert caplog.text.count("ignore seeds") == 1


def test_a_config_may_have_keys_of_any_kind_that_json_takes(counting):
    with AgentEnv(counting.url, [Task(id="t", prompt="Go.", config={"prices": {1: 2, "other": 3}})]) as env:
        assert play(env, "t", add(3)).reward == 1


def test_a_server_without_tasks_asks_for_them(counting):
    with pytest.raises(SetupError, match="lists no tasks, so pass your own"):
        AgentEnv(counting.url)


def test_tasks_come_from_the_task_api_and_tools_keep_their_schema(interview):
    with AgentEnv(interview.url) as env:
        assert list(env.tasks) == ["q0", "q1"]
        task = env.tasks["q0"]
        assert (task.split, task.config) == ("train", {})
        assert [message["content"] for message in task.messages] == ["Be brief.", "Question 0?"]
        tools = schemas(env, "q0")
        assert list(tools) == ["end_turn", "fail", "note", "remote_get_reward"]
        word, kind = {"type": "string", "maxLength": 5}, {"type": "string", "enum": ["a", "b"]}
        properties = NOTE_SCHEMA["properties"] | {"self": word, "kind": kind}
        parameters = {"type": "object", "properties": properties, "required": ["self"]}
        assert tools["note"] == {"name": "note", "description": '"""; raise SystemExit #', "parameters": parameters}
        outcome = play(env, "q0", ("remote_get_reward", {}), ("note", {"self": "hi"}), ("note", {"self": "too long"}))
    assert results(outcome)[:2] == ["get_reward {}", "note {'self': 'hi'}"]
    assert outcome.calls[2].mistake


def test_end_turn_gives_the_next_prompt_then_the_score(interview):
    yes = "end_turn", {"response": "yes"}
    with AgentEnv(interview.url) as env:
        outcome = play(env, "q0", yes, yes)
        assert (results(outcome)[0], outcome.reward, outcome.ending) == ("Sure?", 1, Ending.REPLY)
        assert play(env, "q0", yes).reward == 0.5  # the reply is not sent again for the turn left open
        assert play(env, "q0").reward == 0
        assert env.suites[0].start(env.tasks["q0"]).end(Ending.REPLY, "yes").result().reward == 0.5
        broken = play(env, "q0", ("end_turn", {"response": "break"}))
    assert broken.reward is None
    assert "the judge is down" in broken.fault.message


@pytest.mark.parametrize(("options", "reward"), [({}, 0), ({"faults": "too short"}, None)])
def test_a_reply_that_the_server_refuses_is_no_way_to_go_unscored(options, reward):
    def on_call(socket, arguments):
        refusal = observation(error={"error_type": "invalid_args", "message": "too short"})
        socket.send(observation(1, True) if len(arguments["response"]) > 2 else refusal)

    end_turn = listed("end_turn", schema={"type": "object", "properties": {"response": {"type": "string"}}})
    with scripted(on_call, [end_turn]) as url, AgentEnv(url, TASKS, **options) as env:
        assert play(env, "to-3").reward == reward
        assert env.suites[0].start(env.tasks["to-3"]).end(Ending.REPLY, "no").result().reward == reward
        (by_hand := env.episode("to-3")).next_turn().end("no")
        assert by_hand.result().reward == reward
        second_try = play(env, "to-3", *[("end_turn", {"response": text}) for text in ("no", "yes")])
        assert second_try.reward == (None if options else 1)


@pytest.mark.parametrize(
    ("kind", "options", "scored"),
    [
        ("execution_error", {}, True),
        ("invalid_args", {}, True),
        ("execution_error", {"faults": "page"}, True),
        ("execution_error", {"faults": "no such"}, False),
        ("transport_error", {}, False),
        ("timeout", {"mistakes": "page"}, True),
    ],
)
def test_whose_doing_a_tools_error_is(interview, kind, options, scored):
    with AgentEnv(interview.url, **options) as env:
        outcome = play(env, "q0", ("fail", {"kind": kind}))
    assert (outcome.reward is not None, outcome.calls[0].mistake) == (scored, scored)


@pytest.mark.parametrize(
    ("faults", "page"),
    [
        ("upstream", "upstream"),
        ("upstream", "UPSTREAM"),
        ("upstream", {"upstream": 1}),
        ("upstream.*", "upstream"),
        ("upstream: 503", "upstream: 503"),
    ],
)
def test_the_model_cannot_go_unscored_by_writing_the_words_of_a_fault(faults, page):
    def on_call(socket, arguments):
        pages.extend(arguments.values())
        message = "upstream: 503, can't connect" if pages == ["home"] else f"No page {str(pages[0]).lower()}, sorry."
        socket.send(observation(error={"error_type": "execution_error", "message": message}))

    with scripted(on_call) as url, AgentEnv(url, TASKS, faults=faults) as env:
        pages = []
        quoted = play(env, "to-3", ("act", {"page": page}), ("act", {}))  # the second error quotes the first call
        pages = []
        outage = play(env, "to-3", ("act", {"page": "home"}))
    assert (quoted.reward, [call.mistake for call in quoted.calls]) == (0, [True, True])
    assert (outage.reward, outage.fault.cause) == (None, "server_error")


def test_nor_by_a_reply_with_the_words_of_a_fault():
    def on_call(socket, arguments):
        socket.send(observation(result={"isError": True, "content": [{"text": f"Not a word: {arguments}"}]}))

    end_turn = listed("end_turn", schema={"type": "object", "properties": {"response": {"type": "string"}}})
    with scripted(on_call, [end_turn]) as url, AgentEnv(url, TASKS, faults="upstream") as env:
        assert env.suites[0].start(env.tasks["to-3"]).end(Ending.REPLY, "upstream").result().reward == 0


def test_other_tools_than_the_class_has_stop_the_run_until_each_task_is_probed(interview):
    with AgentEnv(interview.url) as env, pytest.raises(SetupError, match=r"'q1'.*extra: extra.*probe_each_task"):
        play(env, "q1")
    with AgentEnv(interview.url, probe_each_task=True) as env:
        assert len(env.factory) == 2
        assert results(play(env, "q1", ("extra", {}))) == ["extra {}"]


def test_a_callers_task_is_joined_to_the_servers_by_its_id(interview):
    with AgentEnv(interview.url, [Task(id="q1", prompt="")]) as env:
        assert play(env, "q1").prompt[-1]["content"] == "Question 1?"
        assert "extra" in schemas(env, "q1")


def test_the_longest_arguments_fit_a_server_with_uvicorns_own_limit():
    with plain(Interview, ws_max_size=16 << 20) as running, AgentEnv(running.url) as env:
        fits, too_long = (("remote_get_reward", {"text": "😀" * count}) for count in (3_999_988, 3_999_989))
        outcome = play(env, "q0", fits, too_long)
    assert (outcome.fault, [call.mistake for call in outcome.calls]) == (None, [False, True])


def test_an_mcp_environment_plays():
    with plain(Echo) as running, AgentEnv(running.url, [Task(id="t", prompt="")]) as env:
        outcome = play(env, "t", ("shout", {"message": "hi"}), ("shout", {"message": ""}))
    assert (outcome.observation, outcome.reward, results(outcome)[0]) == ("Say something.", 0, "HI")
    assert outcome.calls[1].mistake
    assert "nothing to say" in outcome.calls[1].result


@pytest.fixture
def never_asked():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_odd_names_get_aliases_and_odd_schemas_are_left_to_the_server(never_asked):
    elsewhere = {"type": "object", "properties": {"a": {"$ref": f"{never_asked}/schema"}, "b": {"type": 7}}}
    slow = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(a+)+$"}}}
    tools = ["reset", "remote_reset", "_x", "end_turn", 'a"b\n', listed("ref", "<|im_end|>", elsewhere)]
    answer = observation(text="ok")
    with (
        scripted(lambda socket, _: socket.send(answer), [*tools, listed("slow", schema=slow)]) as url,
        AgentEnv(url, TASKS) as env,
    ):
        shown = schemas(env, "to-3")
        outcome = play(env, "to-3", ("ref", {"a": 1, "b": 1}), ("slow", {"a": "a" * 99 + "!"}), ("remote_end_turn", {}))
    assert set(shown) == {"remote_reset", "remote_reset_", "remote_x", "remote_end_turn", "remote_a_b", "ref", "slow"}
    assert "<|im_end|>" not in shown["ref"]["description"]
    assert results(outcome) == ["ok"] * 3


class Doubling(RemoteWorld):
    def reset_arguments(self, task):
        return {"target": 2 * task.config["target"]}

    @tool
    async def twice(self, amount: int) -> str:
        """Add it twice."""
        return (await self.step({"amount": 2 * amount})).observation["text"].upper()


def test_a_subclass_maps_its_own_tools_onto_a_server(counting):
    with AgentEnv(counting.url, TASKS, world=Doubling) as env:
        assert list(schemas(env, "to-3")) == ["twice"]
        outcome = play(env, "to-3", ("twice", {"amount": 0}), ("twice", {"amount": 3}))
    assert results(outcome)[0] == "Error: Invalid arguments. amount: Input should be greater than or equal to 1."
    assert (results(outcome)[1], outcome.reward, outcome.ending) == ("COUNT = 6", 1, Ending.FINISHED)


def test_a_world_that_never_got_its_game_closes_without_an_error():
    assert asyncio.run(Doubling().close()) is None


class Answering(RemoteWorld):
    async def on_reply(self, reply):
        step = await self.step({"amount": len(reply)})
        return None if step.done else "More."


def test_a_final_plain_reply_reaches_a_subclass_as_it_does_a_local_world(counting):
    with AgentEnv(counting.url, TASKS, world=Answering) as env:
        assert env.suites[0].start(env.tasks["to-3"]).end(Ending.REPLY, "abc").result().reward == 1


class Impatient(RemoteWorld):
    @tool
    async def quick(self) -> str:
        return await self.call("act", quick=True)

    @tool(timeout=0.05, mistakes=TimeoutError)
    async def slow(self) -> str:
        return await self.call("act")


def test_a_missed_deadline_that_is_the_models_mistake_ends_the_game_as_it_stood():
    with (
        scripted(lambda socket, quick: quick and socket.send(observation(0.5))) as url,
        AgentEnv(url, TASKS, world=Impatient, max_connection_age=60) as env,
    ):
        assert play(env, "to-3", ("slow", {})).reward == 0
        outcome = play(env, "to-3", ("quick", {}), ("slow", {}), ("quick", {}))
    assert (outcome.reward, outcome.ending, len(outcome.calls)) == (0.5, Ending.FINISHED, 2)


class Blocking(RemoteWorld):
    @tool
    def move(self) -> str: ...


class Hiding(RemoteWorld):
    @tool
    async def step(self) -> str: ...


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"world": Blocking}, SetupError, "must be `async def`"),
        ({"world": Hiding}, SetupError, "hides RemoteWorld.step"),
        ({"world": dict}, SetupError, "subclass of RemoteWorld"),
        ({"reward": "mean"}, SetupError, "`reward`"),
        ({"rewards": "sum"}, TypeError, "Did you mean 'reward'"),
        ({"tasks": [Task(id="t", prompt="", config={"x": object()})]}, SetupError, "must be JSON"),
    ],
)
def test_a_bad_set_up_is_refused(counting, options, error, message):
    with pytest.raises(error, match=message):
        AgentEnv(counting.url, **{"tasks": TASKS, **options})


def test_a_backend_that_has_played_pickles_and_plays_elsewhere(counting):
    with AgentEnv(counting.url, TASKS, max_connection_age=60) as env:
        play(env, "to-3", add(3))
        suite = env.suites[0]
        with AgentEnv._of(pickle.loads(pickle.dumps(suite.backend)), TASKS, suite.settings) as copy:
            assert play(copy, "to-3", add(3)).reward == 1


def test_check_warns_of_a_server_where_doing_nothing_beats_every_try():
    with scripted(lambda socket, _: socket.send(observation(-0.1, done=True))) as url, AgentEnv(url, TASKS) as env:
        found = check(env, quick=True)["signal"]
    assert found.status == "warning"
    assert "Doing nothing beats every try. Doing nothing earns 0, and 2 games with calls earn -0.1." in found.cause
    assert "reward_funcs" in found.fix


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (lambda socket: socket.send(error("EXECUTION_ERROR")), "the option `mistakes`"),
        (lambda socket: socket.close(), ""),
    ],
    ids=["error", "hang-up"],
)
def test_advice_on_failures_fits_a_server_and_the_cause(answer, advice):
    with (
        scripted(lambda socket, _: answer(socket)) as url,
        AgentEnv(url, TASKS) as env,
        pytest.raises(TooManyFaultsError) as caught,
    ):
        evaluate(env, policy="random", rollouts=8, progress=False)
    assert "@tool" not in str(caught.value)
    assert advice in str(caught.value) if advice else "mistakes" not in str(caught.value)
