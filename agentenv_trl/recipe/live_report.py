"""Keeps a run's `report.html` up to date, from a process of its own, so that no training step waits for it."""

from pathlib import Path

from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.reports import report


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

    def start(self) -> Path | None:
        return None

    def close(self) -> None:
        pass

    def finish(self) -> Path | None:
        return report(self.folder) if self.folder and self._writes else None
