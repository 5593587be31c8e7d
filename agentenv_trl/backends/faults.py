"""Decides whether a tool's error matches a user's `faults` pattern.

Errors often quote an argument. An unscored rollout beats a loss, so the model must not be able to cause a match by
writing the words of a fault. Nor may a word that it wrote by chance, such as SQL's LIMIT, hide a real "rate limit".
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from agentenv_trl.core.errors import logger

_WORD = re.compile(r"\w+")


def reports_fault(faults: re.Pattern[str] | None, message: str, sent: list[Any]) -> bool:
    """Whether the pattern matches the error, and still does without what the error may quote from `sent`."""
    if faults is None or not faults.search(message):
        return False
    # A server may escape what it quotes, which turns a line break into a letter of the next word.
    texts = [
        (form.casefold(), is_key) for text, is_key in _texts_in(sent) for form in (text, json.dumps(text.casefold()))
    ]
    written = "\n".join(text for text, _ in texts)
    said = _words(message)
    quoted = said & _words(written)
    if not faults.search(_without(said - quoted, message)):
        # The match needs the server's words too, so only a value that appears whole is taken to be quoted.
        values = (_words(text) for text, is_key in texts if not is_key)
        quoted = {word for words in values if words <= said for word in words}
    matches = (match[0].casefold() for match in faults.finditer(_without(quoted, message)))
    if any(not match or match not in written for match in matches):
        return True
    _warn_once(faults.pattern)
    return False


@cache
def _warn_once(pattern: str) -> None:
    logger.warning(
        "An error matches faults=%r only in words that the model wrote, so it is scored as a mistake. "
        "If it can be a real fault, add words to the pattern that only the server writes.",
        pattern,
    )


def _words(text: str) -> set[str]:
    return {word.casefold() for word in _WORD.findall(text)}


def _without(words: set[str], message: str) -> str:
    return _WORD.sub(lambda word: "_" if word[0].casefold() in words else word[0], message)


def _texts_in(values: list[Any]) -> Iterator[tuple[str, bool]]:
    """Each plain value and key, and whether it is a key. A refused call's arguments can be too deep for recursion."""
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield from ((str(key), True) for key in value)
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value
        else:
            yield str(value), False
