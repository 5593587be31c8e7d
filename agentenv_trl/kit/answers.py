"""Finds the one final answer in a reply, so that a model earns nothing by giving several."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

from agentenv_trl.core.score import Score

_READ_CHARS = 20_000
_ENCLOSURE = re.compile(r"(?i)\\boxed\s*\{|<answer>")
# Markdown's headings also start with ####, so that counts only on the last line.
_MARKER = re.compile(r"(?i)(?<!#)####(?!#)(?=[^\n]*\Z)|\banswer(?: is\b:?|[*_]*:)")
_SYMBOLIC = re.compile(r"\\(?![dt]?frac|text|math|circ|quad)[a-z]|\^(?!\{?\\circ)|[\u221a\u03c0]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]+)\}\{([^{}]+)\}")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]*)\}")
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}}(?!\d))?(?:\s?/\s?(?:{_DECIMAL}))?")


def grade(reply: str, row: Mapping[str, Any], matches: Callable[["FinalAnswer", str], bool]) -> Score:
    """The row's answer may be a list of right answers, or a worked solution that ends in a marked one."""
    answers = row["answer"] if isinstance(row["answer"], list | tuple) else [row["answer"]]
    given, expected = FinalAnswer(reply), [FinalAnswer(str(answer)).text for answer in answers]
    is_right = bool(given.text) and any(matches(given, each) for each in expected)
    shown = given.text if len(given.text) <= 80 else f"...{given.text[-80:]}"
    return Score(float(is_right), reason=f"The final answer is {shown!r}, and {'right' if is_right else 'wrong'}.")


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
            text = text[marked[0].end() :].lstrip("*_ \n").partition("\n")[0]
        self.text = text.strip()

    @property
    def number(self) -> Fraction | None:
        """In a box or a tag, the only number. After another marker, the first. Otherwise the reply's last."""
        result = self.text.rpartition("=")[2]
        if self.is_enclosed:
            return only_number(result)
        marked = list(_numbers(result))[:1] if self.is_marked else []
        return next(reversed(marked or list(_numbers(self._whole))), None)


def only_number(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with a unit. `\\sqrt{2}` is not one."""
    numbers = list(_numbers(text))
    return numbers[0] if len(numbers) == 1 and not _SYMBOLIC.search(text) else None


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if (depth := depth + (1 if brace[0] == "{" else -1)) == 0:
            return text[: brace.start()]
    return text


def _normalised(text: str) -> str:
    text = _LATEX_TEXT.sub(r"\1", unicodedata.normalize("NFKC", text))
    plain = " ".join(text.casefold().split())
    return plain.lstrip(" \"'`*").rstrip(" .\"'`*") or plain


def _numbers(text: str) -> Iterator[Fraction]:
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace("\u2212", "-"))
    for written in _NUMBER.findall(re.sub(r"\\[!,]|\\?[$€£]", "", text)):
        with contextlib.suppress(ValueError, ZeroDivisionError):  # Python reads no number of thousands of digits.
            numerator, _, denominator = written.replace(",", "").partition("/")
            yield Fraction(numerator) / Fraction(denominator or 1)


def same_text(given: "FinalAnswer", expected: str) -> bool:
    return _normalised(given.text) == _normalised(expected)
