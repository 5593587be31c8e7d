"""Reads numbers as models and datasets write them: `$1,080`, `2 1/2`, `\\frac12`, `3 x 10^8` or `24 cm^2`."""

import itertools
import re
from fractions import Fraction
from typing import NamedTuple

from agentenv_trl.kit.graders.answers import OR, FinalAnswer, Form, first_clause, sentences
from agentenv_trl.kit.graders.text import plain

_TOLERANCE = Fraction(1, 10_000)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = f"(?i:{'|'.join(_SCALES)})"
_DECIMAL = r"\d+(?:\.\d+|\.(?=/))?|\.\d+"
_EXPONENT = r"[-+]?\d{1,3}(?!\.?\d)"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)}}])-)?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<top>{_DECIMAL})"
    rf"(?:[eE](?P<exponent>{_EXPONENT})| ?/ ?(?P<bottom>{_DECIMAL}))?"
    rf"(?P<scales>(?: {_SCALE}s?\b)*)(?P<percent> ?(?:%|percent\b))?"
)
_POWER_OF_TEN = rf"10 ?\^ ?(?:\{{ ?({_EXPONENT}) ?\}}|\(({_EXPONENT})\)|({_EXPONENT}))"
_RESPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in [
        (r"[€£¥°]|\^ ?\{?\\circ\}?|\b(?:about|approximately|roughly|exactly) ", ""),
        (r"\\approx", "≈"),
        (r"\b(?:negative|minus) (?=\d)", "-"),
        (r"[<>!]=", "≠"),  # These are no equality, which is all that matters here.
        (r"\\(?:begin|end)\{\w+\*?\}|&|__", ""),
        (r"\A\{([^{}]*)\}\Z", r"\1"),
        (r"\\times|\\cdot|[\u00d7·]|(?<=\d) ?[xX](?= ?\d)", "*"),
        (rf"(?<=\d) ?\* ?{_POWER_OF_TEN}", r"e\1\2\3"),
        (rf"(?<![\d.]){_POWER_OF_TEN}", r"1e\1\2\3"),
        (r"(?<=\d)(?=\\frac)", " "),
        (r"\\frac ?(?:\{ ?(-?[\d.]+) ?\}|(\d)) ?(?:\{ ?([\d.]+) ?\}|(\d))", r"\1\2/\3\4"),
        (r"(?<=[ /\d])([ckm]?m|ft|in|yd|s|kg|mol|[a-z]{4,12})\^\{?-?[1-4]\}?", r"\1"),  # the power of a unit
        (r"(?:\A|(?<==)) ?- ", "-"),
    ]
]
# Next to one of these, a number is only a part of an expression or a range, as in `2\sqrt{3}`, `x > 3` and `4 to 5`.
_OPERAND = r"(?:[\d)}]|\b[a-zA-Z])"
_BEFORE = re.compile(
    r"(?:[\^_{√<>≤≥≠±]|\\[a-zA-Z]+|(?:not|n't|than|least|most|sqrt|root of|sin|cos|tan|log|ln)\b|[a-zA-Z](?=\()"
    rf"|{_OPERAND} ?[-+*/÷]|\d:(?! )|\d (?:to|and)|\d, \d+,)[( ]*\Z"
)
_AFTER = re.compile(
    r" ?(?:[\^_}√π<>≤≥≠±]|\\(?!mu|Omega|AA)[a-zA-Z]|[-+*/÷] ?(?:[\d(\\]|[b-gi-zB-HJ-Z]\b))"
    r"|[(]|:\d|, -?\d|\.\.\.|[a-fijknp-rtuw-zKMB]\b"
    r"| (?:(?:to|and) -?\d|and a half|or (?:more|less|fewer)\b|(?:[xyzi]|squared|cubed|factorial|pi)\b(?!-))"
)
_NEAR = 24
_BOXED = re.compile(rf"(?:[^:]*: )?(?:{_NUMBER.pattern})(?: ?[^\d!+=]*[^\d!+=*/-])?")
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2}")


class Number(NamedTuple):
    value: Fraction
    last_place: Fraction = Fraction(0)
    """For a decimal, which may have been rounded, the worth of its last digit."""
    is_percent: bool = False

    def matches(self, expected: "Number") -> bool:
        """A whole number must be equal. Others agree as far as both are written, and to 1 part in 10,000."""
        if self.is_percent != expected.is_percent and self._as_share().matches(expected._as_share()):
            return True
        gap, rounding = abs(self.value - expected.value), max(self.last_place, expected.last_place)
        return not gap or (
            expected.value.denominator > 1 and gap < rounding and gap <= abs(expected.value) * _TOLERANCE
        )

    def _as_share(self) -> "Number":
        return Number(self.value / 100, self.last_place / 100) if self.is_percent else self


def number_of(answer: FinalAnswer) -> Number | None:
    """The one number that a box or a labelled clause holds. In other prose, it is the last number."""
    if answer.form is Form.ENCLOSED:
        options = [boxed_number(_result(each)) for each in re.split(OR, _respelled(answer.text))]
        return options[0] if _all_agree(options) else None
    text = _respelled(answer.text)
    if not _WORD.search(text):
        return only_number(_result(first_clause(text) if answer.form is Form.LABELLED else text).removesuffix("!"))
    sentence = sentences(text)[0]
    if answer.form is Form.LABELLED and _NUMBER.match(result := _result(first_clause(sentence)).lstrip(" *_")):
        numbers = _numbers(result)
        return numbers[0] if _all_agree(numbers + _either_side_of_or(sentence)) else None
    if (last := next(filter(_NUMBER.search, map(_respelled, sentences(answer.prose)[::-1])), None)) is None:
        return None
    is_alternative = len(_numbers(re.split(OR, last)[-1])) <= 1
    return None if is_alternative and not _all_agree(_either_side_of_or(last)) else _numbers(last)[-1]


def only_number(text: str) -> Number | None:
    """The value of a text that holds one number, whatever words stand round it."""
    numbers = _numbers(text := _respelled(text))
    return numbers[0] if len(numbers) == 1 and not re.search(r"[\d)] ?!|[\[\]|]", text) else None


def boxed_number(text: str) -> Number | None:
    """The value of a text that is one number, perhaps with a unit."""
    return only_number(text) if _BOXED.fullmatch(_respelled(text)) else None


def bare_number(text: str) -> Number | None:
    """The value of a text that is a number and nothing else."""
    match = _NUMBER.fullmatch(_respelled(text))
    return match and _value(match)


def _respelled(text: str) -> str:
    text = plain(text)
    for pattern, spelling in _RESPELLINGS:
        text = pattern.sub(spelling, text)
    return text.strip()


def _result(text: str) -> str:
    """The end of a chain such as `x = 3 + 4 = 7`, or of `1/3 ≈ 0.33` the exact side. Two equations have no result."""
    if re.search(rf"=.*(?:[,;]|{OR}|\band\b).*=", text):
        return text
    exact, _, rounded = text.rpartition("=")[2].partition("≈")
    return (rounded if rounded and not bare_number(exact) else exact).strip()


def _either_side_of_or(sentence: str) -> list[Number | None]:
    parts = [found for part in re.split(OR, sentence) if (found := _numbers(part))]
    return [number for before, after in itertools.pairwise(parts) for number in (before[-1], after[0])]


def _all_agree(options: list[Number | None]) -> bool:
    """Offering one half or 50% is no hedge."""
    return all(one and other and one.matches(other) for one, other in itertools.pairwise(options))


def _numbers(text: str) -> list[Number | None]:
    """`None` stands for one that has no value by itself."""
    return [_value(match) for match in _NUMBER.finditer(text)]


def _value(match: re.Match[str]) -> Number | None:
    text, start = match.string, match.start()
    if _BEFORE.search(text, max(0, start - _NEAR), start) or _AFTER.match(text, match.end()):
        return None
    scale = Fraction(10) ** int(match["exponent"] or 0)
    for word in re.findall(_SCALE, match["scales"]):
        scale *= _SCALES[word.lower()]
    try:
        value = int(match["whole"] or 0) + Fraction(match["top"]) / Fraction(match["bottom"] or 1)
    except (ValueError, ZeroDivisionError):  # Python reads no number of thousands of digits.
        return None
    decimals = "" if match["bottom"] else match["top"].partition(".")[2]
    last_place = scale / 10 ** len(decimals) if decimals else Fraction(0)
    return Number(value * scale * (-1 if match["minus"] else 1), last_place, bool(match["percent"]))
