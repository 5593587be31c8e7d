"""Finds the one final answer in a reply, so that a model earns nothing by giving several."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from agentenv_trl.core.score import Score
from agentenv_trl.kit.graders.numbers import numbers_in, only_number, starts_with_number

_READ_CHARS = 20_000
# A model may repeat its instructions, with an empty box or "between <answer> and </answer>".
_ENCLOSURE = re.compile(r"(?i)\\boxed\s*\{(?!\s*\})|<answer>(?!\s*(?:and\s*)?</answer>)")
# Markdown's headings also start with ####, so that counts only on the last line.
_MARKER = re.compile(r"(?i)(?<!#)####(?!#)(?=[^\n]*\Z)|\banswer(?: is\b:?|[*_]*:)")
_DISPLAY_OR_LINE = re.compile(r"(?s)\$\$(.*?)\$\$|\\\[(.*?)\\\]|([^\n]*)")
_END_OF_CLAUSE = re.compile(r"[.,;]\s|\s\((?=[a-z])|\s(?:since|because|as)\s")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]*)\}")
_CHOICE = re.compile(r"\A\(?([a-z])\)\Z")


def grade(reply: str, row: Mapping[str, Any], matches: Callable[["FinalAnswer", str], bool]) -> Score:
    given = FinalAnswer(reply)
    is_right = bool(given.text) and any(matches(given, each) for each in right_answers(row["answer"]))
    shown = given.text if len(given.text) <= 80 else f"...{given.text[-80:]}"
    return Score(float(is_right), reason=f"The final answer is {shown!r}, and {'right' if is_right else 'wrong'}.")


def right_answers(answer: Any) -> list[str]:
    """A row's answer may be a list of right answers, or a worked solution that ends in a marked one."""
    return [FinalAnswer(_spelled(each)).text for each in (answer if isinstance(answer, list | tuple) else [answer])]


def _spelled(answer: Any) -> str:
    """In LaTeX, the `e` of `1e-05` would be Euler's number."""
    return format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer)


class FinalAnswer:
    """The last `\\boxed{}` or `<answer>`, else the line after the last `####` or "Answer:", else the whole text."""

    def __init__(self, text: str) -> None:
        self._whole = text = text[-_READ_CHARS:].strip()
        enclosed, marked = ([*pattern.finditer(text)][-1:] for pattern in (_ENCLOSURE, _MARKER))
        self.is_enclosed, self.is_marked = bool(enclosed), bool(enclosed or marked)
        if enclosed:
            rest = text[enclosed[0].end() :]
            text = re.split("(?i)</answer>", rest)[0] if enclosed[0][0][0] == "<" else _up_to_closing_brace(rest)
        elif marked:
            text = "".join(_DISPLAY_OR_LINE.findall(text[marked[0].end() :].lstrip("*_ \n"))[0])
        self.text = text.strip()

    @property
    def number(self) -> Fraction | None:
        """In a box or a tag, the only number. After another marker, the one that follows. Otherwise the last."""
        if self.is_enclosed:
            return only_number(self.text.rpartition("=")[2])
        result = _END_OF_CLAUSE.split(self.text)[0].rpartition("=")[2]
        if self.is_marked and starts_with_number(result):
            return numbers_in(result)[0]
        return next(reversed(numbers_in(self._whole)), None)


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if (depth := depth + (1 if brace[0] == "{" else -1)) == 0:
            return text[: brace.start()]
    return text


def _normalised(text: str) -> str:
    text = _LATEX_TEXT.sub(r"\1", unicodedata.normalize("NFKC", text))
    plain = " ".join(text.casefold().split())
    return _CHOICE.sub(r"\1", plain.lstrip(" \"'`*").rstrip(" .\"'`*")) or plain


def same_text(given: "FinalAnswer", expected: str) -> bool:
    return _normalised(given.text) == _normalised(expected)
