"""An episode's own folder."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import TaskFile


class Workspace:
    """A temporary folder that is made only when it is used."""

    def __init__(self) -> None:
        self._path: Path | None = None

    @property
    def exists(self) -> bool:
        return self._path is not None

    @property
    def path(self) -> Path:
        if self._path is None:
            self._path = Path(tempfile.mkdtemp(prefix="agentenv-")).resolve()
        return self._path

    def prepare(self, baseline: str | Path | None, files: Sequence[TaskFile]) -> None:
        raise SetupError("Staging a baseline or a task's `files` is not supported.")

    def remove(self) -> None:
        if self._path is not None:
            shutil.rmtree(self._path)
            self._path = None
