"""The one way in which `eval`, `compare` and `train` print figures: a small table, without what did not happen."""

import io
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentenv_trl.inspect.terminal import printable
from agentenv_trl.runs.stats import Estimate

SHARE, NUMBER = "z.1%", "z.3f"
"""The formats of a rate, and of any other mean."""
INTERVAL = "95% interval"
_NO_WRAPPING = 10_000  # People search a log by line.


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain text, with a name at the start of each row."""
    grid = Table(box=None, padding=(0, 0, 0, 2))
    for title in ("", *header):
        grid.add_column(Text(title), justify="right" if title else "left")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(file=(text := io.StringIO()), width=_NO_WRAPPING, color_system=None, force_jupyter=False)
    console.print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def interval(estimate: Estimate, spec: str) -> str:
    return "" if estimate.low is None else f"{estimate.low:{spec}} to {estimate.high:{spec}}"


def estimates_table(figures: Sequence[tuple[str, Estimate, str]]) -> str:
    """A row for each name, estimate and format."""
    return table(("mean", INTERVAL), [(name, f"{it.value:{spec}}", interval(it, spec)) for name, it, spec in figures])


def counts(of: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in of.items())
