"""CSV and its relatives. A column has one type, so one that holds `007` and `123` is all text."""

import contextlib
import csv
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.files import (
    FIELDS,
    MAX_FILE_BYTES,
    QUESTION_COLUMNS,
    Place,
    Row,
    check_count,
    field_name,
    read_text,
)
from agentenv_trl.data.json_files import RepeatedKeyError, json_in_cell

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
_MAX_HEADER_CHARS = 100_000
_LINE = re.compile(r".*\n|.+")
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,999})")
_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)?\.[0-9]+|(?:0|[1-9][0-9]*)(?=[eE]))(?:[eE][-+]?[0-9]{1,3})?")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:0|[1-9][0-9]*),[0-9]+(?:[eE][-+]?[0-9]{1,3})?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[,.][0-9]{3}")
# This matches a number as a spreadsheet shows it, and what people and spreadsheets write in place of one.
_FORMATTED = re.compile(
    r"(?i)[-+\u2212(']?[$€£]? ?[-\u2212]?[0-9]+(?:[,.'\u2019\s][0-9]{3})*(?:[,.][0-9]+)?\s?[$€£%]?[-)]?"
    r"|n/?a|nan|-?inf|null|none|[-\u2013\u2014?]|#[a-z/0]+[!?]?|#+"
)
_TOTAL = re.compile(r"(?i)(?:(?:grand |sub-?)?totals?|sum|summe|gesamt):?")
_GROUPED_DECIMAL_COMMA = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[.\s][0-9]{3})+,[0-9]+")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\([$€£]?[0-9][0-9.]*\)|[0-9][0-9.,]*-")
_BOOLEANS = {"true": True, "false": False}
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']""")
_TEXTS = re.compile(r"""\[\s*["'\]]""")


class AmbiguousNumber(str):
    """A table's cell such as (3) among numbers, or 1,200 in a file with semicolons. It can be shown, but not graded."""


def read_csv(path: Path, is_table: bool) -> Iterator[Row]:
    source, text = str(path), read_text(path)
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))  # `csv` has only this global limit.
    skipped, separator = _find_header(text, source, is_table)
    records = _records(text, skipped, separator, source)
    place, header = next(records, (Place(source), []))
    columns = [_Column(name if is_table else field_name(name), [], []) for name in header]
    for name, count in Counter(column.name.partition(":")[0] for column in columns if column.name).items():
        if count > 1:
            raise place.error("Two columns have this name. Remove one.", name)
    rows = []
    for place, cells in _without_total(records) if is_table else records:
        if cells != header:  # Files that were joined repeat the header.
            rows.append(row := Row(place, {}))
            check_count(len(rows), place)
            _add_cells(row, cells, columns)
    for column in (column for column in columns if column.texts):
        name, values = (column.name, column.as_written(separator)) if is_table else column.as_field(separator)
        for row, value in zip(column.rows, values, strict=True):
            row.data[name] = value
    yield from rows


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def _find_header(text: str, source: str, is_table: bool) -> tuple[int, str]:
    """How many lines stand above the header (a title, or Excel's `sep=;`), and the separator."""
    filled = ((n, line[:_MAX_HEADER_CHARS]) for n, line in enumerate(_lines(text)) if line.strip())
    head = list(itertools.islice(filled, _MAX_TITLE_LINES))
    first_index, first = head[1] if head[0][1].startswith("sep=") and len(head) > 1 else head[0]
    separators = "\t" + _SEPARATORS if ".tsv" in Path(source.lower()).suffixes else _SEPARATORS  # for a single column
    known = {"id", *QUESTION_COLUMNS} if is_table else {"id"}
    for (index, line), separator in itertools.product(head, separators):
        cells = _filled_cells(line, separator)
        # A table's header may have no known name. Then a cell such as "question" must not make a header of its row.
        is_row = is_table and index > first_index and 1 < len(cells) <= len(_filled_cells(first, separator))
        if known & {*map(field_name, cells)} and not is_row:
            return index, separator
    if is_table:
        return first_index, max(separators, key=first.count)
    raise Place(source, first_index + 1).error(
        f"No column has this name in {first.strip()!r:.80}. Start with a header such as `id,prompt`.", "id"
    )


def _filled_cells(line: str, separator: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell]


def _records(text: str, skipped: int, separator: str, source: str) -> Iterator[tuple[Place, list[str]]]:
    lines = itertools.islice(_lines(text), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for record in reader:
            # A cell of several lines keeps its padding, since it may be indented on purpose.
            cells = [cell if "\n" in cell and cell.strip() else cell.strip() for cell in record]
            if any(cells):
                yield Place(source, line), cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = f'This is not valid CSV ({error}). Close each quote, and write one in a cell as "".'
        raise Place(source, line).error(problem) from None


def _without_total(records: Iterator[tuple[Place, list[str]]]) -> Iterator[tuple[Place, list[str]]]:
    """A spreadsheet may end in a row that says "Total" and otherwise holds only numbers."""
    if (last := next(records, None)) is None:
        return
    for record in records:
        yield last
        last = record
    first, *others = filter(None, last[1])
    if _TOTAL.fullmatch(first) and all(_FORMATTED.fullmatch(cell) or _number(cell) is not None for cell in others):
        warnings.warn(f"{last[0]}: The row `{first}` is no question, so it is left out.", stacklevel=2)
    else:
        yield last


def _add_cells(row: Row, cells: list[str], columns: "list[_Column]") -> None:
    if len(cells) == 1 and any(column.name for column in columns[1:]):
        raise row.place.error("This line has one cell. Use the header's separator, or remove it if it is a note.")
    for index, cell in enumerate(cells):
        if cell and index < len(columns) and (column := columns[index]).name:
            column.rows.append(row)
            column.texts.append(cell)
        elif cell and not (index == 0 and cell.isdigit()):  # pandas writes its index in a first, unnamed column.
            raise row.place.error(
                f"Cell {index + 1}, {cell!r:.40}, has no column. Name it, or quote a cell that holds the separator."
            )


@dataclass
class _Column:
    """The cells of a column that are not empty, and the row of each."""

    name: str
    rows: list[Row]
    texts: list[str]

    def as_written(self, separator: str) -> list[Any]:
        """A table's column holds numbers or lists only if that loses nothing. With `0.50` or `007`, it stays text."""
        if separator == ";":
            grouped = _GROUPED_DECIMAL_COMMA.fullmatch
            self.texts = [re.sub(r"[.\s]", "", text) if grouped(text) else text for text in self.texts]
        negatives = set(filter(_ACCOUNTANTS_NEGATIVE.fullmatch, self.texts))
        if negatives and (others := set(self.texts) - negatives) and all(map(_FORMATTED.fullmatch, others)):
            return [AmbiguousNumber(text) if text in negatives else text for text in self.texts]
        if separator == ";" and not self._has_decimal_commas(separator) and (unclear := self._unclear_numbers()):
            return [AmbiguousNumber(text) if text in unclear else text for text in self.texts]
        if separator == ";":
            self.texts = [text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text for text in self.texts]
        if all((number := _number(text)) is not None and str(number) == text for text in self.texts):
            return list(map(_number, self.texts))
        if all(_MESSAGES.match(text) or _TEXTS.match(text) for text in self.texts):
            with contextlib.suppress(SetupError):
                return self._as_json()
        return self.texts

    def as_field(self, separator: str) -> tuple[str, list[Any]]:
        """The field of a task that the column fills, and a value for each cell."""
        name, _, kind = (part.strip() for part in self.name.partition(":"))
        if kind.lower() not in ("", "text", "json"):
            raise self._error(self.texts[0], "A column's type is `:text` or `:json`.")
        self.name = name
        if kind:
            return name, self.texts if kind.lower() == "text" else self._as_json()
        if name in FIELDS:
            start = {"prompt": _MESSAGES, "turns": _TEXTS}.get(name)
            return name, self._as_json(start) if start else self.texts
        return name, self._inferred(separator)

    def _as_json(self, only: re.Pattern[str] | None = None) -> list[Any]:
        return [
            json_in_cell(text, row.place, self.name) if only is None or only.match(text) else text
            for row, text in zip(self.rows, self.texts, strict=True)
        ]

    def _inferred(self, separator: str) -> list[Any]:
        texts = self.texts
        if all(text.lower() in _BOOLEANS for text in texts):
            return [_BOOLEANS[text.lower()] for text in texts]
        if all(text.startswith(("[", "{")) for text in texts) and any(map(_is_json, texts)):
            return self._as_json()
        if self._has_decimal_commas(separator):
            return [_number(text.replace(",", ".")) for text in texts]
        fractions = self._fractions()
        if not_numbers := [text for text in fractions if _number(text) is None]:
            self._check_text(not_numbers)
            return texts
        if separator == ";" and self._unclear_numbers():
            fix = f"Drop it, or name the column `{self.name}:json`."
            raise self._error(fractions[0], f"In {fractions[0]!r}, the point may mark thousands. {fix}")
        return list(map(_number, texts))

    def _fractions(self) -> list[str]:
        return [text for text in self.texts if not isinstance(_number(text), int)]

    def _has_decimal_commas(self, separator: str) -> bool:
        if separator == ",":
            return False
        fractions = self._fractions()
        return all(map(_DECIMAL_COMMA.fullmatch, fractions)) and not all(map(_MAYBE_THOUSANDS.fullmatch, fractions))

    def _unclear_numbers(self) -> set[str]:
        """A spreadsheet that uses semicolons may write a thousand as 1.000, unless the column also has such as 0.5."""
        fractions = self._fractions()
        if any(_FLOAT.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text) for text in fractions):
            fractions = [text for text in fractions if "," in text]
        return set(filter(_MAYBE_THOUSANDS.fullmatch, fractions))

    def _check_text(self, not_numbers: list[str]) -> None:
        """Raise or warn if the column will be read as text, although it seems meant to hold numbers."""
        odd = [text for text in not_numbers if not text.isdigit()]  # 007 is text on purpose.
        if not odd:
            return
        text = next((text for text in odd if not _DECIMAL_COMMA.fullmatch(text)), odd[0])
        fix = f"Write numbers like -1234.5 and leave missing ones empty, or name the column `{self.name}:text`."
        if all(map(_FORMATTED.fullmatch, odd)) and any(re.search("[0-9]", each) for each in self.texts):
            raise self._error(text, f"{text!r:.40} may be a number or text. {fix}")
        if 2 * len(not_numbers) <= len(self.texts):
            warnings.warn(str(self._error(text, f"{text!r:.40} makes the whole column text. {fix}")), stacklevel=2)

    def _error(self, text: str, problem: str) -> SetupError:
        return self.rows[self.texts.index(text)].place.error(problem, self.name)


def _number(text: str) -> int | float | None:
    if not text.isascii() and not re.search(r"[^\u2212\uff0b-\uff19 -~]", text):  # It has a true minus, or wide digits.
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else None


def _is_json(text: str) -> bool:
    try:
        json_in_cell(text, Place(""), "")
    except SetupError as error:
        return isinstance(error.__cause__, RepeatedKeyError)
    return True
