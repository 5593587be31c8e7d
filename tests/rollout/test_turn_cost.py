"""The work of a turn follows what is new in it, however long the history is."""

import json
from collections import Counter

import pytest
from PIL import Image
from transformers import PreTrainedTokenizerFast

from agentenv_trl import AgentEnv, Task, World, evaluate, tool
from agentenv_trl.chat import messages
from agentenv_trl.chat.pieces import PIECE_TOKENS
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.requests import ClientRequest
from agentenv_trl.chat.tokens import Tokens
from tests.support.chat_server import chat_server, completion
from tests.support.long_games import turn_costs
from tests.support.training import tiny_tokenizer


def counting_renderer(template):
    work = Counter()

    class Counting(PreTrainedTokenizerFast):
        def encode(self, text, **options):
            work["encoded"] += len(text)
            return super().encode(text, **options)

        def decode(self, ids, **options):
            work["decoded"] += len(ids)
            return super().decode(ids, **options)

        def parse_response(self, response, schema=None, *, prefix, **options):
            work["parsed"] += len(prefix) + len(response)
            return super().parse_response(response, schema, prefix=prefix, **options)

        def apply_chat_template(self, *arguments, **options):
            work["rendered"] += len(rendered := super().apply_chat_template(*arguments, **options))
            return rendered

    tokenizer = tiny_tokenizer(template)
    tokenizer.__class__ = Counting
    return Renderer(tokenizer), work


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("answer", ["tool", "user"])
@pytest.mark.parametrize("player", ["world", "agent"])
def test_a_late_turn_takes_no_more_work_than_an_early_one(player, answer, template):
    renderer, work = counting_renderer(template)
    costs, game = turn_costs(renderer, player, answer, work.copy, 10_000)
    early, late = (sum((cost for _, cost in some), Counter()) for some in (costs[2:7], costs[-5:]))
    # After a user's message, only the template can say whether it rewrites the history, as Qwen3's does.
    assert (len(game.segments) > 1) == (answer == "user" and template == "qwen3")
    for kind in ["encoded", "decoded", "parsed"] + ["rendered"] * (answer == "tool"):
        assert late[kind] <= 1.3 * early[kind], kind
    assert early["decoded"] and early["parsed"] and early["rendered"]


@pytest.mark.parametrize("player", ["world", "agent"])
def test_a_message_is_prepared_for_the_model_once(player, monkeypatch):
    seen, shown = Counter(), Renderer.shown
    monkeypatch.setattr(Renderer, "shown", lambda self, new: seen.update(messages=len(new)) or shown(self, new))
    costs, _ = turn_costs(Renderer(tiny_tokenizer()), player, "tool", lambda: seen["messages"], 3000)
    assert {count for _, count in costs} == {1}


@pytest.mark.parametrize("line", ["I could stop here.\n", "I could call <tool_call>{}</tool_call> here. "])
def test_a_long_thought_is_not_decoded_again_at_each_place_where_it_might_stop(line):
    renderer, work = counting_renderer("qwen3")
    turns = renderer.for_rollout().turns.for_request(one_call=True, stop_strings=["here.\n"])
    ids = renderer.encode(f"<think>{line * 200}</think>Stop here.\n")
    work.clear()
    assert [end for end in range(1, len(ids) + 1) if turns.should_stop(ids[:end], False)] == [len(ids)]
    assert not turns.settle(turn := Tokens.sampled(ids), 100_000, False) and turn.ids[:-1] == ids
    assert work["decoded"] <= 2 * len(ids) + 200 * 2 * PIECE_TOKENS


def test_an_agents_requests_share_the_messages_that_they_repeat():
    history = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Go."}]
    first, second = (
        ClientRequest.read({"model": "policy", "messages": each})
        for each in (history, [history[1], history[0] | {"content": "Go!"}])
    )
    assert second.messages[0] is first.messages[1] and second.messages[1].content == "Go!"


def test_each_image_is_written_once_for_a_served_model(monkeypatch):
    class Gallery(World):
        @tool
        def look(self) -> Image.Image:
            """Look at the next picture."""
            return Image.new("RGB", (8, 8), (len(self.calls), 0, 0))

        def score(self, reply):
            return 1

    written, data_url = [], messages.data_url
    monkeypatch.setattr(messages, "data_url", lambda image: written.append(image) or data_url(image))
    look = '<tool_call>\n{"name":"look","arguments":{}}\n</tool_call>'
    env = AgentEnv.local(Gallery, [Task(id="t", prompt="Look.", max_calls=5)])
    with chat_server(lambda request: completion(look)) as server, env:
        evaluate(env, **server.options, rollouts=1, progress=False)
    assert len(written) == json.dumps(server.requests[-1]).count("data:image/png") == 4
