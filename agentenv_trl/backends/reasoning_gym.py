"""reasoning-gym's generated puzzles, as rows and a reward function for `AgentEnv.from_dataset`."""

import functools
import pickle
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.kit.graders.answers import FinalAnswer, Form
from agentenv_trl.utils.extras import require
from agentenv_trl.utils.keywords import did_you_mean
from agentenv_trl.workers.calls import FunctionWorkers

SYSTEM_PROMPT = "Work the problem out. Then give only your final answer between <answer> and </answer>."
BATCH = 200
SECONDS = 10
_HELD_OUT_FROM = BATCH * 10**7
# NaN is never further from the right number than a tolerance, and SymPy takes "x or y" for x.
_UNSOUND = re.compile(r"(?i)\b(?:nan|or)\b")
_ARITHMETIC = re.compile(r"(?:[\d\s()+-]|\*(?!\*)|/(?!/))+")
_REFUSED = {"propositional_logic": "it pays in full for a conclusion that only repeats a premise"}

workers = FunctionWorkers()


class Puzzles:
    """A puzzle is drawn from the seed plus its index, so the held-out ones start where training never gets."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        require("reasoning_gym", "reasoning-gym")
        from reasoning_gym.factory import DATASETS

        if name not in DATASETS:
            raise SetupError(f"reasoning-gym has no dataset {name!r}.{did_you_mean(name, DATASETS)}")
        for each in (name, *(getattr(part, "name", "") for part in config.get("datasets") or ())):
            if each in _REFUSED:
                raise SetupError(f"{each} would teach the wrong thing: {_REFUSED[each]}. Choose another dataset.")
        self._dataset = pickle.dumps((name, dict(config)))
        try:
            batch_of(self._dataset, 0)
        except (TypeError, AssertionError, ValueError) as error:
            raise SetupError(f"reasoning-gym refuses this `config` for {name}: {error}") from None
        workers.prepare()

    def row(self, index: int) -> Any:
        return batch_of(self._dataset, index // BATCH)[index % BATCH]

    def held_out(self) -> list[Any]:
        return [self.row(_HELD_OUT_FROM + index) for index in range(BATCH)]

    def score(self, reply: str, row: dict[str, Any]) -> float:
        """Only a whole, right answer is paid. reasoning-gym's partial credit also goes to fragments and hedges."""
        final, expected = FinalAnswer.of(reply), str(row["answer"])
        answer = final.text
        if final.rest and "\n" in expected:  # A remark may follow it, after a blank line.
            answer = "\n\n".join(final.rest.strip().split("\n\n")[: expected.strip().count("\n\n") + 1])
        if final.form is not Form.ENCLOSED and not expected.endswith("."):
            answer = answer.removesuffix(".")
        if _UNSOUND.search(answer) and not _UNSOUND.search(expected):
            return 0.0
        return workers.call(functools.partial(_score, self._dataset, answer, row), SECONDS)


@functools.lru_cache(16)
def batch_of(dataset: bytes, number: int) -> Any:
    """`dataset` is a name and a config, pickled. Some datasets make all their puzzles at once, so each is small."""
    from reasoning_gym.factory import create_dataset

    name, config = pickle.loads(dataset)
    return create_dataset(name, **config | {"seed": (config.get("seed") or 0) + number * BATCH, "size": BATCH})


def _score(dataset: bytes, answer: str, row: dict[str, Any]) -> float:
    scorer = batch_of(dataset, 0).score_answer
    further_test = _FURTHER_TESTS.get(row.get("metadata", {}).get("source_dataset"))
    try:
        # A sum of shares may fall short of 1 by a rounding error.
        return float(scorer(answer, row) > 1 - 1e-9 and (further_test is None or further_test(answer, row)))
    except BaseException:  # Some scorers raise on an answer of the wrong form, which is simply a wrong answer.
        return 0.0


def _makes_24(answer: str, row: dict[str, Any]) -> bool:
    from sympy import parse_expr

    has_the_numbers = sorted(map(int, re.findall(r"\d+", answer))) == sorted(row["metadata"]["numbers"])
    return bool(has_the_numbers and _ARITHMETIC.fullmatch(answer) and parse_expr(answer) == 24)


def _is_near(given: Fraction, expected: Fraction) -> bool:
    return abs(given - expected) <= min(Fraction(1, 10_000), expected / 10)


def _no_more_than_expected(pattern: str) -> Callable[[str, dict[str, Any]], bool]:
    return lambda answer, row: len(re.findall(pattern, answer)) <= len(re.findall(pattern, row["answer"]))


_FURTHER_TESTS: dict[str, Callable[[str, dict[str, Any]], bool]] = {
    # Its scorer takes any four numbers, and cuts 24.5 down to 24.
    "puzzle24": _makes_24,
    # Its scorer compares `bool(answer)` with `bool("False")`, so any text is right.
    "game_of_life_halting": lambda answer, row: answer.lower() == row["answer"].lower(),
    # Its scorer pays for any start of the right digits, such as "0".
    "coin_flip": lambda answer, row: _is_near(Fraction(answer), Fraction(row["answer"])),
    # These scorers read only the start of an answer, so they pay for a list of guesses.
    **dict.fromkeys(
        ("advanced_geometry", "fraction_simplification", "gsm_symbolic", "time_intervals"),
        _no_more_than_expected(r"\d[\d.:]*"),
    ),
    **dict.fromkeys(("letter_jumble", "spell_backward", "word_sorting"), _no_more_than_expected(r"\w")),
}
"""What an answer must also pass, for the datasets whose scorers pay a wrong one in full."""
