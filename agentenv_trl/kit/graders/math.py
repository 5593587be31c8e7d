"""The grader `math`. It compares in a worker, because math-verify's time limits need a main thread."""

import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from math_verify import parse, verify

from agentenv_trl.core.score import Score
from agentenv_trl.kit.graders.answers import FinalAnswer, grade, same_text
from agentenv_trl.workers.calls import FunctionWorkers

_PROSE_OR_DELIMITER = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}|(?<!\\)\$|\\\(")
_SECONDS = 60
"""math-verify stops each of its steps after 5 s, unless it is in the middle of a computation in C."""

workers = FunctionWorkers()


def symbolic(reply: str, row: Mapping[str, Any]) -> Score:
    return grade(reply, row, lambda given, expected: same_text(given, expected) or _is_equivalent(given, expected))


def _is_equivalent(given: FinalAnswer, expected: str) -> bool:
    if given.is_enclosed or (given.is_marked and not _PROSE_OR_DELIMITER.search(given.text)):
        answer = _boxed(given.text.rstrip(".*"))
    else:
        answer = f"The answer is {given.text}" if given.is_marked else given.text
    compare = partial(_verify, _boxed(expected), answer)
    return compare() if threading.current_thread() is threading.main_thread() else workers.call(compare, _SECONDS)


def _verify(expected: str, answer: str) -> bool:
    return bool(verify(parse(expected), parse(answer)))


def _boxed(latex: str) -> str:
    """math-verify reads LaTeX only between delimiters, and answers in datasets have none."""
    return f"\\boxed{{{latex.strip('$')}}}"
