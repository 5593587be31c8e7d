"""An agent under every chat template that can be trained on."""

import json

import pytest

from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.core.content import assistant_message
from agentenv_trl.rollout.loop import play
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.sampling.lockstep import LockstepSampler
from tests.agent.support import ADD, TASKS, ask, said
from tests.agent.test_frameworks import with_openai
from tests.chat.test_templates import NAMES, UNPARSED, tokenizer_for

pytestmark = pytest.mark.slow

SUM = ("add", {"a": 2, "b": 3})


def renderer_for(name):
    return Renderer(tokenizer_for(name), parses_calls=False)


def played(renderer, run, turns):
    """The trajectory, and the prompt of each turn."""
    turns, prompts = list(turns), []
    sampler = LockstepSampler(lambda requests: [prompts.append(requests[0].prompt) or Tokens.sampled(turns.pop(0))])
    with AgentEnv.agent(run, TASKS) as env:
        game = sampler.run(play(env.suites[0].start(TASKS[0]), ModelPolicy(renderer, sampler, 10_000, 0)))
    assert game.outcome.crash is None and game.outcome.fault is None, game.outcome
    return game, prompts


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(UNPARSED)])
def test_a_call_its_result_and_a_reply_are_one_segment(name):
    renderer = renderer_for(name)
    turns = [renderer.turn_ids(assistant_message(calls=[SUM])), renderer.turn_ids(assistant_message("5"))]
    game, prompts = played(renderer, with_openai, turns)
    (segment,) = game.segments
    assert game.outcome.reward == 1 and segment.ids == prompts[1] + turns[1]
    assert prompts[1][: len(prompts[0]) + len(turns[0])] == prompts[0] + turns[0]


@pytest.mark.parametrize("name", ["llama3_1", "lfm2_v2", "gemma4_v7", "qwen2_5"])
def test_a_malformed_call_comes_back_without_its_end_token(name):
    def run(task, endpoint):
        reply = said(ask(endpoint, tools=[ADD]))
        return bool(ask(endpoint, [*task.messages, reply, {"role": "user", "content": "Again."}], tools=[ADD]))

    renderer = renderer_for(name)
    whole = renderer.turn_ids(assistant_message(calls=[("add", {"a": 1})]))
    broken = renderer.encode(renderer.turns.decode(whole).replace("1", '1,,{"'))
    game, prompts = played(renderer, run, [broken, renderer.turn_ids(assistant_message("5"))])
    end = renderer.turns.decode(whole[-1:])
    assert end not in game.completion[0]["content"] and end * 2 not in renderer.turns.decode(prompts[1])


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("gemma4_v7", "<|channel>thought\nhm STOP hm\n<channel|>Five STOP six"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>hm STOP hm<|end|><|start|>assistant<|channel|>final<|message|>Five STOP six",
        ),
    ],
)
def test_a_stop_string_does_not_count_in_a_channel_for_reasoning(name, turn):
    renderer = renderer_for(name)
    game, _ = played(renderer, lambda task, endpoint: bool(ask(endpoint, stop="STOP")), [renderer.encode(turn)])
    assert game.outcome.reply == "Five "


@pytest.mark.parametrize("name", ["gemma4_v7", "lfm2_v2"])
def test_a_request_for_one_call_gets_one_where_a_turn_cannot_be_stopped(name):
    def run(task, endpoint):
        fields = {"tools": [ADD], "parallel_tool_calls": False}
        message = ask(endpoint, **fields).choices[0].message
        (call,) = message.tool_calls
        ask(endpoint, [*task.messages, message, {"role": "tool", "tool_call_id": call.id, "content": "5"}], **fields)
        return json.loads(call.function.arguments)["a"]

    renderer = renderer_for(name)
    turns = [assistant_message(calls=[SUM, ("add", {"a": 777})]), assistant_message("5")]
    game, prompts = played(renderer, run, map(renderer.turn_ids, turns))
    assert game.outcome.reward == 2 and "777" not in renderer.turns.decode(prompts[1])


def test_a_template_with_no_parser_is_refused_only_once_an_agent_offers_tools():
    renderer = renderer_for("olmo3_instruct")
    turn = renderer.turn_ids(assistant_message("5"))
    assert played(renderer, lambda task, endpoint: bool(ask(endpoint)), [turn])[0].outcome.reply == "5"
    with pytest.raises(SetupError, match="cannot parse the tool calls"):
        played(renderer, with_openai, [turn])


@pytest.mark.parametrize(("kept", "text"), [(1, "5"), (0, "")])
def test_a_sampled_image_token_is_cut_off_and_counts_as_malformed(kept, text):
    renderer = renderer_for("qwen2_5")
    turn = renderer.turn_ids(assistant_message("5 and 6"))
    renderer.vision.token_ids = {turn[kept]}
    game, _ = played(renderer, lambda task, endpoint: said(ask(endpoint))["content"] == text, [turn])
    assert (game.outcome.ending, game.outcome.reward) == ("malformed", 1)
    assert game.segments[0].completion.ids == [*turn[:kept], renderer.turns.end_of_turn]
