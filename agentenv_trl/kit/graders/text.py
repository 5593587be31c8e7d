"""One spelling for all the ways in which models and datasets write the same answer."""

import re
import unicodedata
from collections import Counter

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺"
_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212\u2044", "''\"\"----/")
_IN_BRACKETS = r"[(\[][^()\[\]$]{1,80}[)\]]"


def _spaced(brackets: re.Match[str]) -> str:
    return re.sub(r"(?<=\d),(?=[-\d])", ", ", brackets[0])


def with_spaced_tuples(latex: str) -> str:
    """In the pair (1,200), the comma marks no thousands."""
    return re.sub(_IN_BRACKETS, _spaced, latex)


_RESPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (_FONT, r"\1"),
        (_FONT, r"\1"),  # Fonts may be nested.
        (_IN_BRACKETS, _spaced),
        (r"\{,\}|,\\! ?", ","),
        (r"\\\\", "\0"),  # A matrix's line break is followed by spaces and brackets that are no commands.
        (r"\\(?:[,;: ]|q?quad\b)|~", " "),
        (r"\\[!()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|\\?\$|\*\*(?!\d)|(?<![\w)])\*\*", ""),
        (r"\\([%&#_])", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        ("\0", r"\\\\"),
        (r"(?<![\d.,])[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?!\d|,\d)", lambda match: match[0].replace(match[1], "")),
    ]
]
_LETTER_IN_BRACKETS = re.compile(r"\A\(?([a-z])\)\Z")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_TOKEN = re.compile(r"[\u3040-\u9fff]|(?<!\w)-?\d+(?:\.\d+)?(?!\w)|[^\s\u3040-\u9fff]+")
_ARTICLES = ("a", "an", "the")


def plain(text: str) -> str:
    """The text without its fonts, delimiters of maths and separators of thousands, and with ordinary characters."""
    if not text.isascii():
        # Normalising would turn 10² into 102, and 2½ into 21/2.
        text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
        text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return " ".join(text.split())


def unquoted(text: str) -> str:
    """`plain`, less the quotes round the text and its full stop."""
    text = plain(text)
    return text.lstrip(" \"'`*_").rstrip(" .\"'`*_") or text


def normalised(text: str) -> str:
    """`unquoted`, in lower case, and with `(B)` as `b`. Texts are compared in this form."""
    return _LETTER_IN_BRACKETS.sub(r"\1", unquoted(text).casefold())


def f1_of(given: str, expected: str) -> float:
    """The overlap of their words, as SQuAD measures it. As in HotpotQA, a yes or a no has no partial credit."""
    ours, theirs = _words(given), _words(expected)
    if not theirs or any(words.keys() in ({"yes"}, {"no"}) for words in (ours, theirs)):
        return float(normalised(given) == normalised(expected) or (bool(theirs) and ours == theirs))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _words(text: str) -> Counter[str]:
    words = (word if word[-1].isdigit() else _unpunctuated(word) for word in _TOKEN.findall(normalised(text)))
    return Counter(word for word in words if word and word not in _ARTICLES)


def _unpunctuated(word: str) -> str:
    return "".join(each for each in word if not unicodedata.category(each).startswith("P"))
