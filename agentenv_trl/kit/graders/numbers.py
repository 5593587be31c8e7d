"""Reads numbers as models and datasets write them: `$1,080`, `2 1/2`, `\\frac12` or `24 cm^2`."""

import re
from fractions import Fraction

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?:(?P<whole>\d+) (?=\d{{1,2}}/\d))?"
    rf"(?P<top>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?:\s?/\s?(?P<bottom>{_DECIMAL}))?"
)
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]*)\}": r"\1",
        r"\{,\}": ",",
        r"[\u2212\u2013]": "-",
        r"\\[!,;()\[\] ]|\\?[$€£]|\^\{?\\circ\}?|\*\*": "",
        r"(?<=\d) ?(?=\\[dt]?frac)": " ",
        r"\\[dt]?frac ?(?:\{([^{}]+)\}|(\d))(?:\{([^{}]+)\}|(\d))": r"\1\2/\3\4",
        r"(?<![a-z])([ckm]?m|ft|in|yd|s|[a-z]{4,12})\^\{?[23]\}?": r"\1",
    }.items()
]
# Next to one of these, a number is only a part of an expression, as in `2\sqrt{3}`, `x + 5` and `x > 3`.
_BEFORE = re.compile(r"(?:[\^\u221a<>\u2264\u2265]|\\(?:sqrt|[lgn]eq?|log|ln|sin|cos|tan)|\b[a-z] ?[-+*/])[{( ]*\Z")
_AFTER = re.compile(r" ?(?:[\^\u221a\u03c0<>\u2264\u2265]|\\(?:pi|sqrt)|[-+*/] ?(?:[a-z]\b|\\))|[xyzni]\b")
_NEAR = 10


def plain(text: str) -> str:
    """The text without the LaTeX, currency signs and powers of units that stand round its numbers."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def numbers_in(text: str) -> list[Fraction | None]:
    """`None` stands for one that has no value by itself."""
    return [_value(match) for match in _NUMBER.finditer(plain(text))]


def only_number(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with a unit."""
    numbers = numbers_in(re.sub(r"\A-\s+", "-", plain(text).strip()))
    return numbers[0] if len(numbers) == 1 else None


def starts_with_number(text: str) -> bool:
    return _NUMBER.match(plain(text).lstrip(" *_")) is not None


def _value(match: re.Match[str]) -> Fraction | None:
    text, start = match.string, match.start()
    if _BEFORE.search(text, max(0, start - _NEAR), start) or _AFTER.match(text, match.end()):
        return None
    try:
        top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
        return (int(match["whole"] or 0) + top / bottom) * (-1 if match["minus"] else 1)
    except (ValueError, ZeroDivisionError):  # Python reads no number of thousands of digits.
        return None
