"""Games of many equal turns, played by a real policy, with a meter that is read at each turn."""

import itertools
import json
import urllib.request

from agentenv_trl import AgentEnv, Task, World, tool
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.core.content import assistant_message
from agentenv_trl.rollout.loop import play
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.sampling.base import Sampler

TASK = Task(id="book", prompt="Read it all.")
LAST = "Enough."
READ = {"type": "function", "function": {"name": "read", "description": "Read on.", "parameters": {}}}


def page(number):
    """Each is different, so that no cache of results can help."""
    line = "the content of the message is a function of its role, n'est-ce pas \u00e9t\u00e9? "
    return f"Page {number:04}: {line * 10}"


class Book(World):
    @tool
    def read(self) -> str:
        """Read on."""
        return page(len(self.calls))

    def on_reply(self, reply):
        return None if reply == LAST else page(len(self.replies))

    def score(self, reply):
        return 1


def reader(task, endpoint):
    """It reads until the policy has nothing more to say."""
    messages, headers = task.messages, {"Authorization": f"Bearer {endpoint.api_key}"}
    while True:
        body = json.dumps({"model": endpoint.model, "messages": messages, "tools": [READ]}).encode()
        request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            message = json.load(response)["choices"][0]["message"]
        if message["content"] == LAST:
            return 1
        calls = message.get("tool_calls")
        kind = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        messages += [message, kind | {"content": page(len(messages))}]


class Metered(Sampler):
    """It answers at once, on the loop, and asks `should_stop` after each token as a real sampler does."""

    def __init__(self, turn, last_turn, meter, tokens):
        super().__init__()
        self.turn, self.last_turn, self.meter, self.tokens, self.readings = turn, last_turn, meter, tokens, []

    async def sample(self, request):
        self.readings.append((len(request.prompt), self.meter()))
        ids = []
        for token in self.turn if len(request.prompt) < self.tokens else self.last_turn:
            ids.append(token)
            if request.should_stop(ids):
                break
        return Tokens.sampled(ids)


def turn_costs(renderer, player, answer, meter, tokens):
    """For each turn up to a history of `tokens`, that history's length and what the meter counted. Also the game.

    `player` is "world" or "agent". The model's turns get an `answer` from a "tool" or from the "user".
    """
    message = assistant_message(calls=[("read", {})]) if answer == "tool" else assistant_message("Go on.")
    turn = renderer.turn_ids(message | {"reasoning_content": "I must read more."})
    sampler = Metered(turn, renderer.turn_ids(assistant_message(LAST)), meter, tokens)
    if player == "agent":
        env = AgentEnv.agent(reader, [TASK], runner="threads", max_turns=10_000)
    else:
        env = AgentEnv.local(Book, [TASK], offer_end_turn=False, max_turns=10_000)
    with env:
        game = sampler.run(play(env.suites[0].start(TASK), ModelPolicy(renderer, sampler, tokens * 2, 0)))
    assert game.outcome.reward == 1 and sampler.readings[-1][0] >= tokens, game.outcome
    return [(length, after - before) for (_, before), (length, after) in itertools.pairwise(sampler.readings)], game
