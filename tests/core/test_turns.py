import gc
import threading
import tracemalloc

import pytest

from agentenv_trl import AgentEnv, LateReplyError, Task, ToolError, World
from agentenv_trl.core.episode import OVER
from tests.support.worlds import WAIT

QUIZ = [Task(id="quiz", prompt="One?", turns=["Two?", "Three?"]), Task(id="single", prompt="One?")]


class Quiz(World):
    def score(self, reply):
        return len([each for each in self.replies if each == "yes"]) + (reply == "last") / 2


def test_turns_by_hand():
    with AgentEnv.local(Quiz, QUIZ) as env:
        episode, prompts = env.episode("quiz"), []
        while turn := episode.next_turn():
            prompts.append(turn.prompt)
            turn.end("last" if turn.index == 2 else "yes")
        assert prompts == ["One?", "Two?", "Three?"]
        assert (episode.result().reward, episode.result().turns_left_open) == (2.5, 0)


def test_end_turn_hands_over_a_reply_and_returns_the_next_prompt():
    with AgentEnv.local(Quiz, QUIZ) as env:
        assert env.episode("single").tools == []
        episode = env.episode("quiz")
        assert [episode.call("end_turn", response="yes") for _ in range(4)] == ["Two?", "Three?", OVER, OVER]
        assert episode.result().reward == 3


def test_a_world_can_write_the_next_prompt():
    class Haggler(Quiz):
        async def on_reply(self, reply):
            return None if reply == "yes" else f"Why {reply}?"

    with AgentEnv.local(Haggler, QUIZ) as env:
        episode = env.episode("single")
        assert [episode.call("end_turn", response=text) for text in ("no", "yes")] == ["Why no?", OVER]


def test_open_turns_are_counted_and_warned_of(caplog):
    with AgentEnv.local(Quiz, QUIZ) as env:
        episode = env.episode("quiz")
        episode.next_turn().end("yes")
        assert (episode.result().reward, env.counts["turns_left_open"]) == (1, 2)
    assert "end_turn" in caplog.text


def test_a_second_reply_to_a_turn_is_refused():
    with AgentEnv.local(Quiz, QUIZ) as env:
        episode = env.episode("quiz")
        turn = episode.next_turn()
        turn.end("no")
        with pytest.raises(LateReplyError):
            turn.end("yes")
        assert episode.next_turn().prompt == "Two?"
        assert episode.result().reward == 0


def test_ten_thousand_late_replies_are_refused_and_leave_memory_flat():
    timed_out = threading.Event()

    class Impatient(Quiz):
        def close(self):
            timed_out.set()

    def reply_late(count):
        for number in range(count):
            with pytest.raises(LateReplyError, match="no reply within"):
                turn.end(f"{number}" + "x" * 10_000)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with AgentEnv.local(Impatient, QUIZ, reply_timeout=0.5) as env:
        episode = env.episode("quiz")
        turn = episode.next_turn()
        assert timed_out.wait(WAIT)
        tracemalloc.start()
        try:
            before, after = reply_late(100), reply_late(10_000)
        finally:
            tracemalloc.stop()
        assert after - before < 100_000
        assert (episode.result().reward, episode.result().fault.cause) == (None, "reply_timeout")


def test_a_turn_left_open_is_not_scored_on_the_reply_before_it():
    with AgentEnv.local(Quiz, QUIZ) as env:
        episode = env.episode("quiz")
        episode.call("end_turn", response="last")
        assert (episode.result().reply, episode.result().reward) == ("", 0)


def test_a_refused_reply_is_a_mistake_that_leaves_the_turn_open():
    class Picky(Quiz):
        def on_reply(self, reply):
            if reply != "yes":
                raise ToolError("Say yes.")

    with AgentEnv.local(Picky, QUIZ) as env:
        retried, plain = env.episode("single"), env.episode("single")
        turn = retried.next_turn()
        assert [turn.call("end_turn", response=text) for text in ("last", "yes")] == ["Error: Say yes.", OVER]
        plain.next_turn().end("no")
        assert (retried.result().reward, plain.result().reward) == (1, 0)
