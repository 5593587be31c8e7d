"""Every message reaches the model, or the run says why not. Every reply reaches the score as the same text."""

import numpy as np
import pytest

from agentenv_trl import AgentEnv, SetupError, Task, World, ensure_tool_template, evaluate
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.core.content import assistant_message
from agentenv_trl.inspect import playing
from agentenv_trl.rollout.loop import play
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.sampling.lockstep import LockstepSampler
from agentenv_trl.serve import serving
from tests.agent.support import ADD, CALL, QUESTION, TASKS, ask, said, train_agent
from tests.agent.test_templates import played as played_by_agent
from tests.backends.test_wrap import Counter
from tests.chat.test_calls import Editor, every_template, played, renderer_for
from tests.chat.test_templates import NAMES, tokenizer_for
from tests.support.chat_server import chat_server
from tests.support.training import call, tiny_tokenizer, train

BODY = "    total = a + b\n    return total"


def message(role, content):
    return {"role": role, "content": content}


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


OPENING = [message("system", "Be brief."), message("system", "Be kind."), message("user", "Add.")]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_template_shows_every_message(name):
    renderer = Renderer(tokenizer_for(name), parses_calls=False)
    messages = [
        *(message("developer", "Z0"), message("system", blocks("Z1")), message("user", blocks("Z", "2"))),
        *(assistant_message(calls=[("add", {"a": 1})]), message("tool", "Z3") | {"name": "add"}),
        *(message("system", "Z4"), assistant_message("Z5"), message("tool", "Z6") | {"name": "add"}),
    ]
    for text in (renderer.served_text(messages, [ADD]), renderer.turns.decode(renderer.prompt_ids(messages, [ADD]))):
        assert [text.count(f"Z{n}") for n in range(7)] == [1] * 7


def test_an_agent_may_open_with_two_system_messages_and_send_one_later():
    def run(task, endpoint):
        return bool(ask(endpoint, [*OPENING, said(ask(endpoint, OPENING)), message("system", "Hurry.")]))

    trained = train_agent(run, ["5"], template="qwen3_5_nothink")
    assert trained.run.rewards == [1, 1]
    assert "system\nBe brief.\n\nBe kind.<|im_end|>" in trained.texts()[-1] and "user\nHurry." in trained.texts()[-1]
    trained.assert_loss_is_on_the_sampled_tokens()


def calls(*numbers):
    functions = {f"id{n}": {"name": "add", "arguments": f'{{"a": {n}}}'} for n in numbers}
    tool_calls = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
    return {"role": "assistant", "tool_calls": tool_calls}


def result(number):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": f"Result {number}."}


@pytest.mark.parametrize(
    ("name", "history", "words"),
    [
        ("qwen3_5_nothink", OPENING[:1], "refuses these messages (No user query"),
        ("gptoss", [*QUESTION, calls(1, 2), result(1), result(2)], "would leave out a call"),
    ],
)
def test_a_history_that_the_template_cannot_show_is_not_the_models_crash(name, history, words):
    renderer = renderer_for(name)
    sampler = LockstepSampler(lambda requests: [Tokens.sampled(renderer.turn_ids(assistant_message("5")))])
    with AgentEnv.agent(lambda task, endpoint: bool(ask(endpoint) and ask(endpoint, history)), TASKS) as env:
        outcome = sampler.run(play(env.suites[0].start(TASKS[0]), ModelPolicy(renderer, sampler, 10_000, 0))).outcome
    assert outcome.crash is None and outcome.fault.fatal and words in outcome.fault.message


def test_a_role_that_the_template_would_drop_stops_training():
    rows = [{"prompt": [message("human", "Reach 1.")], "target": 1}] * 2
    with (
        AgentEnv.wrap(Counter, rows) as env,
        pytest.raises(SetupError, match="leave out a message of the role 'human'"),
    ):
        train(env, [""])


def test_results_are_read_in_the_order_of_their_calls():
    def run(task, endpoint):
        first = ask(endpoint, tools=[ADD]).choices[0].message
        results = [
            message("tool", f"Result {n}.") | {"tool_call_id": each.id} for n, each in enumerate(first.tool_calls)
        ]
        return bool(ask(endpoint, [*QUESTION, first, *reversed(results)], tools=[ADD]))

    (text,) = train_agent(run, [f"{CALL}\n{CALL}", "5"]).texts()
    assert text.index("Result 0.") < text.index("Result 1.")


def test_a_served_model_reads_an_agents_messages_as_training_does():
    history = [*OPENING, calls(1, 2), result(2), message("system", "Hurry."), result(1)]
    with chat_server(lambda request: "5") as server, AgentEnv.agent(lambda _, to: bool(ask(to, history)), TASKS) as env:
        evaluate(env, **server.options)
    assert [(each["role"], each["content"]) for each in server.requests[-1]["messages"]] == [
        *(("system", "Be brief.\n\nBe kind."), ("user", "Add."), ("assistant", "")),
        *(("tool", "Result 1."), ("tool", "Result 2."), ("user", "Hurry.")),
    ]


class Coder(World):
    def score(self, reply):
        return float(reply == BODY)


class Listener(Coder):
    def on_reply(self, reply):
        self.add_reward(float(reply == BODY))


@pytest.mark.parametrize("trainer", ["ours", "trl"])
@pytest.mark.parametrize("source", ["task", "wrap", "blocks", "numpy"])
def test_a_prompt_reaches_the_model_however_it_is_given(trainer, source):
    prompt = [*OPENING, assistant_message("Now?"), message("system", "Now.")]
    if source in ("blocks", "numpy"):
        listed = list if source == "blocks" else np.array
        prompt = listed([each | {"content": listed(blocks(*each["content"]))} for each in prompt])
    if source == "task":
        env = AgentEnv.local(Editor, [Task(id=n, prompt=prompt) for n in range(2)])
    else:
        env = AgentEnv.wrap(Counter, [{"prompt": prompt, "target": 1}] * 2)
    with env:
        text = train(env, [""], trainer, template="qwen3_5_nothink" if source == "task" else "qwen3").views[0].text
    assert "Be brief.\n\nBe kind." in text and "user\nAdd." in text and "user\nNow." in text


def test_one_image_block_keeps_the_blocks_of_every_row():
    contents = [blocks("Reach 1."), [{"type": "image"}, *blocks("Reach this.")]]
    with AgentEnv.wrap(Counter, [{"prompt": [message("user", each)], "target": 1} for each in contents]) as env:
        assert [len(row["prompt"][0]["content"]) for row in env.dataset] == [1, 2]


@pytest.fixture(scope="module")
def env():
    with AgentEnv.local(Coder, [Task(id=n, prompt="Write the body.") for n in range(2)]) as env:
        yield env


def reply_turns(name):
    """The body as a model would write it: at once, and after reasoning."""
    renderer = renderer_for(name)
    turn = renderer.turns.decode(renderer.turn_ids(assistant_message("REPLY")))
    thoughts = {
        "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "gemma4": "<|channel>thought\nHm.\n<channel|>",
    }
    thought = thoughts.get(name.partition("_")[0], "<think>Hm.</think>\n\n")
    if "</think>" in turn:
        after_thought = turn.replace("</think>", "Hm.</think>")
    else:  # These parsers know of no reasoning, or their prompts have closed it.
        after_thought = turn if name.startswith(("llama", "deepseekv3_v5", "deepseekv3_v6")) else thought + turn
    return [each.replace("REPLY", BODY + "\n") for each in (turn, after_thought)]


@every_template
def test_a_functions_body_keeps_its_indentation_under_every_template(env, name):
    renderer = renderer_for(name)
    for turn in reply_turns(name):
        assert played(env, renderer, turn).reply == BODY, turn
        for_agent = renderer.parse(renderer.encode(turn), renderer.prompt_ids(QUESTION, []), [])["content"]
        assert for_agent.rstrip() == BODY, turn


def test_an_agent_gets_the_indentation_too():
    renderer = renderer_for("qwen3_5_think")
    turn = renderer.encode(reply_turns("qwen3_5_think")[1])
    game, _ = played_by_agent(renderer, lambda task, endpoint: said(ask(endpoint))["content"] == BODY, [turn])
    assert game.outcome.reward == 1


@pytest.mark.parametrize("trainer", ["ours", "trl"])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_nothink"])
def test_a_reply_through_end_turn_is_the_same_text(trainer, template):
    ensure_tool_template(tokenizer := tiny_tokenizer(template))
    with AgentEnv.local(Listener, [Task(id=n, prompt="?") for n in range(2)], offer_end_turn=True) as env:
        assert (
            train(env, [call("end_turn", response=f"\n{BODY}\n"), ""], trainer, tokenizer=tokenizer).rewards == [2] * 4
        )


def test_a_served_model_gives_the_same_text(env):
    with chat_server(lambda request: f"<think>Hm.</think>\n\n{BODY}\n") as server:
        assert {each.reward for each in evaluate(env, **server.options).results} == {1}


@pytest.mark.parametrize(
    ("written", "reply"), [(f" \n\n{BODY}\n", BODY), (" 42\n", "42"), ("\tpass", "\tpass"), (" a\n b", " a\n b")]
)
def test_by_hand_it_is_the_same_text(env, written, reply):
    with env.episode("0") as game:
        game.next_turn().end(written)
        assert game.result().reply == reply


def test_a_served_world_gets_the_same_text(env):
    with serving(env) as url, AgentEnv(url) as served, served.episode("0") as game:
        game.next_turn().end(f"\n{BODY}\n")
        assert game.result().reward == 1


def test_a_reply_at_the_keyboard_keeps_its_indentation(env):
    assert playing.play(env, read=lambda prompt: "/reply     return a ").reply == "    return a"
