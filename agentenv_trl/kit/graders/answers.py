"""Finds the final answer in a reply. Every grader reads this one answer, so a model earns nothing by giving several."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

OR = r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively)\b)"
"""A word that offers another answer."""

_READ_CHARS = 20_000
_MAX_NESTING = 3
_NEAR = 60
_EMOJI = re.compile(r"[\u2705\u2713\u2714\u2728\u27a1\u2b50\ufe0f\U0001f300-\U0001faff]")
_FENCE = re.compile(r"(?m)^[ \t]*```\w*[ \t]*$")
_OPENING = re.compile(
    # A model may repeat its instructions, with an empty box or "between <answer> and </answer>".
    r"(?P<box>\\(?:boxed|fbox)\s*\{(?!\s*\}))"
    r"|(?P<tag><answer>(?!\s*(?:and\s*)?</answer>))"
    r"|(?P<heading>^[#*_][^\w\n]{1,11}(?:final )?answer[*_ ]*$)"
    # Markdown's headings also start with ####, so that counts only on the last line.
    r"|(?P<hashes>(?<!#)####(?!#)(?=[^\n]*\Z))"
    r"|(?P<colon>\banswer[*_]*:)|(?P<verb>(?<!wrong )\b(?:answer|correct (?:option|choice)) is\b[*_]*:?)",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_START = re.compile(r"(?i)(?:\A|[^\w ] *)(?:(?:the|my|so|final|correct) )*\Z|\bfinal \Z")
_LEAD_IN = re.compile(
    r"[*_ \t}]*(?:\n\s*(?:[-*>\u2022] )?)?[* \t]*(?:(?:actually|indeed|really|therefore|thus|then|simply),? )?"
)
_REMARK = re.compile(
    r"[*_ ]*(?:\\text\w*\{)?(?:[a-z]{2,} +[a-z]|a [a-z]|(?:in)?correct|right|wrong|valid|verified|helpful|clear|"
    r"consistent|reasonable|unique|Step 1|\d+\. \S[^\n]*\n\s*\d+\. )"
)
# A line that goes on with "or", another bullet or another choice belongs to the answer.
_GOING_ON = rf"\n\s*{OR}|\n- \d|\n[B-J][.)] "
_DISPLAY_OR_LINE = re.compile(rf"(?s)\$\$(.*?)\$\$|\\\[(.*?)\\\]|([^\n]*(?:(?:{_GOING_ON})[^\n]*)?)")
_AFTERTHOUGHT = re.compile(r"(?<=[.!]) (?=(?:I|It|This|That|Let|Hope) [a-z])|, because | \(see ")
_MARKUP = r"(?:[\s$*,}]|\\[()\[\]]|\\q?quad|\\text\{)*"
_LISTING = re.compile(rf"{_MARKUP}(?:and|,){_MARKUP}")
_OFFERING = re.compile(rf"[^\w\n.=]*|[^\n.]{{0,20}}{OR}[^\n.]{{0,20}}")
_OR_AFTER = re.compile(rf"(?:[ $*,]|\\[)\]])*({OR}[^\n]*)")
_OR_BEFORE = re.compile(rf"(\d\S*,? {OR})[ $*]+\Z")
_SENTENCE_END = re.compile(rf"(?:(?<=[.!?])\s+|\n\s*)(?!\s|{OR})")  # "It is 12. Or 13." is one thought.
_EXPLANATION = re.compile(
    r",? (?:because|since|as|so|which|when|where|if|for|in|at|per|after) "
    rf"|(?<!\\cup)(?<!\\cap) \((?!{OR}|[A-Z]\))[^(]*\Z"
)


class Form(Enum):
    """How an answer was stated."""

    ENCLOSED = auto()  # in a box or a tag
    LABELLED = auto()  # as in "Answer: 7" or "the answer is 7"
    IN_PASSING = auto()  # as in "the answer is correct", which counts only if the reply states nothing else
    UNMARKED = auto()


@dataclass(frozen=True)
class FinalAnswer:
    text: str
    form: Form
    rest: str = ""
    """All that follows a label such as "Answer:", of which `text` is only the first line."""

    @classmethod
    def of(cls, reply: str, may_hedge: bool = True) -> "FinalAnswer":
        """The last answer that the reply states, or else all of it.

        A worked solution does not hedge, so there an "or" beside the box only says the same in another way.
        """
        reply = _FENCE.sub("", reply[-_READ_CHARS:]).strip()
        answer = _last_stated(reply, may_hedge) or cls(_undecorated(reply), Form.UNMARKED)
        for _ in range(_MAX_NESTING):  # A tag may hold a box, or a sentence that states the answer.
            if answer.form is Form.ENCLOSED:
                answer = _last_stated(answer.text, may_hedge) or answer
        return answer

    @property
    def prose(self) -> str:
        """Where to look for a value if `text` is only a sentence about the answer."""
        return self.rest if self.form is Form.IN_PASSING else self.text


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


def _last_stated(reply: str, may_hedge: bool) -> FinalAnswer | None:
    statements = list(_statements(reply))
    statements = [each for each in statements if each.form is not Form.IN_PASSING] or statements
    if not statements:
        return None
    last = statements[-1]
    if last.form is Form.ENCLOSED:
        text = _with_boxes_before(statements, reply)
        return FinalAnswer(_with_alternatives(text, last, reply) if may_hedge else text, last.form)
    rest = reply[last.end :]
    line = "".join(_DISPLAY_OR_LINE.findall(rest)[0]).replace("\n- ", " or ")
    return FinalAnswer(_undecorated(_AFTERTHOUGHT.split(line)[0]), last.form, rest)


def _undecorated(text: str) -> str:
    """Beside words, an emoji is decoration. Alone, it is the answer."""
    return (_EMOJI.sub("", text) if re.search(r"\w", text) else text).strip()


def _statements(reply: str) -> Iterator[_Statement]:
    position = 0
    while opening := _OPENING.search(reply, position):
        start = opening.end()
        if opening["box"]:
            if (closing := _closing_brace(reply, start)) is None:  # The box may hold only the start of its answer.
                yield _Statement(Form.ENCLOSED, opening, len(reply))
                return
            yield _Statement(Form.ENCLOSED, opening, position := closing + 1, reply[start:closing])
        elif opening["tag"]:  # A server leaves out the closing tag if that was its stop string.
            content = re.split("(?i)</answer>", reply[start:], maxsplit=1)[0]
            yield _Statement(Form.ENCLOSED, opening, position := start + len(content), content)
        else:
            lead_in = _LEAD_IN.match(reply, start)
            if (position := lead_in.end() if lead_in else start) < len(reply):
                form = Form.IN_PASSING if _is_in_passing(opening, position) else Form.LABELLED
                yield _Statement(form, opening, position)


def _is_in_passing(label: re.Match[str], value_start: int) -> bool:
    reply = label.string
    if label["hashes"]:  # as in "#### Notes"
        return reply[value_start].isalpha()
    if label["colon"] and not _SENTENCE_START.search(reply[max(0, label.start() - 40) : label.start()]):
        return True  # as in "to check the answer:"
    remark = _REMARK.match(reply, value_start)
    return remark is not None and (bool(label["verb"]) or remark[0][0] in "1S")  # Numbered steps follow any label.


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        if (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)) == 0:
            return brace.start()
    return None


def _with_boxes_before(statements: list[_Statement], reply: str) -> str:
    """Boxes that stand together make one answer, which may be a list of roots or a hedge."""
    text = statements[-1].content.strip()
    for earlier, later in zip(statements[-2::-1], statements[::-1], strict=False):
        between = reply[earlier.end : later.opening.start()]
        is_listed = len(between) < _NEAR and _LISTING.fullmatch(between)
        if not (earlier.opening["box"] and later.opening["box"] and (is_listed or _OFFERING.fullmatch(between))):
            break
        if earlier.content != later.content:
            text = f"{earlier.content.strip()}{',' if is_listed else ' or'} {text}"
    return text


def _with_alternatives(text: str, last: _Statement, reply: str) -> str:
    """What "or" joins to a box is a part of the answer."""
    if after := _OR_AFTER.match(reply, last.end):
        text = f"{text} {after[1]}"
    before = _OR_BEFORE.search(reply[max(0, last.opening.start() - _NEAR) : last.opening.start()])
    return f"{before[1]} {text}" if before and "}" not in before[1] else text
