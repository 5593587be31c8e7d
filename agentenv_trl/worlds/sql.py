"""SQL: answer a question about a staged SQLite database and CSV files, and write the answer to a result file."""

import asyncio
import contextlib
import csv
import io
import json
import random
import re
import sqlite3
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Annotated

from pydantic import Field

from agentenv_trl import Move, Score, SetupError, Task, ToolError, Workspace, World, WorldError, tool

from . import sql_questions, sql_runner

RESULT_FILE = "result.csv"
MAX_RESULT_ROWS = 10_000
PREVIEW_ROWS = 20
_PREVIEW_CHARS = 200
_MAX_RESULT_BYTES = 16 << 20
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
# No leading zeros and no more digits than 64 bits hold: codes such as 007 stay text.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_REAL = re.compile(rf"{_INTEGER.pattern}(\.[0-9]+)?([eE][-+]?[0-9]{{1,2}})?")

Query = Annotated[str, Field(max_length=20_000)]
Rows = list[list[str]]


class Sql(World):
    """A task stages at most one database and any CSV files. Its config has the reference `query`, and may be `ordered`.

    The reward is 1 if the result file has the reference query's rows, whatever its columns are called, and 0 if not.
    Whole numbers must be equal, others agree to 10 digits, and `NULL` equals empty text. If you have an answer but no
    query for it, write it as one: `VALUES (42)`.

    Each query runs in a process of its own, which can only read. A query that passes one of the limits here or in
    `sql_runner.py` is the model's mistake.
    """

    def __init__(self, max_steps: int = 50_000_000, cpu_seconds: int = 10) -> None:
        """A query is stopped after `max_steps` of SQLite's instructions, or `cpu_seconds`. Neither counts waits."""
        self.limits = {"max_steps": int(max_steps), "cpu_seconds": int(cpu_seconds)}
        if min(self.limits.values()) < 1:
            raise SetupError(f"Sql's limits must be at least 1; got {self.limits}.")

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        return sql_questions.shop_tasks()

    async def reset(self, task: Task) -> None:
        self.reference = task.config.get("query", "")
        if not (self.reference and isinstance(self.reference, str)):
            raise SetupError(f"Task {task.id!r} needs config.query: a SELECT that gives the right answer.")
        self.database, self.schema = await asyncio.to_thread(_build_database, self.workspace, task.id)
        try:
            self.expected = await self._whole_result(self.reference)
        except ToolError as error:
            raise SetupError(f"Task {task.id!r}: config.query failed. {error}") from None

    @tool
    async def tables(self) -> str:
        """List the tables and their columns."""
        return self.schema

    @tool(mistakes=TimeoutError)
    async def query(self, sql: Query) -> str:
        """Run a SELECT and see its first rows."""
        rows, more = await self._run(sql, PREVIEW_ROWS)
        shown = [
            [text if len(text) <= _PREVIEW_CHARS else f"{text[:_PREVIEW_CHARS]}..." for text in row] for row in rows
        ]
        return _as_csv(shown, "\n").removesuffix("\n") + ("\n(more rows follow)" if more else "")

    @tool(mistakes=TimeoutError)
    async def write_result(self, sql: Query) -> str:
        """Write a SELECT's rows to result.csv as your final answer."""
        rows = await self._whole_result(sql)
        await asyncio.to_thread((self.workspace / RESULT_FILE).write_bytes, _as_csv(rows, "\r\n").encode())
        self.finish()
        return f"Rows written: {len(rows) - 1}."

    async def score(self, reply: str) -> Score:
        written, solved = await asyncio.to_thread(self._check_result)
        mistakes = sum(call.mistake for call in self.calls)
        return Score(float(solved), solved, {"wrote_result": written, "failed_queries": mistakes})

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        yield "tables", {}
        yield "write_result", {"sql": self.reference}

    def _check_result(self) -> tuple[bool, bool]:
        found = Workspace(self.workspace).collect(RESULT_FILE, content=True, max_bytes=_MAX_RESULT_BYTES)
        if not found:
            return False, False
        rows = list(csv.reader(io.StringIO(found[0].text, newline="")))
        given, expected = ([tuple(map(_comparable, row)) for row in table[1:]] for table in (rows, self.expected))
        return True, given == expected if self.task.config.get("ordered") else sorted(given) == sorted(expected)

    async def _whole_result(self, sql: str) -> Rows:
        rows, more = await self._run(sql, MAX_RESULT_ROWS)
        if more:
            raise ToolError(f"A result may have at most {MAX_RESULT_ROWS} rows.")
        return rows

    async def _run(self, sql: str, max_rows: int) -> tuple[Rows, bool]:
        """The header and the rows, and whether there are more."""
        request = json.dumps({"uri": self.database.as_uri(), "sql": sql, "max_rows": max_rows, **self.limits})
        status, output = await _run_script(sql_runner.__file__, request)
        if status < 0:  # The system stopped it for passing a limit.
            raise ToolError(sql_runner.TOO_COSTLY)
        if status:
            raise RuntimeError(f"the query's process failed: {output[-500:]}")
        answer = json.loads(output)
        if "error" in answer:
            raise ToolError(answer["error"])
        return answer["rows"], answer["more"]


async def _run_script(script: str, request: str) -> tuple[int, str]:
    """Its exit status and output. Cancelling this kills the script."""
    started: list[Popen[str]] = []
    abandoned = False

    def run() -> tuple[int, str]:
        command = [sys.executable, "-I", "-S", script]
        with Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as child:
            started.append(child)
            output, _ = child.communicate("" if abandoned else request)
        return child.returncode, output

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned = True
        for child in started:
            child.kill()


def _as_csv(rows: Rows, line_end: str) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(rows)
    return text.getvalue()


def _comparable(text: str) -> str:
    """3 equals 3.0, and a sum equals the same sum in another order."""
    if not _REAL.fullmatch(text):
        return text
    number = Decimal(text)
    return str(int(number)) if number == int(number) else f"{float(number):.10g}"


def _build_database(workspace: Path, task_id: str) -> tuple[Path, str]:
    """Load the CSV files into the episode's own copy of the database, and describe the tables."""
    files = [workspace / artifact.path for artifact in Workspace(workspace).collect()]
    databases = [file for file in files if file.suffix.lower() in _DATABASE_SUFFIXES]
    sheets = [file for file in files if file.suffix.lower() == ".csv"]
    if len(databases) > 1 or not (databases or sheets) or workspace / RESULT_FILE in sheets:
        raise SetupError(
            f"Task {task_id!r} must stage one database ({', '.join(_DATABASE_SUFFIXES)}), CSV files, or both, and no "
            f"{RESULT_FILE}. It stages: {', '.join(file.name for file in files) or 'nothing'}."
        )
    path = reading = databases[0] if databases else workspace / "tables.db"
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            for reading in sheets:
                _load_csv(database, reading)
            return path, _describe(database)
    except (sqlite3.Error, csv.Error, ValueError) as error:
        raise WorldError(f"cannot load {reading.name!r}: {error}", "bad_file") from None


def _load_csv(database: sqlite3.Connection, path: Path) -> None:
    rows = _read_csv(path)
    header = next(rows, [])
    kinds = ["INTEGER"] * len(header)
    for number, row in enumerate(rows, 2):
        if len(row) != len(header):
            raise ValueError(f"row {number} has {len(row)} values, and the header has {len(header)}")
        kinds = [_widen(kind, text) for kind, text in zip(kinds, row, strict=True)]
    columns = ", ".join(f"{_quoted(name)} {kind}" for name, kind in zip(header, kinds, strict=True))
    database.execute(f"CREATE TABLE {_quoted(path.stem)} ({columns})")
    rows = _read_csv(path)
    next(rows)
    insert = f"INSERT INTO {_quoted(path.stem)} VALUES ({', '.join('?' * len(header))})"
    database.executemany(insert, ([text or None for text in row] for row in rows))


def _read_csv(path: Path) -> Iterator[Sequence[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from filter(None, csv.reader(file))


def _widen(kind: str, text: str) -> str:
    if not text or kind == "TEXT" or _INTEGER.fullmatch(text):
        return kind
    return "REAL" if _REAL.fullmatch(text) else "TEXT"


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _describe(database: sqlite3.Connection) -> str:
    tables = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name"
    lines = []
    for (table,) in database.execute(tables).fetchall():
        columns = database.execute("SELECT name FROM pragma_table_info(?)", [table])
        lines.append(f"{table}({', '.join(name for (name,) in columns)})")
    return "\n".join(lines)
