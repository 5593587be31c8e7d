"""Turns CSV cells into values. A `config.x` column has one type, so a column with `007` and `123` is all text."""

import ast
import contextlib
import re
import unicodedata
import warnings
from typing import Any

from agentenv_trl.data.json_rows import STRICT, RepeatedKeyError
from agentenv_trl.data.rows import FIELDS, Place

Cell = tuple[Place, str]

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,999})")
_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)?\.[0-9]+|(?:0|[1-9][0-9]*)(?=[eE]))(?:[eE][-+]?[0-9]{1,3})?")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:0|[1-9][0-9]*),[0-9]+(?:[eE][-+]?[0-9]{1,3})?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[,.][0-9]{3}")
# A number as a spreadsheet shows it, or what people and spreadsheets write in place of one.
_FORMATTED = re.compile(
    r"(?i)[-+\u2212(']?[$€£]? ?[-\u2212]?[0-9]+(?:[,.'\u2019\s][0-9]{3})*(?:[,.][0-9]+)?\s?[$€£%]?[-)]?"
    r"|n/?a|nan|-?inf|null|none|[-\u2013\u2014?]|#[a-z/0]+[!?]?|#+"
)
_BOOLEANS = {"true": True, "false": False}
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']""")
_TEXTS = re.compile(r"""\[\s*["'\]]""")
_MAX_PYTHON_CHARS = 100_000


def read_column(header: str, cells: list[Cell], separator: str) -> tuple[str, list[Any]]:
    """The field that a column fills, and a value for each cell."""
    name, _, kind = (part.strip() for part in header.partition(":"))
    if kind.lower() == "text":
        return name, [text for _, text in cells]
    if kind.lower() == "json":
        return name, [structured(text, place, name) for place, text in cells]
    if kind and cells:
        raise cells[0][0].error("A column's type is `:text` or `:json`.", header)
    if name not in FIELDS:
        return name, _inferred(name, cells, separator)
    listed = {"prompt": _MESSAGES, "turns": _TEXTS}.get(name)
    return name, [structured(text, place, name) if listed and listed.match(text) else text for place, text in cells]


def read_as_written(cells: list[Cell]) -> list[Any]:
    """A column of a table holds numbers or lists only if that loses nothing. With `0.50` or `007`, it stays text."""
    texts = [text for _, text in cells]
    numbers = [_number(text) for text in texts]
    if all(number is not None and str(number) == text for number, text in zip(numbers, texts, strict=True)):
        return numbers
    with contextlib.suppress(ValueError, RecursionError):
        if all(_MESSAGES.match(text) or _TEXTS.match(text) for text in texts):
            return [_literal(text) for text in texts]
    return texts


def structured(text: str, place: Place, field: str) -> Any:
    """A cell that holds JSON, or the Python literal that pandas writes for a list or a dict."""
    try:
        return _literal(text)
    except RepeatedKeyError as error:
        raise place.error(f"The key {str(error)!r:.40} is given twice. Remove one.", field) from None
    except (ValueError, RecursionError) as error:
        raise place.error(f"{text!r:.60} is not valid JSON: {error}.", field) from None


def _literal(text: str) -> Any:
    try:
        return STRICT.decode(text)
    except RepeatedKeyError:
        raise
    except ValueError as error:
        if len(text) > _MAX_PYTHON_CHARS or not text.startswith(("[", "{")):
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise error from None
        # Accept only what Python's `repr` wrote. Otherwise NumPy's `['a' 'b']` would be read as `['ab']`.
        if repr(value) != text or not isinstance(value, list | dict):
            raise
        return value


def _inferred(name: str, cells: list[Cell], separator: str) -> list[Any]:
    texts = [text for _, text in cells]
    if all(text.lower() in _BOOLEANS for text in texts):
        return [_BOOLEANS[text.lower()] for text in texts]
    if all(text.startswith(("[", "{")) for text in texts) and any(map(_is_literal, texts)):
        return [structured(text, place, name) for place, text in cells]
    if separator != "," and _has_decimal_commas(texts):
        return [_number(text.replace(",", ".")) for text in texts]
    numbers = [_number(text) for text in texts]
    if None in numbers:
        _check_text(name, cells, [cell for cell, number in zip(cells, numbers, strict=True) if number is None])
        return texts
    fractions = [cell for cell, number in zip(cells, numbers, strict=True) if isinstance(number, float)]
    # Spreadsheets that separate with semicolons write a thousand as 1.000.
    if separator == ";" and fractions and all(_MAYBE_THOUSANDS.fullmatch(text) for _, text in fractions):
        place, text = fractions[0]
        raise place.error(
            f"In {text!r}, the point may mark thousands. Drop it, or name the column `{name}:json`.", name
        )
    return numbers


def _check_text(name: str, cells: list[Cell], not_numbers: list[Cell]) -> None:
    """Raise or warn if a column will be read as text, although it seems meant to hold numbers."""
    odd = [(place, text) for place, text in not_numbers if not text.isdigit()]  # 007 is text on purpose
    if not odd:
        return
    place, text = next((cell for cell in odd if not _DECIMAL_COMMA.fullmatch(cell[1])), odd[0])
    fix = f"Write numbers like -1234.5 and leave missing ones empty, or name the column `{name}:text`."
    if all(_FORMATTED.fullmatch(text) for _, text in odd) and any(re.search("[0-9]", text) for _, text in cells):
        raise place.error(f"{text!r:.40} may be a number or text. {fix}", name)
    if 2 * len(not_numbers) <= len(cells):
        warnings.warn(str(place.error(f"{text!r:.40} makes the whole column text. {fix}", name)), stacklevel=2)


def _number(text: str) -> int | float | None:
    if not text.isascii() and not re.search(r"[^\u2212\uff0b-\uff19 -~]", text):  # a true minus, or wide digits
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else None


def _is_literal(text: str) -> bool:
    try:
        _literal(text)
    except (ValueError, RecursionError) as error:
        return isinstance(error, RepeatedKeyError)
    return True


def _has_decimal_commas(texts: list[str]) -> bool:
    """Whether all are numbers like 1,5, and at least one comma cannot be marking thousands."""
    fractions = [text for text in texts if not _INTEGER.fullmatch(text)]
    return all(map(_DECIMAL_COMMA.fullmatch, fractions)) and not all(map(_MAYBE_THOUSANDS.fullmatch, fractions))
