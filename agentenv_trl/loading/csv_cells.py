"""What a CSV column's text means. A `config.x` column has one type, so that `007` beside `123` leaves both text."""

import ast
import re
import warnings
from collections.abc import Callable
from typing import Any

from agentenv_trl.loading.json_rows import STRICT, RepeatedKeyError
from agentenv_trl.loading.rows import Place

Cell = tuple[Place, str]

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,999})")
_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)?\.[0-9]+|(?:0|[1-9][0-9]*)(?=[eE]))(?:[eE][-+]?[0-9]{1,3})?")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:0|[1-9][0-9]*),[0-9]+(?:[eE][-+]?[0-9]{1,3})?")
_COMMA_OR_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
# A number as a spreadsheet shows it, or what people and spreadsheets write in place of one.
_FORMATTED = re.compile(
    r"(?i)[-+\u2212(']?[$€£]? ?[-\u2212]?[0-9]+(?:[,.'\u2019\s][0-9]{3})*(?:[,.][0-9]+)?\s?[$€£%]?[-)]?"
    r"|n/?a|nan|null|none|[-\u2013\u2014?]|#[a-z/0]+[!?]?|#+"
)
_CODE = re.compile(r"[0-9]+")
_BOOLEANS = {"true": True, "false": False}
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']""")
_TEXTS = re.compile(r"""\[\s*["'\]]""")
_MAX_PYTHON_CHARS = 100_000


def read_column(header: str, cells: list[Cell], decimal_comma: bool) -> tuple[str, list[Any]]:
    """The field that a column fills, and a value for each cell."""
    name, _, kind = (part.strip() for part in header.partition(":"))
    if kind.lower() == "text":
        return name, [text for _, text in cells]
    if kind.lower() == "json":
        return name, [structured(text, place, name) for place, text in cells]
    if kind and cells:
        raise cells[0][0].error("A column's type is `:text` or `:json`.", header)
    if name.startswith("config."):
        return name, _inferred(name, cells, decimal_comma)
    listed = {"prompt": _MESSAGES, "turns": _TEXTS}.get(name)
    return name, [structured(text, place, name) if listed and listed.match(text) else text for place, text in cells]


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
        # Only what Python itself wrote: it would take NumPy's `['a' 'b']` for `['ab']`.
        if repr(value) != text or not isinstance(value, list | dict):
            raise
        return value


def _inferred(name: str, cells: list[Cell], decimal_comma: bool) -> list[Any]:
    texts = [text for _, text in cells]
    numbers = [_number(text) for text in texts]
    if None not in numbers:
        return numbers
    if all(text.lower() in _BOOLEANS for text in texts):
        return [_BOOLEANS[text.lower()] for text in texts]
    if all(text.startswith(("[", "{")) for text in texts) and any(map(_is_literal, texts)):
        return [structured(text, place, name) for place, text in cells]
    if decimal_comma and _has_decimal_commas(texts):
        return [_number(text.replace(",", ".")) for text in texts]
    odd = [cell for cell, number in zip(cells, numbers, strict=True) if number is None]
    if _all(_FORMATTED.fullmatch, odd) and not _all(_CODE.fullmatch, odd) and re.search("[0-9]", "".join(texts)):
        place, text = next(cell for cell in odd if not _CODE.fullmatch(cell[1]))
        raise place.error(
            f"{text!r:.40} may be a number or text. Write numbers like -1234.5 and leave missing ones empty, "
            f"or name the column `{name}:text`.",
            name,
        )
    return texts


def _all(test: Callable[[str], object], cells: list[Cell]) -> bool:
    return all(test(text) for _, text in cells)


def _number(text: str) -> int | float | None:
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
    return all(map(_DECIMAL_COMMA.fullmatch, fractions)) and not all(map(_COMMA_OR_THOUSANDS.fullmatch, fractions))
