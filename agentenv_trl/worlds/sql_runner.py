"""Runs one query of the `sql` world, as a script: a request in JSON on standard input, the answer on standard output.

SQLite cannot be stopped in the middle of a function, and its memory limit is for a whole process. In a process of its
own, a runaway query can take neither the trainer's memory nor its interpreter.
"""

import contextlib
import itertools
import json
import sqlite3
import sys
from typing import Any

MAX_MEMORY_BYTES = 512 << 20
MAX_SPILL_BYTES = 256 << 20
MAX_RESULT_CHARS = 1_000_000
MAX_VALUE_CHARS = 100_000
_MAX_ERROR_CHARS = 1000  # SQLite's errors may quote a value that the query computed
_STEPS_PER_CHECK = 10_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
# Luck and the clock would give the rollouts of a group different games.
_FORBIDDEN_FUNCTIONS = {"load_extension", "fts3_tokenizer", "random", "randomblob"}
_FORBIDDEN_FUNCTIONS |= {"current_date", "current_time", "current_timestamp"}
TOO_COSTLY = "The query needs too much time or memory. Write a cheaper one."


def _limit_process(cpu_seconds: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, cpu_seconds),
        (resource.RLIMIT_AS, MAX_MEMORY_BYTES),
        (resource.RLIMIT_FSIZE, MAX_SPILL_BYTES),
    ):
        with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or this system has none.
            resource.setrlimit(kind, (limit, limit))


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    allowed = (
        action in _READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in _FORBIDDEN_FUNCTIONS)
        or (action == sqlite3.SQLITE_PRAGMA and first == "table_info")
        # Table functions such as `json_each` ask for this, and write nothing. The file is read-only in any case.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _open(uri: str, max_steps: int) -> sqlite3.Connection:
    database = sqlite3.connect(f"{uri}?mode=ro&immutable=1", uri=True, isolation_level=None)
    database.execute("SELECT count(*) FROM sqlite_master")  # A broken file must fail here, where it is no mistake.
    database.text_factory = lambda data: data.decode(errors="replace")
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    database.set_authorizer(_authorize)
    checks = iter(range(max_steps // _STEPS_PER_CHECK))
    database.set_progress_handler(lambda: next(checks, None) is None, _STEPS_PER_CHECK)
    return database


def _text(value: object) -> str:
    return "" if value is None else value.hex() if isinstance(value, bytes) else str(value)


def _fetch(database: sqlite3.Connection, sql: str, max_rows: int) -> dict[str, Any]:
    cursor = database.execute(sql)
    if cursor.description is None:
        return {"error": "Give one SELECT statement."}
    rows: list[list[str]] = []
    size = 0
    for values in itertools.chain([[column[0] for column in cursor.description]], cursor):
        if len(rows) > max_rows:
            return {"rows": rows, "more": True}
        rows.append(row := [_text(value) for value in values])
        size += sum(map(len, row)) + len(row)
        if size > MAX_RESULT_CHARS or max(map(len, row)) > MAX_VALUE_CHARS:
            return {"error": "The result is too large. Select fewer or shorter values and column names."}
    return {"rows": rows, "more": False}


def _answer(database: sqlite3.Connection, sql: str, max_rows: int) -> dict[str, Any]:
    try:
        return _fetch(database, sql, max_rows)
    except MemoryError:
        return {"error": TOO_COSTLY}
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_CORRUPT:
            raise
        if code in (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):  # the last two: a spill
            return {"error": TOO_COSTLY}
        return {"error": "Only SELECT is allowed." if code == sqlite3.SQLITE_AUTH else str(error)[:_MAX_ERROR_CHARS]}


def main() -> None:
    request = json.load(sys.stdin)
    _limit_process(request["cpu_seconds"])
    json.dump(_answer(_open(request["uri"], request["max_steps"]), request["sql"], request["max_rows"]), sys.stdout)


if __name__ == "__main__":
    main()
