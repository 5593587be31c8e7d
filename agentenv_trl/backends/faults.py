"""Decides whether a tool's error matches a user's `faults` pattern.

Errors often quote an argument. An unscored rollout beats a loss, so the model must not be able to cause a match by
writing the words of a fault. Nor may a word that it wrote by chance, such as SQL's LIMIT, hide a real "rate limit".
"""

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any
from urllib.parse import quote

from agentenv_trl.core.errors import logger

# A word keeps the sign of an escape before it, so that the %403 of an escaped "@3" is not taken for the status 403.
_ESCAPE_SIGNS = "%\\"
_WORD = re.compile(rf"[{re.escape(_ESCAPE_SIGNS)}]?\w+")


def reports_fault(faults: re.Pattern[str] | None, message: str, sent: list[Any]) -> bool:
    """Whether the pattern has a match in the error that needs a word which is not in `sent`."""
    if faults is None or not faults.search(message):
        return False
    texts = list(_texts_in(sent))
    # A server may escape what it quotes, and an escape such as %20 then joins the next word.
    forms = (repr, json.dumps, partial(quote, errors="replace"))
    escaped = _words("\n".join(form(text) for text in texts for form in forms))
    # A sign need not begin an escape: the model or the server may write one, as in LIKE '%name%' or a Windows path.
    own = escaped | {word.lstrip(_ESCAPE_SIGNS) for word in _words("\n".join(texts))}
    said = _words(message)
    quoted = {word for word in said if word in own or word.lstrip(_ESCAPE_SIGNS) in own}
    readings = [message]
    if faults.search(_without(said - quoted, message)):
        readings.append(_without(quoted, message))  # The model's words suffice for a match, so look for another one.
    # Part of a word counts as written, because a server may cut a quotation or join it to its own text.
    # So do the quotation marks that a server puts round it.
    written = "\n".join(mark + text + mark for text in texts for mark in "'\"").casefold()
    if all(any(not hit[0] or hit[0].casefold() not in written for hit in faults.finditer(each)) for each in readings):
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
    """Masks each of the words with `_`. An escape's sign stays, since a pattern may need its word boundary."""
    return _WORD.sub(lambda word: re.sub(r"\w+", "_", word[0]) if word[0].casefold() in words else word[0], message)


def _texts_in(values: list[Any]) -> Iterator[str]:
    """Each key and each plain value. A refused call's arguments can be too deep for recursion."""
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            waiting += value.items() if isinstance(value, dict) else value
        else:
            yield str(value)
