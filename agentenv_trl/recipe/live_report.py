"""Keeps a run's `report.html` up to date, from a process of its own, so that no training step waits for it."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_trl.core.errors import logger
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.reports import report
from agentenv_trl.inspect.reports.memo import Memo
from agentenv_trl.inspect.reports.page import NAME, draft_path, write_live_page
from agentenv_trl.runs.trace_reader import TraceFollower, trace_files

_WRITER_DELAY = 3.0
"""Starting the writer takes a second of CPU, which a run that is over at once need not spend."""


class LiveReport:
    """No method raises, since a run is worth more than its report.

    Args:
        writes: Whether this rank is the one that writes the report.
    """

    def __init__(self, env: AgentEnv, run_folder: Path, writes: bool = True) -> None:
        traces = next((suite.recorder.folder.resolve() for suite in env.suites if suite.recorder), None)
        self.folder = run_folder.absolute() if traces and traces.is_relative_to(run_folder.resolve()) else traces
        """Where the report goes. It is `None` if the environment keeps no traces."""
        self._writes = writes
        self._starter: threading.Timer | None = None
        self._writer: subprocess.Popen[bytes] | None = None

    def start(self) -> Path | None:
        """Write a page of the episodes so far, which follows the run. Only the call that wrote it returns its path."""
        if self.folder is None or not self._writes or self._starter:
            return None
        self._starter = threading.Timer(_WRITER_DELAY, self._start_writer, [self.folder])
        self._starter.daemon = True
        self._starter.start()
        with self._only_warning():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_live_page(self.folder, TraceFollower(self.folder).read(), Memo(keeps=False))
            return self.folder / NAME
        return None

    def close(self) -> None:
        """Finish the report of a run that stopped early."""
        if self._starter:
            self.finish()

    def finish(self) -> Path | None:
        """Write the whole report, which no longer refreshes itself, and return its path."""
        if self.folder is None or not self._writes:
            return None
        with self._only_warning():
            self._stop_writer(self.folder)
            if trace_files(self.folder):
                return report(self.folder)
            (self.folder / NAME).unlink(missing_ok=True)  # It would wait for its first episode for ever.
        return None

    def _start_writer(self, folder: Path) -> None:
        # It must import this very package. In a process group of its own, it does not get the terminal's Ctrl-C.
        with self._only_warning():
            self._writer = subprocess.Popen(
                [sys.executable, "-P", "-m", "agentenv_trl.inspect.reports.live", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                process_group=0,
            )

    def _stop_writer(self, folder: Path) -> None:
        if starter := self._starter:
            self._starter = None
            starter.cancel()
            starter.join()
        if writer := self._writer:
            self._writer = None
            writer.kill()
            writer.communicate()
            draft_path(folder, writer.pid).unlink(missing_ok=True)

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning(
                "Could not write the report: %s. Training is not affected, and `agentenv-trl report %s` tries again.",
                *(error, self.folder),
            )


def _import_path() -> list[str]:
    """A package in `site-packages` is found anyway, and that folder must not come before the standard library."""
    home = Path(__file__).parents[2]
    paths = ["" if home.name.endswith("-packages") else str(home), os.environ.get("PYTHONPATH", "")]
    return list(filter(None, paths))
