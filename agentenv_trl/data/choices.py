"""The choices of a multiple-choice question, in the layouts that datasets give them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from agentenv_trl.core.errors import SetupError

_LISTED = re.compile(r"(?i)choices|options")
_SINGLE = re.compile(r"(?i)(?:choice|option|op)[ _]?[a-j\d]")
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[).:] ?")


def choice_columns(columns: Iterable[Any]) -> list[str]:
    """One column that lists the choices, or a column for each."""
    names = {name: str(name).strip() for name in columns}
    letters = [name for name, text in names.items() if len(text) == 1 and text.upper() in "ABCDEFGHIJ"]
    listed = [name for name, text in names.items() if _LISTED.fullmatch(text)]
    single = [name for name, text in names.items() if _SINGLE.fullmatch(text)]
    has_letters = {"A", "B", "C"} <= {names[name].upper() for name in letters}
    return listed[:1] or sorted(single or letters * has_letters, key=lambda name: names[name][-1].upper())


def choices_of(row: Mapping[str, Any]) -> dict[str, str]:
    """The text of each choice by its label, which is a letter unless the row has labels of its own."""
    columns = choice_columns(row)
    if len(columns) > 1 and all(str(column).strip()[-1].isdigit() for column in columns):  # `option1` has the label 1.
        listed: Any = {str(column).strip()[-1]: row[column] for column in columns}
    else:
        listed = _parsed(row[columns[0]]) if len(columns) == 1 else [row[column] for column in columns]
    if isinstance(listed, Mapping):  # ARC and CommonsenseQA keep the labels and the texts in two lists.
        is_arc = {"label", "text"} <= set(listed)
        pairs = zip(listed["label"], listed["text"], strict=False) if is_arc else listed.items()
        return {str(label).upper(): str(text) for label, text in pairs if text is not None}
    if not isinstance(listed, list | tuple):
        return {}
    choices = {label: str(text) for label, text in zip(ascii_uppercase, listed, strict=False) if text not in (None, "")}
    labels = {label: _OWN_LABEL.match(text) for label, text in choices.items()}
    if all(own and own[1].upper() == label for label, own in labels.items()):  # AQuA writes "A)21".
        return {label: _OWN_LABEL.sub("", text, count=1) for label, text in choices.items()}
    return choices


def _by_label(answer: str, choices: Mapping[str, str]) -> str | None:
    return label if (label := answer.strip("().").upper()) in choices else None


def _by_index(answer: str, choices: Mapping[str, str]) -> str | None:
    """An empty choice is not listed, but it keeps its letter."""
    labels = ascii_uppercase if all(label in ascii_uppercase for label in choices) else list(choices)
    return _by_label(labels[int(answer)], choices) if answer.isdecimal() and int(answer) < len(labels) else None


def _by_text(answer: str, choices: Mapping[str, str]) -> str | None:
    return next((label for label, text in choices.items() if answer in (text.strip(), text.removesuffix(".0"))), None)


READINGS = {"label": _by_label, "index": _by_index, "text": _by_text}
"""The ways in which a row's answer can name a choice."""


def label_of(answer: Any, choices: Mapping[str, str], reading: str) -> str | None:
    text = f"{answer:g}" if isinstance(answer, float) else str(answer).strip()
    return READINGS[reading](text, choices)


def right_label(answer: Any, choices: Mapping[str, str]) -> str:
    """For one row by itself. A table's loader looks at all rows, and then stores each answer as its label."""
    if (label := next(filter(None, (label_of(answer, choices, each) for each in READINGS)), None)) is None:
        raise SetupError(f"{answer!r:.60} is no letter, no index from 0 and no text of the row's choices.")
    return label


def readings_that_fit(rows: Sequence[tuple[Any, Mapping[str, str]]]) -> dict[str, list[str | None]]:
    """For each reading under which every answer names one of its row's choices, the labels that it gives."""
    found = {name: [label_of(answer, choices, name) for answer, choices in rows] for name in READINGS}
    return {name: labels for name, labels in found.items() if all(labels)}


def as_lines(choices: Mapping[str, str]) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return None
