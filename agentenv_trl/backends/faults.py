"""Decides whether a tool's error matches a user's `faults` pattern.

Errors often quote an argument. An unscored rollout beats a loss, so the model must not be able to cause a match by
writing the words of a fault.
"""

import re
from collections.abc import Iterator
from typing import Any


def reports_fault(faults: re.Pattern[str] | None, message: str, sent: list[Any]) -> bool:
    """Whether the pattern matches a part of the error that does not come from the arguments in `sent`."""
    if faults is None or not faults.search(message):
        return False
    written = "\n".join(_texts_in(sent)).casefold()
    # A server may escape what it quotes, and "upstream.*" reaches beyond the quotation. So one shared word is enough.
    own_matches = re.finditer(faults.pattern, written, faults.flags | re.IGNORECASE | re.MULTILINE)
    own_words = {word for match in own_matches for word in re.findall(r"\w+", match[0])}
    matches = (match[0].casefold() for match in faults.finditer(message))
    return not all(match in written or any(word in match for word in own_words) for match in matches)


def _texts_in(values: list[Any]) -> Iterator[str]:
    """Each key and each plain value. A refused call's arguments can be too deep for recursion."""
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            waiting += value.items() if isinstance(value, dict) else value
        else:
            yield str(value)
