import itertools
import random
from importlib import resources

import pytest

from agentenv_trl import AgentEnv, Task
from agentenv_trl.core import runtime
from agentenv_trl.rollout.expert_policy import play_expert
from agentenv_trl.worlds.wordle import MAX_INVALID, allowed_words, feedback, secret_words


@pytest.fixture(scope="module")
def env():
    with AgentEnv.local("wordle") as env:
        yield env


def play(secret, words):
    with AgentEnv.local("wordle", [Task(id="t", prompt="", config={"secret": secret})]) as env:
        episode = env.episode("t")
        return [episode.call("guess", word=word) for word in words], episode.result()


@pytest.mark.parametrize(
    ("guess", "secret", "marks"),
    [
        ("speed", "abide", "X X Y X Y"),
        ("speed", "erase", "Y X Y Y X"),
        ("eerie", "those", "X X X X G"),
        ("allee", "label", "Y Y Y G X"),
        ("mamma", "maxim", "G G Y X X"),
    ],
)
def test_repeated_letters(guess, secret, marks):
    assert feedback(guess, secret) == marks


def test_each_letter_is_marked_as_often_as_both_words_hold_it():
    words = ["".join(letters) for letters in itertools.product("abc", repeat=5)]
    for guess, secret in itertools.product(words[::7], words):
        marked = [letter for letter, mark in zip(guess, feedback(guess, secret).split(), strict=True) if mark != "X"]
        assert all(marked.count(letter) == min(guess.count(letter), secret.count(letter)) for letter in "abc")


def test_words_and_splits(env):
    assert len(allowed_words()) >= 4000
    assert set(secret_words()) <= allowed_words()
    train, held_out = ({t.config["secret"] for t in env.tasks.values() if t.split == s} for s in ("train", "eval"))
    assert len(held_out) >= 500
    assert not train & held_out
    assert env.dataset.column_names == ["prompt", "task_id"]
    assert "Kevin Atkinson" in (resources.files("agentenv_trl.worlds") / "data/SCOWL_NOTICE.txt").read_text("utf-8")


def test_each_reply_has_only_the_newest_feedback():
    results, outcome = play("crane", ["slate", "zzzzz", " CRANE "])
    assert results == [
        "slate: X X G X G. Guesses left: 5.",
        "Error: That is not in the word list. Try another word.",
        "crane: G G G G G. You won.",
    ]
    assert (outcome.solved, outcome.metrics) == (True, {"guesses": 2, "invalid_guesses": 1})


def test_six_guesses_and_the_secret_stays_secret():
    results, outcome = play("crane", ["slate"] * 6 + ["crane"])
    assert "You lost" in results[5]
    assert "crane" not in "".join(results)
    assert not outcome.solved


def test_a_solve_beats_any_loss_and_honest_play_beats_the_rest():
    def reward(words):
        return play("crane", words)[1].reward

    near_misses = ["crate", "crave", "craze", "crank", "crone", "caner"]
    assert reward(["?"] * (MAX_INVALID - 1) + near_misses[:5] + ["crane"]) > reward(near_misses) > reward(["slate"] * 6)
    assert reward(["moist"]) > reward([]) == reward(["?"] * 20) == 0
    assert reward(["slate"]) > reward(["?", "slate"])


def test_the_expert_solves_nearly_all(env):
    suite = env.suites[0]
    tasks = [task for task in suite.tasks.values() if task.split == "eval"][:100]
    outcomes = [runtime.run(play_expert(suite.start(task), random.Random(task.id))) for task in tasks]
    assert sum(outcome.solved for outcome in outcomes) >= 95
