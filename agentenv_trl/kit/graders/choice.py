"""Which of a question's choices an answer names."""

import re
from collections.abc import Mapping

from agentenv_trl.kit.graders.answers import OR, FinalAnswer, Form, first_clause
from agentenv_trl.kit.graders.numbers import only_number
from agentenv_trl.kit.graders.text import normalised, unquoted

# A letter before an ordinary word is an article or a name, as in "A cat" and "C programs".
_LABEL = re.compile(rf"\(([a-z])\)|\A([a-z])\)|(?<![\w'-])([A-Z\d])(?=[).:,;/]|\Z| (?:[-(&]|{OR}|and\b|is\b))")
_LABELLED_LINE = re.compile(r"\W*[A-Z][).] ")
_DENIAL = re.compile(r"(?i)\b(?:not|incorrect|wrong)\b")


def chosen_label(answer: FinalAnswer, choices: Mapping[str, str]) -> str | None:
    """`None` unless the sentence that states the answer names exactly one choice."""
    text = answer.text
    if found := _whole(text, choices):
        return found
    if answer.form is Form.UNMARKED:
        *earlier, text = text.split("\n")
        if earlier[1:2] == [""] and (found := _whole(earlier[0], choices)):  # It names its choice, and then explains.
            return found
        if earlier and _LABELLED_LINE.match(earlier[-1]) and _LABELLED_LINE.match(text):  # It only lists the choices.
            return None
    if not (labels := _labels_in(line := unquoted(text), choices)):
        return _whole(line, choices)
    own = unquoted(choices[label := labels[0]])
    others = [re.escape(other) for other in map(unquoted, choices.values()) if other != own and len(other) > 1]
    another = rf"(?<![\w.])(?:{'|'.join(others) or '(?!)'})(?!\w|\.\d)"
    # The choice's own text may hold letters and full stops, and "C. Neon" ends no sentence.
    line = re.sub(rf"(?i)(?<!\w){re.escape(own)}(?!\w)", "@", line, count=1) if len(own) > 1 else line
    clause = first_clause(re.sub(rf"(?<=\b{label})\. (?=@|{another})", ") ", line))
    is_alone = set(_labels_in(clause, choices)) == {label} and not re.search(another, clause)
    return label if is_alone and not _DENIAL.search(clause) else None


def _whole(text: str, choices: Mapping[str, str]) -> str | None:
    """The choice whose label, text or index is the whole text, or whose label and text it is."""
    if (label := normalised(text).upper()) in choices:
        return label
    # Among numbers, a wrong result must not pass for the index of the right one.
    if label in map(str, range(len(choices))) and not any(map(only_number, choices.values())):
        return list(choices)[int(label)]
    if found := _label_of_text(text, choices):
        return found
    parts = re.fullmatch(r"(?s)\(?(\w)[).:]? (.+)", unquoted(text))
    named = parts and _label_of_text(parts[2], choices)
    return named if parts and named and choices.get(parts[1].upper()) == choices[named] else None


def _labels_in(text: str, choices: Mapping[str, str]) -> list[str]:
    return [label for match in _LABEL.findall(text) if (label := "".join(match).upper()) in choices]


def _label_of_text(text: str, choices: Mapping[str, str]) -> str | None:
    """Letter case and punctuation count only where they tell two choices apart, as for the genotypes Aa and AA."""
    for spelled in (str.strip, unquoted, normalised):
        found = [label for label, choice in choices.items() if spelled(choice) == spelled(text)]
        if len({choices[label] for label in found}) == 1:
            return found[0]
    return None
