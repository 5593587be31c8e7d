"""`Arena` answers in the words of TextArena's Wordle-v0 under OpenEnv, which needs NLTK's data to run."""

import pytest
from openenv.core.env_server.types import Action, Observation

from agentenv_trl import AgentEnv, Ending, SetupError
from agentenv_trl.serve import serving
from agentenv_trl.textarena import connect_wordle
from agentenv_trl.worlds.wordle import allowed_words, feedback, rules
from tests.serve.test_serving import Vault, task
from tests.support.openenv_servers import Base, plain, play, results

SECRET = "stone"


class Say(Action):
    message: str


class History(Observation):
    messages: list[dict]


class Arena(Base):
    opening = "You are Playing Wordle.\nA secret 5-letter word has been chosen. You have 6 attempts to guess it.\n"

    def reset(self, **kwargs):
        self.history, self.turns, self.warned, self.partial = "", 0, False, 0
        return self.say(self.opening)

    def say(self, text, **fields):
        self.history += f"\n[GAME] {text}" if text else ""
        return History(**{"messages": [{"sender_id": -1, "content": self.history}], "reward": 0.0, **fields})

    def step(self, action, **kwargs):
        self.say(action.message)
        word = action.message.strip("[]")
        if word == SECRET:
            return self.say("", reward=1.0, done=True)
        if word not in allowed_words():
            if self.warned:
                return self.say("", reward=self.partial, done=True)
            self.warned = True
            return self.say(f"You attempted an invalid move. Reason: '{word}' is not an English word.")
        marks, self.turns, self.warned = feedback(word, SECRET), self.turns + 1, False
        self.partial = (marks.count("G") + marks.count("Y") / 2) / 5
        text = f"You submitted [{word}].\nFeedback:\n{' '.join(word.upper())}\n{marks}\n"
        end = {"reward": self.partial, "done": True} if self.turns == 6 else {}
        return self.say(f"{text}You have {6 - self.turns} guesses left.", **end)


@pytest.fixture(scope="module")
def arena():
    with plain(Arena, Say) as running, connect_wordle(running.url) as env:
        yield env


def guesses(*words):
    return [("guess", {"word": word}) for word in words]


@pytest.mark.parametrize(
    "words",
    [
        ("crane", " Stone "),
        ("crane", "qqqqq", "toolong", "[stone]", "store", "stone"),
        ("crane", "about", "house", "plant", "water", "store"),
        ("crane", "about", "house", "plant", "water", "stone"),
        ("x",) * 6,
    ],
)
def test_the_model_sees_what_it_sees_of_the_local_wordle(arena, words):
    with AgentEnv.local("wordle", [{"id": "t", "prompt": rules(), "config": {"secret": SECRET}}]) as local:
        here, there = play(local, "t", *guesses(*words)), play(arena, "train-0", *guesses(*words))
        assert arena.factory._toolset.schemas == local.factory._toolset.schemas
    assert (there.prompt, results(there), there.solved) == (here.prompt, results(here), here.solved)
    assert there.ending is Ending.FINISHED
    assert there.reward == here.reward if here.solved else there.reward < 0.4


def test_a_partial_reward_is_no_win_and_counts_once(arena):
    outcome = play(arena, "eval-0", *guesses("store", "qqqqq", "zzzzz", "stone"))
    assert results(outcome)[2:] == ["Error: That is not in the word list. Too many invalid guesses. You lost."]
    assert (outcome.solved, outcome.metrics["server_reward"]) == (False, 0.8)
    assert outcome.reward == pytest.approx(0.4 * 0.8 * 0.9)


def test_ignored_seeds_are_warned_of_before_training(caplog):
    with plain(Arena, Say) as running, connect_wordle(running.url) as env:
        play(env, "train-0", *guesses("crane"))
    assert caplog.text.count("ignores seeds") == 1


@pytest.mark.parametrize(("options", "connections"), [({}, 16), ({"max_connection_age": 1800}, 3)])
def test_every_game_has_a_new_connection_unless_the_user_keeps_them(options, connections):
    with plain(Arena, Say) as running, connect_wordle(running.url, **options) as env:
        before = running.seen["websocket"]
        for _ in range(4):
            games = [env.episode("train-0") for _ in range(4)]
            for game in games:
                game.call("guess", word=SECRET)
            assert all(game.result().solved for game in games)
        assert running.seen["websocket"] - before in (connections, connections + bool(options))


def test_our_own_wordle_is_played_as_it_is():
    with AgentEnv.local("wordle") as local, serving(local) as url, connect_wordle(url) as served:
        assert set(served.tasks) == set(local.tasks)
        moves = guesses("crane", local.tasks["eval-3"].config["secret"])
        assert play(served, "eval-3", *moves).calls == play(local, "eval-3", *moves).calls
        assert play(served, "eval-3", *moves).solved


class Sudoku(Arena):
    opening = "You are playing Sudoku."


def test_another_game_is_refused():
    with plain(Sudoku, Say) as running, pytest.raises(SetupError, match="TEXTARENA_ENV_ID"):
        connect_wordle(running.url)
    with serving(Vault, tasks=[task("t")]) as url, pytest.raises(SetupError, match="no tool `guess`"):
        connect_wordle(url)
