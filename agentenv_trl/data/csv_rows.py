"""CSV and its relatives: finds the separator and the header, and cuts the rest into rows."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.data.csv_cells import Cell, read_as_written, read_column
from agentenv_trl.data.rows import MAX_FILE_BYTES, MAX_TASKS, QUESTION_COLUMNS, Place, Row, field_name, read_text

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
_MAX_HEADER_CHARS = 100_000


def read_csv(path: Path, is_table: bool = False) -> Iterator[Row]:
    """A table is someone's dataset as it comes. It needs no `id`, and its columns keep their names."""
    source, text = str(path), read_text(path)
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))  # `csv` has only this global limit
    lines = io.StringIO(text).readlines()
    skipped, separator = _find_header(lines, source, is_table)
    (place, header), *records = _records(lines, skipped, separator, source)
    names = _column_names(header if is_table else list(map(field_name, header)), place)
    records = [(place, cells) for place, cells in records if cells != header]  # joined files repeat the header
    rows = {place: Row(place, {}) for place, _ in records}
    for written, cells in _columns(names, records).items():
        name, values = (written, read_as_written(cells)) if is_table else read_column(written, cells, separator)
        for (place, _), value in zip(cells, values, strict=True):
            rows[place].data[name] = value
    yield from rows.values()


def _find_header(lines: list[str], source: str, is_table: bool) -> tuple[int, str]:
    """How many lines stand above the header (a title, or Excel's `sep=;`), and the separator."""
    filled = ((index, line[:_MAX_HEADER_CHARS]) for index, line in enumerate(lines) if line.strip())
    head = list(itertools.islice(filled, _MAX_TITLE_LINES))
    separators = "\t" + _SEPARATORS if source.lower().endswith(".tsv") else _SEPARATORS  # for a single column
    known = {"id", *QUESTION_COLUMNS} if is_table else {"id"}
    for (index, line), separator in itertools.product(head, separators):
        cells = _filled_cells(line, separator)
        # A table's header may have no known name. Then a cell such as "question" must not make a header of its row.
        is_row = is_table and index > head[0][0] and len(cells) <= len(_filled_cells(head[0][1], separator))
        if known & {*map(field_name, cells)} and not (is_row and len(cells) > 1 and not head[0][1].startswith("sep=")):
            return index, separator
    index, line = head[0]
    if is_table:
        index, line = head[1] if line.startswith("sep=") and len(head) > 1 else head[0]
        return index, max(separators, key=line.count)
    nearest = did_you_mean("id", re.findall(r"[\w.]*id\b", line, re.IGNORECASE)).replace("Did you mean", "Is it")
    raise Place(source, index + 1).error(f"No column has this name.{nearest} Start with a header: `id,prompt`.", "id")


def _filled_cells(line: str, separator: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell]


def _records(lines: list[str], skipped: int, separator: str, source: str) -> Iterator[tuple[Place, list[str]]]:
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    place, count = Place(source, skipped + 1), 0
    try:
        for record in reader:
            # Strip padding, except from a cell of several lines, which may be indented on purpose.
            cells = [cell if "\n" in cell and cell.strip() else cell.strip() for cell in record]
            if any(cells):
                yield place, cells
                count += 1
            if count > MAX_TASKS + 1:
                raise place.error(f"The limit is {MAX_TASKS:,} tasks. Keep fewer.")
            place = Place(source, skipped + reader.line_num + 1)
    except csv.Error as error:
        raise place.error(
            f'This is not valid CSV ({error}). Close each quote, and write one in a cell as "".'
        ) from None


def _column_names(names: list[str], place: Place) -> list[str]:
    seen = set()
    for name in (name.partition(":")[0] for name in names if name):
        if name in seen:
            raise place.error("Two columns have this name. Remove one.", name)
        seen.add(name)
    return names


def _columns(names: list[str], records: list[tuple[Place, list[str]]]) -> dict[str, list[Cell]]:
    """The cells that are not empty, by column."""
    columns: dict[str, list[Cell]] = {name: [] for name in names if name}
    last = max(index for index, name in enumerate(names) if name)
    for place, cells in records:
        if len(cells) == 1 and last:
            raise place.error("This line has one cell. Use the header's separator, or remove it if it is a note.")
        for index, cell in enumerate(cells):
            if cell and index <= last and names[index]:
                columns[names[index]].append((place, cell))
            elif cell and not (index == 0 and cell.isdigit()):  # pandas writes its index in a first, unnamed column
                raise place.error(
                    f"Cell {index + 1}, {cell!r:.40}, has no column. Name it, or quote a cell that holds the separator."
                )
    return columns
