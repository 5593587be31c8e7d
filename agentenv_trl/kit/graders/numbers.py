"""Reads numbers as models and datasets write them: `$1,080`, `2 1/2`, `\\frac12`, `3 x 10^8` or `24 cm^2`."""

import itertools
import re
from fractions import Fraction
from typing import NamedTuple

from agentenv_trl.kit.graders.answers import FinalAnswer, Form, first_clause, sentences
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
        (r"\\approx|≈", "="),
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
    rf"(?:[\^_{{√<>≤≥≠±]|\\[a-zA-Z]+|\b(?:not|than|sqrt)|[a-zA-Z](?=\()|{_OPERAND} ?[-+*/:]|\d (?:to|and))[( ]*\Z"
)
_AFTER = re.compile(
    r" ?(?:[\^_}√π<>≤≥≠±]|\\(?!mu|Omega|AA)[a-zA-Z]|[-+*/:] ?(?:[\d(\\]|[a-zA-Z]\b))|[(]|[a-fijknp-rtuw-zKMB]\b"
    r"| (?:(?:to|and) -?\d|or (?:more|less|fewer)\b|[xyzi]\b|(?:squared|cubed|factorial|pi)\b)"
)
_NEAR = 12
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
    """The number that a box holds, that directly follows a label, or else that comes last."""
    text = _respelled(answer.text)
    if answer.form is Form.ENCLOSED or not _WORD.search(text):
        return only_number(text.rpartition("=")[2].removesuffix("" if answer.form is Form.ENCLOSED else "!"))
    sentence = sentences(text)[0]
    result = first_clause(sentence).rpartition("=")[2].lstrip(" *_")
    if answer.form is not Form.UNMARKED and _NUMBER.match(result):
        return None if _offers_alternatives(sentence) else _numbers(result)[0]
    last = next((each for each in map(_respelled, sentences(answer.prose)[::-1]) if _NUMBER.search(each)), None)
    return None if last is None or _offers_alternatives(last) else _numbers(last)[-1]


def only_number(text: str) -> Number | None:
    """The value of a text that is one number, perhaps with a unit."""
    numbers = _numbers(text := _respelled(text))
    return numbers[0] if len(numbers) == 1 and not re.search(r"\d ?!|[\[\]|]", text) else None


def bare_number(text: str) -> Number | None:
    """The value of a text that is a number and nothing else."""
    match = _NUMBER.fullmatch(_respelled(text))
    return match and _value(match)


def _respelled(text: str) -> str:
    text = plain(text)
    for pattern, spelling in _RESPELLINGS:
        text = pattern.sub(spelling, text)
    return text.strip()


def _offers_alternatives(sentence: str) -> bool:
    options = [found for part in re.split(r"(?i)\b(?:or|maybe|perhaps)\b", sentence) if (found := _numbers(part))]
    pairs = ((one[-1], other[0]) for one, other in itertools.pairwise(options))
    return not all(one and other and one.matches(other) for one, other in pairs)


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
