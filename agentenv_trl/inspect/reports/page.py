"""Fills in the page's template, and puts the file in place."""

import base64
import functools
import hashlib
import os
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from agentenv_trl.inspect.reports.charts import COLOURS, charts
from agentenv_trl.inspect.reports.memo import Memo
from agentenv_trl.inspect.reports.overview import overview
from agentenv_trl.inspect.reports.series import split_series
from agentenv_trl.inspect.reports.tables import tables
from agentenv_trl.inspect.reports.transcripts import Room, pack
from agentenv_trl.runs.trace_reader import Trace

NAME = "report.html"
_LIVE_ROOM = Room(characters=600_000)
"""About 400 short games."""
_SCRIPTS = ("common.js", "filters.js", "group.js", "list.js", "live.js", "start.js")


def write_page(root: Path, traces: Sequence[Trace], max_bytes: int) -> None:
    _write(root, traces, Room(compressed_bytes=max_bytes), Memo(keeps=False), is_live=False)


def write_live_page(root: Path, traces: Sequence[Trace], memo: Memo) -> None:
    """Once opened, it keeps looking for a newer page in its place."""
    _write(root, traces, _LIVE_ROOM, memo, is_live=True)
    memo.turn_page()


def _write(root: Path, traces: Sequence[Trace], room: Room, memo: Memo, is_live: bool) -> None:
    series = split_series(traces, root, memo)
    figures = tables(series)
    listed_errors = {(row["key"], message) for row in figures["outcomes"] for message, _ in row["errors"]}
    page = template().render(
        title=root.resolve().name,
        written=time.time_ns() // 1000,
        is_live=is_live,
        series=series,
        overview=overview(series),
        charts=charts(series),
        chunks=pack(series, listed_errors, room),
        **figures,
    )
    # Every rank may write the report, and a reader must never get half of one.
    draft = draft_path(root, os.getpid())
    try:
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(root / NAME)
    finally:
        draft.unlink(missing_ok=True)


def draft_path(root: Path, process_id: int) -> Path:
    return root / f".{NAME}.{process_id}"


@functools.cache
def template() -> Any:
    import jinja2

    script = "\n".join(map(_text_of, _SCRIPTS))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(percent=_percent, number=_number, count="{:,}".format, duration=_duration)
    environment.globals.update(
        style=_text_of("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        colours=COLOURS,
    )
    return environment.from_string(_text_of("report.html"))


def _text_of(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _percent(share: float | None) -> str:
    """Only none reads 0.0%, and only all reads 100.0%."""
    if share is None:
        return "n/a"
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= round(share, 12) < 1 else f"{share:.1%}"


def _number(value: float | None) -> str:
    """Three decimals, or three significant digits where those say more."""
    if value is None:
        return "n/a"
    return f"{value:#.3g}" if 0 < abs(round(value, 12)) < 0.01 else f"{value:z,.3f}"


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.{1 if seconds >= 0.001 else 2}f} ms"
