"""Graders that compare the final answer of a reply with a row's `answer`."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.score import Score
from agentenv_trl.data.choices import choices_of, right_label
from agentenv_trl.kit.graders.answers import FinalAnswer
from agentenv_trl.kit.graders.choice import chosen_label
from agentenv_trl.kit.graders.numbers import bare_number, number_of, only_number
from agentenv_trl.kit.graders.text import f1_of, normalised, unquoted
from agentenv_trl.utils.extras import require
from agentenv_trl.utils.keywords import did_you_mean

Row = Mapping[str, Any]
Grader = Callable[[str, Row], Score]


def exact(reply: str, row: Row) -> Score:
    given = FinalAnswer.of(reply)
    number = bare_number(unquoted(given.text))
    # A column of numbers does not say how they are written, so there 7 and 7.0 are the same answer.
    is_same_number = (
        number is not None
        and not number.is_percent
        and any(
            type(each) in (int, float) and number.value == Decimal(_spelled(each)) for each in _listed(row["answer"])
        )
    )
    return _score(given, is_same_number or any(_is_same_text(given, each) for each in right_answers(row["answer"])))


def numeric(reply: str, row: Row) -> Score:
    def is_right(expected: str) -> bool:
        if (wanted := only_number(expected)) is None:  # Word problems also have answers such as "Yes" and "3:30".
            return _is_same_text(given, expected)
        return (number := number_of(given)) is not None and number.matches(wanted)

    given = FinalAnswer.of(reply)
    return _score(given, any(map(is_right, right_answers(row["answer"]))))


def math(reply: str, row: Row) -> Score:
    from agentenv_trl.kit.graders.symbolic import is_equivalent

    given, answers = FinalAnswer.of(reply), right_answers(row["answer"])
    return _score(given, any(_is_same_formula(given, each) or is_equivalent(given, each) for each in answers))


def choice(reply: str, row: Row) -> Score:
    given, choices = FinalAnswer.of(reply), choices_of(row)
    chosen = chosen_label(given, choices)
    right = [choices[right_label(each, choices)] for each in _listed(row["answer"])]
    return _score(given, chosen is not None and choices[chosen] in right)


def f1(reply: str, row: Row) -> Score:
    given = FinalAnswer.of(reply)
    return _score(given, max(f1_of(given.text, each) for each in right_answers(row["answer"])))


GRADERS: dict[str, Grader] = {each.__name__: each for each in (exact, numeric, math, choice, f1)}


def grader(name: str) -> Grader:
    """The function `(reply, row) -> Score` of this name: `exact`, `numeric`, `math`, `choice` or `f1`."""
    if name not in GRADERS:
        raise SetupError(f"There is no grader {name!r}.{did_you_mean(name, GRADERS)} Name one, or pass a function.")
    if name == "math":
        require("math_verify", "math")
        from agentenv_trl.kit.graders.symbolic import workers

        workers.prepare()
    return GRADERS[name]


def is_built_in(function: object) -> bool:
    return function in GRADERS.values()


def is_number(answer: Any) -> bool:
    return any(only_number(each) is not None for each in right_answers(answer))


def right_answers(answer: Any) -> list[str]:
    """A row's answer may be a list of right answers, or a worked solution that states one."""
    return [FinalAnswer.of(_spelled(each), may_hedge=False).text for each in _listed(answer)]


def _listed(answer: Any) -> list[Any]:
    return list(answer) if isinstance(answer, list | tuple) else [answer]


def _spelled(answer: Any) -> str:
    """A float's last digits are noise, and in LaTeX the `e` of `1e-05` would be Euler's number."""
    return format(Decimal(f"{answer:.15g}"), "f") if isinstance(answer, float) else str(answer)


def _is_same_text(given: FinalAnswer, expected: str) -> bool:
    return normalised(given.text) == normalised(expected)


def _is_same_formula(given: FinalAnswer, expected: str) -> bool:
    """Letter case matters in a formula, and not in a word or a choice."""
    is_words = normalised(expected).replace(" ", "").isalpha()
    return _is_same_text(given, expected) if is_words else unquoted(given.text) == unquoted(expected)


def _score(given: FinalAnswer, reward: float) -> Score:
    reward = float(reward) if given.text else 0.0
    shown = given.text if len(given.text) <= 80 else f"...{given.text[-80:]}"
    verdict = "right" if reward == 1 else "partly right" if reward else "wrong"
    return Score(reward, reason=f"The final answer is {shown!r}, and {verdict}.")
