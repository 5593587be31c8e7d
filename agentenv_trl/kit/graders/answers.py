"""Finds the final answer in a reply. Every grader reads this one answer, so a model earns nothing by giving several."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

_READ_CHARS = 20_000
_MAX_NESTING = 3
_OPENING = re.compile(
    # A model may repeat its instructions, with an empty box or "between <answer> and </answer>".
    r"(?P<box>\\(?:boxed|fbox)\s*\{(?!\s*\}))"
    r"|(?P<tag><answer>(?!\s*(?:and\s*)?</answer>))"
    # Markdown's headings also start with ####, so that counts only on the last line.
    r"|(?P<label>(?<!#)####(?!#)(?=[^\n]*\Z)|\banswer(?: is\b[*_]*:?|[*_]*:))",
    re.IGNORECASE,
)
_SENTENCE_START = re.compile(r"(?i)(?:\A|[^\w ] *)(?:(?:the|my|so|final|correct) )*\Z|\bfinal \Z")
_LOWERCASE_WORD = re.compile(r"[ \t]+[a-z]{2}")
_DISPLAY_OR_LINE = re.compile(r"(?s)\$\$(.*?)\$\$|\\\[(.*?)\\\]|([^\n]*)")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,}]|\\[()\[\]]|\\q?quad|\\text\{)*(?:(or)|and|,)(?:[\s$}]|\\[()\[\]]|\\q?quad)*")
# "It is 12. Or 13." is one thought.
_SENTENCE_END = re.compile(r"(?i)(?:(?<=[.!?])\s+|\n\s*)(?!\s|(?:or|maybe|perhaps|alternatively)\b)")
_EXPLANATION = re.compile(r"(?:[,;] | \()(?=[a-z]{2,} )(?!or |and )| (?:since|because|as) ")


class Form(Enum):
    """How an answer was stated."""

    ENCLOSED = auto()  # in a box or a tag
    LABELLED = auto()  # as in "Answer: 7" or "the answer is 7"
    IN_PASSING = auto()  # as in "the answer is found by adding", which may state nothing
    UNMARKED = auto()


@dataclass(frozen=True)
class FinalAnswer:
    text: str
    form: Form
    prose: str
    """Where to look for a value if `text` is a sentence about the answer."""
    rest: str = ""
    """All that follows a label such as "Answer:", of which `text` is only the first line."""

    @classmethod
    def of(cls, reply: str) -> "FinalAnswer":
        """The last answer that the reply states, or else all of it."""
        reply = reply[-_READ_CHARS:].strip()
        answer = _last_stated(reply) or cls(reply, Form.UNMARKED, reply)
        for _ in range(_MAX_NESTING):  # A tag may hold a box, or a sentence that states the answer.
            if answer.form is Form.ENCLOSED:
                answer = _last_stated(answer.text) or answer
        return answer


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text.strip())


def first_clause(text: str) -> str:
    """What a stated answer says before it explains itself."""
    return _EXPLANATION.split(sentences(text)[0])[0]


class _Statement(NamedTuple):
    form: Form
    opening: re.Match[str]
    end: int
    content: str = ""


def _last_stated(reply: str) -> FinalAnswer | None:
    statements = list(_statements(reply))
    statements = [each for each in statements if each.form is not Form.IN_PASSING] or statements
    if not statements:
        return None
    last = statements[-1]
    if last.form is Form.ENCLOSED:
        text = _with_boxes_before(statements, reply)
        return FinalAnswer(text, last.form, text)
    rest = reply[last.end :].lstrip("*_ \t\n")
    line = "".join(_DISPLAY_OR_LINE.findall(rest)[0]).strip()
    return FinalAnswer(line, last.form, rest if last.form is Form.IN_PASSING else line, rest)


def _statements(reply: str) -> Iterator[_Statement]:
    position = 0
    while opening := _OPENING.search(reply, position):
        start = position = opening.end()
        if opening["box"]:
            position = _after_closing_brace(reply, start)
            # A box that is never closed may hold only the start of its answer.
            yield _Statement(Form.ENCLOSED, opening, position, reply[start : position - 1] * (position <= len(reply)))
            if position > len(reply):
                return
        elif opening["tag"]:  # A server leaves out the closing tag if that was its stop string.
            content = re.split("(?i)</answer>", reply[start:], maxsplit=1)[0]
            position += len(content)
            yield _Statement(Form.ENCLOSED, opening, position, content)
        elif start < len(reply.rstrip("*_")):
            yield _Statement(Form.IN_PASSING if _is_in_passing(opening) else Form.LABELLED, opening, position)


def _is_in_passing(label: re.Match[str]) -> bool:
    """Remarks such as "the answer is correct" and "to check the answer:" must not replace an answer stated before."""
    if " is" in label[0].lower():
        return not label[0].endswith(":") and _LOWERCASE_WORD.match(label.string, label.end()) is not None
    before = label.string[max(0, label.start() - 40) : label.start()]
    return label[0] != "####" and not _SENTENCE_START.search(before)


def _after_closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        if (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)) == 0:
            return brace.end()
    return len(text) + 1


def _with_boxes_before(statements: list[_Statement], reply: str) -> str:
    """Boxes that are joined by "or", "and" or a comma make one answer, which may be a hedge or a list of roots."""
    text = statements[-1].content.strip()
    for earlier, later in zip(statements[-2::-1], statements[::-1], strict=False):
        link = _BETWEEN_BOXES.fullmatch(reply[earlier.end : later.opening.start()][:60])
        if link is None or not (earlier.opening["box"] and later.opening["box"]):
            break
        if earlier.content != later.content:
            text = f"{earlier.content.strip()}{' or' if link[1] else ','} {text}"
    return text
