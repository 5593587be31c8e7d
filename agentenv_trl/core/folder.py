"""An episode's own folder, which is made on first use and deleted whatever the model left in it."""

import os
import stat
import tempfile
from pathlib import Path


class TemporaryFolder:
    def __init__(self) -> None:
        self._path: Path | None = None

    @property
    def exists(self) -> bool:
        return self._path is not None and os.path.lexists(self._path)

    @property
    def path(self) -> Path:
        self._path = self._path or Path(tempfile.mkdtemp(prefix="agentenv-")).resolve()
        return self._path

    def remove(self) -> None:
        if self.exists:
            delete_tree(self.path)


def delete_tree(path: Path) -> None:
    """Unlike `shutil.rmtree`, this gets through folders that were made read-only, and needs no recursion."""
    pending, emptied = [path], []
    while pending:
        path = pending.pop()
        if stat.S_ISDIR(path.lstat().st_mode):
            path.chmod(0o700)
            pending.extend(path.iterdir())
            emptied.append(path)
        else:
            path.unlink()
    for folder in reversed(emptied):
        folder.rmdir()
