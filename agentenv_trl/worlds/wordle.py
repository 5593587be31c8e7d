"""Wordle: find a five-letter word in six guesses."""

import functools
import random
import re
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from importlib import resources

from agentenv_trl import Move, Score, SetupError, Task, ToolError, World, tool

GUESSES = 6
MAX_INVALID = 6
"""An invalid guess costs no turn, but this many end the game."""
FEW_WORDS = (
    *("about", "brave", "chair", "dream", "earth", "flame", "ghost", "house"),
    *("lemon", "money", "night", "plant", "river", "stone", "tiger", "water"),
)
_EVAL_EVERY = 4
_FEEDBACK = re.compile(r"[GYX](?: [GYX]){4}")


@functools.cache
def _word_list(name: str) -> tuple[str, ...]:
    return tuple((resources.files(__package__) / "data" / f"wordle_{name}.txt").read_text(encoding="ascii").split())


@functools.cache
def allowed_words() -> frozenset[str]:
    return frozenset(_word_list("allowed"))


def secret_words() -> tuple[str, ...]:
    return _word_list("secrets")


def feedback(guess: str, secret: str) -> str:
    """G for the right place, Y for elsewhere, X for absent. A letter of the secret is spent once, greens first."""
    unspent = [wanted for given, wanted in zip(guess, secret, strict=True) if given != wanted]
    marks = []
    for given, wanted in zip(guess, secret, strict=True):
        if given == wanted:
            marks.append("G")
        elif given in unspent:
            unspent.remove(given)
            marks.append("Y")
        else:
            marks.append("X")
    return " ".join(marks)


def rules(guesses: int = GUESSES) -> str:
    return (
        f"Play Wordle. Find the secret five-letter word in {guesses} guesses, calling `guess` with one word at a time. "
        "Each letter gets a mark: G is in the right place, Y is elsewhere in the word, X is not in it."
    )


def reduced_tasks(words: Sequence[str] = FEW_WORDS, guesses: int = 3) -> list[Task]:
    """A small game, in which only `words` are allowed. It holds no secret back: both splits play all of them."""
    prompt = f"{rules(guesses)} The words are: {' '.join(words)}."
    return [
        Task(
            id=f"{split}-{index}",
            split=split,
            prompt=prompt,
            config={"secret": secret, "words": tuple(words), "guesses": guesses},
        )
        for split in ("train", "eval")
        for index, secret in enumerate(words)
    ]


class Wordle(World):
    """A task's config has `secret`, and may have `guesses` and a list of `words` that replaces the dictionary.

    A solve earns 1 and a loss at most 0.4. Each invalid guess takes a twentieth off either.
    A quarter of the secrets appear only in the split `eval`.
    """

    def __init__(self, expert_lapses: float = 0.0) -> None:
        """`expert_lapses` is how often the expert ignores the feedback, which leaves GRPO something to learn."""
        self.expert_lapses = expert_lapses

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        # Shuffled, so that a task's number says nothing of its secret.
        secrets = sorted(secret_words(), key=lambda word: random.Random(word).random())
        numbers: Counter[str] = Counter()
        for index, secret in enumerate(secrets):
            split = "train" if index % _EVAL_EVERY else "eval"
            yield Task(id=f"{split}-{numbers[split]}", split=split, prompt=rules(), config={"secret": secret})
            numbers[split] += 1

    def reset(self, task: Task) -> None:
        self.secret = str(task.config.get("secret", "")).lower()
        self.words = tuple(word.lower() for word in task.config.get("words", ()))
        self.max_guesses = int(task.config.get("guesses", GUESSES))
        self.guesses: list[str] = []
        self.invalid = 0
        if not all(map(_is_five_letters, (self.secret, *self.words))) or self.secret not in (self.words or self.secret):
            raise SetupError(f"Task {task.id!r} needs config.secret: five letters, and one of config.words if given.")

    @tool
    def guess(self, word: str) -> str:
        """Guess the secret word, and get a mark for each letter.

        Args:
            word: A five-letter English word.
        """
        word = word.strip().lower()
        if word != self.secret and word not in (self.words or allowed_words()):
            raise self._refuse("That is not in the word list." if _is_five_letters(word) else "Give five letters.")
        self.guesses.append(word)
        left = self.max_guesses - len(self.guesses)
        if word == self.secret or not left:
            self.finish()
        status = "You won." if word == self.secret else f"Guesses left: {left}." if left else "You lost."
        return f"{word}: {feedback(word, self.secret)}. {status}"

    def _refuse(self, reason: str) -> ToolError:
        self.invalid += 1
        if self.invalid < MAX_INVALID:
            return ToolError(f"{reason} Try another word.")
        self.finish()
        return ToolError(f"{reason} Too many invalid guesses. You lost.")

    def score(self, reply: str) -> Score:
        solved = self.secret in self.guesses
        marks = [feedback(word, self.secret) for word in self.guesses]
        closeness = max(((mark.count("G") + mark.count("Y") / 2) / 5 for mark in marks), default=0)
        effort = len(set(self.guesses)) / self.max_guesses
        reward = (1 if solved else 0.3 * closeness + 0.1 * effort) * (1 - self.invalid / 20)
        return Score(reward, solved, {"guesses": len(self.guesses), "invalid_guesses": self.invalid})

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        """Plays from the feedback alone, so that a model can learn to do the same."""
        pool = self.words or secret_words()
        candidates = list(pool)
        while True:
            word = rng.choice(pool) if rng.random() < self.expert_lapses else _informative(candidates, rng)
            result = yield "guess", {"word": word}
            marks = _FEEDBACK.findall(result)[0]
            candidates = _matching(candidates, word, marks) or _matching(sorted(allowed_words()), word, marks) or [word]


def _is_five_letters(word: str) -> bool:
    return len(word) == 5 and word.isascii() and word.isalpha()


def _matching(words: Iterable[str], guess: str, marks: str) -> list[str]:
    # Most words fail this quick test, which spares working out their feedback.
    present = {letter for letter, mark in zip(guess, marks.split(), strict=True) if mark != "X"}
    absent = set(guess) - present
    return [
        word for word in words if absent.isdisjoint(word) and present.issubset(word) and feedback(guess, word) == marks
    ]


def _informative(candidates: list[str], rng: random.Random) -> str:
    """Of a few candidates, the one whose feedback best tells the others apart."""
    options, sample = (rng.sample(candidates, min(size, len(candidates))) for size in (8, 60))
    return max(options, key=lambda option: len({feedback(option, word) for word in sample}))
