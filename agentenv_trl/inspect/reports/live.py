"""Writes a folder's report again as its traces grow: python -m agentenv_trl.inspect.reports.live FOLDER

It goes on until its input is closed, which happens even if its parent is killed. It then begins no further page, since
the folder may belong to the next run by the time that one is done.
"""

import gc
import itertools
import os
import sys
import threading
import time
from pathlib import Path

from agentenv_trl.core.errors import logger
from agentenv_trl.inspect.reports.memo import Memo
from agentenv_trl.inspect.reports.page import write_live_page
from agentenv_trl.inspect.reports.svg import axis
from agentenv_trl.runs.trace_reader import TraceFollower, trace_files
from agentenv_trl.runs.trace_writer import STEPS_FILE

TARGET = 0.02
"""The share of one core that the writer must stay under."""
_SHARE = 0.9 * TARGET
"""A run ends in the middle of a rest, so some of the last page is never paid for."""
_LEAST_SHARE_FOR_PAGES = _SHARE / 4
_SHORTEST_REST = 1.0


def rest_after(reading: float, writing: float) -> float:
    """The seconds of rest that pay for so many seconds of CPU.

    Each episode is read once, however long the rests are. So where reading alone takes nearly all of the share, longer
    rests would save little, and each would be longer than the last.
    """
    return max(_SHORTEST_REST, min((reading + writing) / _SHARE, writing / _LEAST_SHARE_FOR_PAGES))


class LiveWriter:
    def __init__(self, root: Path) -> None:
        self._root, self._follower, self._memo = root, TraceFollower(root), Memo()
        self._written_sizes: dict[Path, int] = {}
        self._has_warned = False

    def refresh(self) -> float:
        """Write the page if there is anything new, and return the CPU time of reading. A failure is retried."""
        started, reading = time.process_time(), 0.0
        try:
            if (sizes := self._sizes()) != self._written_sizes:
                traces = self._follower.read()
                reading = time.process_time() - started
                write_live_page(self._root, traces, self._memo)
                self._written_sizes = sizes
        except Exception as error:
            if not self._has_warned:
                logger.warning("Could not update the report in %s: %s. Training is not affected.", self._root, error)
            self._has_warned = True
        return reading

    def _sizes(self) -> dict[Path, int]:
        episodes = trace_files(self._root)
        steps = filter(Path.exists, {path.with_name(STEPS_FILE) for path in episodes})
        return {path: path.stat().st_size for path in (*episodes, *steps)}


def follow(root: Path) -> None:
    parent = threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)
    parent.start()
    axis([])  # This loads Matplotlib, which must not count as the work of a page.
    writer = LiveWriter(root)
    # The first page reads all that an earlier attempt left. That is part of the start, and no rest pays for it.
    for page in itertools.count():
        started = time.process_time()
        reading = writer.refresh()
        gc.collect()
        gc.freeze()  # What is left is here to stay, so the collector need not look through the episodes again.
        rest = rest_after(reading, time.process_time() - started - reading)
        parent.join(rest if page else _SHORTEST_REST)
        if not parent.is_alive():
            return


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
