"""Compares expressions with math-verify. That runs in a worker, because its time limits need a main thread."""

import re
import threading
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout
from sympy import Float, Rational

from agentenv_trl.kit.graders.answers import OR, FinalAnswer, Form, first_clause, sentences
from agentenv_trl.kit.graders.numbers import Number, bare_number, boxed_number, number_of, only_number
from agentenv_trl.kit.graders.text import with_spaced_tuples
from agentenv_trl.workers.calls import FunctionWorkers

_DELIMITED = re.compile(r"(?s)(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\\((.+?)\\\)|(?<!\\)\\\[(.+?)\\\]")
_COMMAND = re.compile(r"\\(?:begin|end|text\w*|math\w+|mbox)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"(?<![\w{])(?!sin|cos|tan|log|exp)(?:[a-zA-Z]{3,}|is|or|to)(?![\w(}])")
_VARIABLE = re.compile(r"\d(?![eE][-+]\d)(?:[a-zA-Z]{1,2}| [a-zA-Z])\b")
_UNIT = re.compile(r"(?<=\S)(?:\\[,; ]|[\s~])*\\(?:text|mbox|mathrm)\s*\{[~\s]*([a-zA-Z /]{2,}|m)\}(?:\^\{?[23]\}?)?\Z")
_SCIENTIFIC = re.compile(r"(?<=\d)[eE]([-+]?\d+)")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
_LETTER = re.compile(r"\\[a-zA-Z]+(?:\{[a-z]+matrix\})?|[a-zA-Z]{3,}|([a-zA-Z])")
_MAX_CHARS = 1000
_DIGITS = 50
_STEP_SECONDS = 5
_SECONDS = 60
"""Each step is stopped after `_STEP_SECONDS`, unless it is in the middle of a computation in C."""

# math-verify's own rule for units would take the k of 2k for one.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))

workers = FunctionWorkers()


def is_equivalent(given: FinalAnswer, expected: str) -> bool:
    wanted = None if "=" in expected or _VARIABLE.search(expected) else boxed_number(expected)
    number = None if given.form is Form.ENCLOSED and _VARIABLE.search(given.text) else number_of(given)
    if wanted and number:
        return number.matches(wanted)
    bases = [_BASE.findall(each) for each in (given.text, expected)]
    if all(bases) and bases[0][-1] != bases[1][-1]:  # math-verify would drop the base of a number such as 40_9.
        return False
    if (ours := _expression(given) or number) is None or len(ours) > _MAX_CHARS:
        return False
    if isinstance(ours, str):
        expected, ours = _with_case_kept(expected, ours)
    compare = partial(_verify, wanted or expected, ours if isinstance(ours, Number) else bare_number(ours) or ours)
    return compare() if threading.current_thread() is threading.main_thread() else workers.call(compare, _SECONDS)


def _expression(answer: FinalAnswer) -> str | None:
    """The answer as one expression, or `None` for prose that holds no more than a number."""
    if answer.form is Form.ENCLOSED:
        sentence = answer.text
    else:
        sentence = first_clause(answer.text) if answer.form is Form.LABELLED else sentences(answer.prose)[-1]
    if spans := list(_DELIMITED.finditer(sentence)):
        outside = _DELIMITED.sub(" ", sentence)
        if _PROSE.search(outside) and answer.form is not Form.ENCLOSED:
            boxed = FinalAnswer.of(_DELIMITED.sub(lambda span: f"\\boxed{{{''.join(span.groups(''))}}}", sentence)).text
            is_whole = not re.search(rf"{OR}|\bnot\b", outside) and not re.search(r"\d", sentence[spans[-1].end() :])
            return boxed if is_whole and not bare_number(boxed) else None
        sentence = _DELIMITED.sub(lambda span: "".join(span.groups("")), sentence)
    if answer.form is not Form.ENCLOSED and _PROSE.search(_COMMAND.sub(" ", sentence)):
        return None
    return sentence.strip("* ").removesuffix(".").strip("* ")


def _with_case_kept(*formulas: str) -> list[str]:
    """math-verify reads M as m. Where one formula has both, each capital gets a name of its own."""
    letters = [set(_LETTER.findall(each)) - {""} for each in formulas]
    capitals = {each for own in letters for each in own if each.isupper() and each.lower() in own}

    def renamed(match: re.Match[str]) -> str:
        return f"{{\\xi_{{{ord(match[1])}}}}}" if match[1] in capitals else match[0]

    return [_LETTER.sub(renamed, each) for each in formulas]


def _verify(expected: Number | str, given: Number | str) -> bool:
    if (theirs := _parsed(expected)) is None or (ours := _parsed(given)) is None:
        return False
    if verify(theirs, ours, numeric_precision=_DIGITS, timeout_seconds=_STEP_SECONDS):
        return True
    # A decimal may be a constant such as a root, rounded.
    if isinstance(given, Number) and given.last_place and (value := _value_of(theirs)):
        return given.matches(value)
    if isinstance(expected, Number) and expected.last_place and (value := _value_of(ours)):
        return value.matches(expected)
    return False


def _parsed(answer: Number | str) -> Any:
    """Decimals become exact, because math-verify would round them to 6 places, where all tiny numbers are equal."""
    if isinstance(answer, Number):
        return Rational(answer.value.numerator, answer.value.denominator)
    latex = _SCIENTIFIC.sub(r"\\times 10^{\1}", _without_unit(re.sub(r"(?<!\\)\$", "", with_spaced_tuples(answer))))
    found = parse(f"\\boxed{{{latex}}}", [_LATEX], "no_fallback", "first_match", _STEP_SECONDS)
    return found[0].xreplace({each: Rational(str(each)) for each in found[0].atoms(Float)}) if found else None


def _without_unit(latex: str) -> str:
    """A word such as "million" is part of the number, and stays."""
    unit = _UNIT.search(latex, max(0, len(latex) - 80))
    return latex[: unit.start()] if unit and only_number(f"1 {unit[1]}") == Number(Fraction(1)) else latex


def _value_of(expression: Any) -> Number | None:
    try:
        value = timeout(_STEP_SECONDS)(lambda: float(expression))()
        return Number(Fraction(value))
    except (TimeoutException, TypeError, ValueError, ArithmeticError):  # It is no real constant of an ordinary size.
        return None
