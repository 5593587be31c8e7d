"""A world that rewards its turns, and a game that must earn the same wherever it runs."""

import math

from agentenv_trl import Score, Task, World, tool

MINE_TASKS = [Task(id=str(number), prompt="Dig.", turns=["Again."], config={"depth": number}) for number in range(4)]


class Mine(World):
    @tool
    def dig(self, gold: float) -> str:
        """Dig."""
        self.add_reward(gold)
        return "dug"

    @tool
    def collapse(self) -> str:
        """Break the reward."""
        self.add_reward(math.nan)

    def on_reply(self, reply):
        self.add_reward(reply.count("!"))
        return super().on_reply(reply)

    def score(self, reply):
        return Score(0.5, reason="Half.")


def assert_rewards_add_up(env):
    episode = env.episode("0")
    episode.call("dig", gold=2)
    episode.call("dig", gold=-0.25)
    episode.next_turn().end("Gold!")
    episode.next_turn().end("Gold!!")
    outcome = episode.result()
    assert (outcome.reward, outcome.solved, outcome.reason) == (5.25, False, "Half.")
    assert [call.reward for call in outcome.calls[:2]] == [2, -0.25]
    episode = env.episode("0")
    episode.call("collapse")
    assert episode.result().crash.cause == "invalid_score"
