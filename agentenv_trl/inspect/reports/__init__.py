"""One self-contained HTML file about a run: figures from every episode, and as many transcripts as fit."""

import html
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.reports.page import NAME, write_page
from agentenv_trl.runs.trace_reader import read_traces

MAX_MEGABYTES = 20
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


def report(folder: str | os.PathLike[str], *, max_megabytes: float = MAX_MEGABYTES) -> Report:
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
    write_page(root, traces, int(max_megabytes * 1e6))
    return Report(root / NAME)
