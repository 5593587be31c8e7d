"""Tells a slip of the keyboard from a name that is meant to be different."""

import difflib
import re
from collections.abc import Iterable


def misspelt(written: str, known: Iterable[str]) -> str | None:
    """The name that `written` is a slip for, as `promt` is for `prompt`. Neither `tiles` nor `files2` is one."""
    return next((name for name in sorted(known) if name != written and _is_slip(written.lower(), name.lower())), None)


def _is_slip(written: str, name: str) -> bool:
    if written != name and re.sub(r"\d", "", written) == re.sub(r"\d", "", name):
        return False
    is_close = sorted(written) == sorted(name) or difflib.SequenceMatcher(None, written, name).ratio() >= 0.8
    return is_close and written[:1] == name[:1]
