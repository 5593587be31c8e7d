"""Writes a folder's report again as its traces grow: python -m agentenv_trl.inspect.reports.live FOLDER

It goes on until its input is closed, which happens even if its parent is killed. Its last page is not live.
"""

import os
import sys
import threading
import time
from pathlib import Path

from agentenv_trl.core.errors import logger
from agentenv_trl.inspect.reports import MAX_MEGABYTES
from agentenv_trl.inspect.reports.page import template, write_page
from agentenv_trl.runs.trace_reader import TraceFollower, trace_files
from agentenv_trl.runs.trace_writer import STEPS_FILE

_SHARE_OF_A_CORE = 0.006
"""After it has written a page, the writer rests for so long that writing takes this share of its time."""
_SHORTEST_REST = 1.0
_LIVE_BYTES = 400_000
"""Room for transcripts. Packing them is most of the work, so more room would make for fewer updates."""


class LiveWriter:
    def __init__(self, root: Path) -> None:
        self._root, self._follower = root, TraceFollower(root)
        self._written_sizes: dict[Path, int] = {}
        self._has_warned = False

    def refresh(self, is_live: bool = True) -> float:
        """Write the page if there is anything new, and return the seconds to rest. A failure is tried again then."""
        started = time.process_time()
        try:
            if (sizes := self._sizes()) != self._written_sizes or not is_live:
                traces = self._follower.read()
                started = time.process_time()  # Each episode is read once, so no rest would make that cheaper.
                write_page(self._root, traces, _LIVE_BYTES if is_live else MAX_MEGABYTES * 10**6, is_live)
                self._written_sizes = sizes
        except Exception as error:
            if not self._has_warned:
                logger.warning("Could not update the report in %s: %s. Training is not affected.", self._root, error)
            self._has_warned = True
        return max(_SHORTEST_REST, (time.process_time() - started) / _SHARE_OF_A_CORE)

    def _sizes(self) -> dict[Path, int]:
        episodes = trace_files(self._root)
        steps = filter(Path.exists, {path.with_name(STEPS_FILE) for path in episodes})
        return {path: path.stat().st_size for path in (*episodes, *steps)}


def follow(root: Path) -> None:
    parent = threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)
    parent.start()
    template()  # Compiling it must not count as the work of a page.
    writer = LiveWriter(root)
    rest = writer.refresh()
    if sys.platform != "win32":
        os.nice(19)  # Where the trainer needs every core, it goes first.
    while True:
        parent.join(rest)
        if not parent.is_alive():
            break
        rest = writer.refresh()
    writer.refresh(is_live=False)


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
