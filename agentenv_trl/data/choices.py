"""The choices of a multiple-choice question, in the layouts that datasets give them."""

import json
import re
from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Any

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
    cells = [row[column] for column in choice_columns(row)]
    listed = _parsed(cells[0]) if len(cells) == 1 else cells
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


def right_label(answer: Any, choices: Mapping[str, str]) -> str:
    """A row's answer is a label, a choice's text or an index from 0. A `ValueError` says why it is none of these."""
    text = str(answer).strip()
    if not is_index(answer):
        texts = {choice.strip(): label for label, choice in choices.items()}
        if found := text.strip("().").upper() if text.strip("().").upper() in choices else texts.get(text):
            return found
        if not text.isdecimal():
            raise ValueError(f"{answer!r:.60} is no letter, no index and no text of this row's choices.")
    if not 0 <= int(answer) < len(choices):
        raise ValueError(
            f"{answer} is no index of its {len(choices)} choices, which count from 0. If yours count from 1, or are "
            "the choices' own values, pass a function of the row as `answer`."
        )
    return list(choices)[int(answer)]


def is_index(answer: Any) -> bool:
    return type(answer) is int or (isinstance(answer, float) and answer.is_integer())


def as_lines(choices: Mapping[str, str]) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return None
