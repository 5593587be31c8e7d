"""One self-contained HTML file about a run: figures from every episode, and as many transcripts as fit."""

import base64
import hashlib
import html
import math
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.reports.tables import Series, split_series, tables
from agentenv_trl.inspect.reports.transcripts import pack
from agentenv_trl.runs.trace_reader import read_traces

NAME = "report.html"
_NOTEBOOK_BYTES = 3_000_000
_CHUNK_LINE = '<script type="text/plain" class="chunk"'

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # Before Python 3.12, `Path` itself cannot be subclassed.


class Report(_Path):
    """The path of a report. As the last value of a notebook cell, it shows the report."""

    def _repr_html_(self) -> str | None:
        if self.name != NAME or not self.is_file():  # `parent` and the like are of this class too.
            return None
        # A notebook stores what it shows, so it gets the first chunks alone, which are an even sample.
        lines, spent = [], 0
        for line in self.read_text(encoding="utf-8").split("\n"):
            is_chunk = line.startswith(_CHUNK_LINE)
            if not is_chunk or spent < _NOTEBOOK_BYTES:
                lines.append(line)
            spent += len(line) * is_chunk
        page = html.escape("\n".join(lines))
        style = "width:100%;height:900px;border:0"
        return f'<iframe title="Report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def report(folder: str | os.PathLike[str], *, max_megabytes: float = 20) -> Report:
    """Write `report.html` into `folder`, from the traces below it.

    Args:
        max_megabytes: Room for compressed transcripts. Past it, the report holds a sample of whole groups.
    """
    if not 0 < max_megabytes < math.inf:
        raise SetupError(f"`max_megabytes` must be a positive number, not {max_megabytes!r}.")
    root = Path(folder).absolute()
    if root.is_file():
        raise SetupError(f"{root} is a file. Give the folder that holds the traces.")
    if not (traces := read_traces(root)):
        raise SetupError(f"The traces below {root} hold no whole episode yet.")
    page = _render(root.resolve().name, split_series(traces, root), int(max_megabytes * 1e6))
    # Every rank may write the report, and a reader must never get half of one.
    draft = root / f".{NAME}.{os.getpid()}"
    try:
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(root / NAME)
    finally:
        draft.unlink(missing_ok=True)
    return Report(root / NAME)


def _render(title: str, series: Sequence[Series], max_bytes: int) -> str:
    import jinja2

    from agentenv_trl.inspect.reports.charts import COLOURS, charts

    style, script = _template("report.css"), _template("report.js")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(percent=_percent, number=_number, count="{:,}".format, duration=_duration)
    return environment.from_string(_template("report.html")).render(
        title=title,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        series=series,
        colours=COLOURS,
        charts=charts(series),
        chunks=pack(series, max_bytes),
        **tables(series),
    )


def _template(name: str) -> str:
    return (resources.files(__name__) / "templates" / name).read_text(encoding="utf-8")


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
