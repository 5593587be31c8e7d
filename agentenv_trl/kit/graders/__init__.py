"""Graders that compare a reply with a row's `answer`."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.extras import require
from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.core.score import Score
from agentenv_trl.kit.graders.answers import FinalAnswer, grade, right_answers, same_text
from agentenv_trl.kit.graders.numbers import only_number

Grader = Callable[[str, Mapping[str, Any]], Score]
NAMES = ("exact", "numeric", "math")

_TOLERANCE = 1e-4


def grader(name: str) -> Grader:
    """The function `(reply, row) -> Score` of this name: `exact`, `numeric` or `math`."""
    if name not in NAMES:
        raise SetupError(f"There is no grader {name!r}.{did_you_mean(name, NAMES)} Name one, or pass a function.")
    if name != "math":
        return exact if name == "exact" else numeric
    require("math_verify", "math")
    from agentenv_trl.kit.graders.math import symbolic, workers

    workers.prepare()
    return symbolic


def is_built_in(function: object) -> bool:
    return getattr(function, "__module__", None) in (__name__, f"{__name__}.math")


def exact(reply: str, row: Mapping[str, Any]) -> Score:
    return grade(reply, row, same_text)


def numeric(reply: str, row: Mapping[str, Any]) -> Score:
    return grade(reply, row, _same_number)


def is_number(answer: Any) -> bool:
    return any(only_number(each) is not None for each in right_answers(answer))


def _same_number(given: FinalAnswer, expected: str) -> bool:
    if (wanted := only_number(expected)) is None:  # Sets of word problems also have answers such as "Yes" and "3:30".
        return same_text(given, expected)
    tolerance = 0 if wanted.denominator == 1 else abs(wanted) * Fraction(_TOLERANCE)
    return (number := given.number) is not None and abs(number - wanted) <= tolerance
