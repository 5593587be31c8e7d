"""JSON and JSON Lines. One reader takes both, since `Dataset.to_json` writes lines into a `.json` file."""

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.files import Place, Row, listed_splits, read_text

_DOCUMENT_START = re.compile(r"\S")
_ITEM_START = re.compile(r"[^\s,:]")
_MAX_PYTHON_CHARS = 100_000


class RepeatedKeyError(ValueError):
    """An object has the same key twice. `json` would silently keep the last value."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return mapping


_STRICT, _LENIENT = json.JSONDecoder(object_pairs_hook=_unique), json.JSONDecoder()


def read_json(path: Path) -> Iterator[Row]:
    return _Reader(path).rows()


class _Reader:
    """Steps through the outer brackets itself, because `json` does not say on which line a value stood."""

    def __init__(self, path: Path) -> None:
        self._source, self._text = str(path), read_text(path)
        self._at = self._counted = 0
        self._line = 1

    def rows(self) -> Iterator[Row]:
        while self._skip_to(_DOCUMENT_START):
            # This checks the syntax, so the walk below can pass over commas and colons unseen.
            try:
                document, end = self._decode(_STRICT)
            except SetupError:
                # The walk finds the very row in which a key came twice. Any other error is raised again here.
                document, end = self._decode(_LENIENT)[0], None
            if isinstance(document, list):
                yield from self._items(None)
            elif splits := listed_splits(document):
                yield from self._splits(splits)
            elif end is not None:
                yield Row(self._place(), document)
                self._at = end
            else:
                yield self._row(None)

    def _splits(self, splits: dict[Any, str | None]) -> Iterator[Row]:
        self._at += 1
        while self._skip_to(_ITEM_START) != "}":
            place, key, _ = self._row(None)
            if self._skip_to(_ITEM_START) != "[" or key not in splits:
                raise place.error("It is given twice. Remove one.", key)
            yield from self._items(splits.pop(key))
        self._at += 1

    def _items(self, split: str | None) -> Iterator[Row]:
        self._at += 1
        while self._skip_to(_ITEM_START) != "]":
            yield self._row(split)
        self._at += 1

    def _skip_to(self, start: re.Pattern[str]) -> str:
        match = start.search(self._text, self._at)
        self._at = match.start() if match else len(self._text)
        return match[0] if match else ""

    def _row(self, split: str | None) -> Row:
        place = self._place()
        value, self._at = self._decode(_STRICT)
        return Row(place, value, split)

    def _place(self) -> Place:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return Place(self._source, self._line)

    def _decode(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        try:
            return decoder.raw_decode(self._text, self._at)
        except RepeatedKeyError as error:
            raise self._place().error("It is given twice. Remove one.", str(error)) from None
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed at the start of the next.
            if self._text[self._at] == "{" and error.colno == 1 and not self._text.startswith("{\n", self._at):
                raise self._place().error("This is not valid JSON. Close the line's brackets and quotes.") from None
            raise Place(self._source, error.lineno).error(
                f"This is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}. "
                "JSON takes double quotes, no comments, and no comma after the last item."
            ) from None
        except RecursionError:
            raise self._place().error("This is nested too deeply. Flatten it.") from None
        except ValueError:
            raise self._place().error("A number here has too many digits. Put it in quotes.") from None


def json_in_cell(text: str, place: Place, field: str) -> Any:
    """The value of a cell that holds JSON, or the Python literal that pandas writes for a list or a dict."""
    try:
        return _STRICT.decode(text)
    except RepeatedKeyError as error:
        raise place.error(f"The key {str(error)!r:.40} is given twice. Remove one.", field) from error
    except (ValueError, RecursionError) as error:
        problem = f"{text!r:.60} is not valid JSON: {error}."
    if len(text) <= _MAX_PYTHON_CHARS and text.startswith(("[", "{")):
        refusals = ValueError, SyntaxError, TypeError, MemoryError, RecursionError
        with contextlib.suppress(*refusals), warnings.catch_warnings(action="ignore"):
            # Only what Python's `repr` wrote counts. Otherwise NumPy's `['a' 'b']` would be read as `['ab']`.
            if isinstance(value := ast.literal_eval(text), list | dict) and repr(value) == text:
                return value
    raise place.error(problem, field)
