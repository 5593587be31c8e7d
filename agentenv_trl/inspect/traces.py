"""Episodes as JSON Lines."""

from pathlib import Path

from agentenv_trl.core.member import Played


class TraceWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __call__(self, played: Played) -> None:
        raise NotImplementedError
