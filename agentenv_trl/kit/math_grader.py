"""The grader `math`. Importing this takes the signal that `on_main_thread` needs, so only its users import it."""

import re
from collections.abc import Mapping
from typing import Any

from math_verify import parse, verify

from agentenv_trl.core.score import Score
from agentenv_trl.kit.answers import FinalAnswer, grade, same_text
from agentenv_trl.kit.signals import on_main_thread

_PROSE_OR_DELIMITER = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}|(?<!\\)\$|\\\(")


def symbolic(reply: str, row: Mapping[str, Any]) -> Score:
    return grade(reply, row, lambda given, expected: same_text(given, expected) or _is_equivalent(given, expected))


@on_main_thread  # Without math-verify's time limits, an answer such as 9^{9^{9^9}} would hold a thread for ever.
def _is_equivalent(given: FinalAnswer, expected: str) -> bool:
    if given.is_enclosed or (given.is_marked and not _PROSE_OR_DELIMITER.search(given.text)):
        answer = _boxed(given.text.rstrip(".*"))
    else:
        answer = f"The answer is {given.text}" if given.is_marked else given.text
    return bool(verify(parse(_boxed(expected)), parse(answer)))


def _boxed(latex: str) -> str:
    """math-verify reads LaTeX only between delimiters, and answers in datasets have none."""
    return f"\\boxed{{{latex.strip('$')}}}"
