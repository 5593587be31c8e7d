"""JSON and JSON Lines. One reader takes both, since `Dataset.to_json` writes lines into a `.json` file."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentenv_trl.data.rows import Place, Row, lists_splits, read_text, split_named

_BLANK = re.compile(r"\s*")
_PUNCTUATION = re.compile(r"[\s,:]*")


class RepeatedKeyError(ValueError):
    """An object has the same key twice. `json` would silently keep the last value."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return mapping


STRICT = json.JSONDecoder(object_pairs_hook=_unique)
_LENIENT = json.JSONDecoder()


def read_json(path: Path) -> Iterator[Row]:
    return _Reader(path).rows()


class _Reader:
    """Steps through the outer brackets itself, because `json` does not say on which line a value stood."""

    def __init__(self, path: Path) -> None:
        self._source, self._text = str(path), read_text(path)
        self._at = self._counted = 0
        self._line = 1

    def rows(self) -> Iterator[Row]:
        while self._skip(_BLANK):
            # This checks the syntax, so the walk below can pass over commas and colons unseen.
            document, _ = self._peek(_LENIENT)
            if isinstance(document, list):
                yield from self._items(None)
            elif lists_splits(document):
                yield from self._splits()
            else:
                yield Row(self._place(), self._take())

    def _splits(self) -> Iterator[Row]:
        self._at += 1
        seen = set()
        while self._skip(_PUNCTUATION) != "}":
            place, key = self._place(), self._take()
            if self._skip(_PUNCTUATION) != "[" or key in seen:
                raise place.error("It is given twice. Remove one.", key)
            seen.add(key)
            yield from self._items(split_named(key))
        self._at += 1

    def _items(self, split: str | None) -> Iterator[Row]:
        self._at += 1
        while self._skip(_PUNCTUATION) != "]":
            yield Row(self._place(), self._take(), split)
        self._at += 1

    def _skip(self, filler: re.Pattern[str]) -> str:
        """Pass over `filler`, and give the next character."""
        if match := filler.match(self._text, self._at):
            self._at = match.end()
        return self._text[self._at : self._at + 1]

    def _place(self) -> Place:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return Place(self._source, self._line)

    def _take(self) -> Any:
        value, self._at = self._peek(STRICT)
        return value

    def _peek(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        try:
            return decoder.raw_decode(self._text, self._at)
        except RepeatedKeyError as error:
            raise self._place().error("It is given twice. Remove one.", str(error)) from None
        except json.JSONDecodeError as error:
            raise self._syntax_error(error) from None
        except RecursionError:
            raise self._place().error("This is nested too deeply. Flatten it.") from None
        except ValueError:
            raise self._place().error("A number here has too many digits. Put it in quotes.") from None

    def _syntax_error(self, error: json.JSONDecodeError) -> Exception:
        start = self._place()
        # A line that was cut short is only noticed at the start of the next.
        if self._text[self._at] == "{" and error.colno == 1 and not self._text.startswith("{\n", self._at):
            return start.error("This is not valid JSON: the task is not closed. Check its brackets and quotes.")
        return Place(self._source, error.lineno).error(
            f"This is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}. "
            "JSON takes double quotes, no comments, and no comma after the last item."
        )
