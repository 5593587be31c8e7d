"""An episode's own folder, which is made on first use and deleted whatever the model left in it."""

import contextlib
import os
import stat
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

_MAX_PATH_GROWTH = 256
"""The system refuses very long paths, so a folder this many bytes below the top is moved up to be deleted."""


_users: dict[Path, list[Callable[[], object]]] = {}


def before_removal(path: Path, release: Callable[[], object]) -> None:
    """If `path` lies in an episode's folder, call `release` before that is removed."""
    for folder in (path, *path.parents):
        _users.get(folder, []).append(release)


class TemporaryFolder:
    def __init__(self, make: Callable[[], str] = lambda: tempfile.mkdtemp(prefix="agentenv-")) -> None:
        self._make = make
        self._path: Path | None = None

    @property
    def is_made(self) -> bool:
        return self._path is not None

    @property
    def path(self) -> Path:
        if self._path is None:
            self._path = Path(self._make()).resolve()
            _users[self._path] = []
        return self._path

    def remove(self) -> None:
        if self._path is not None:
            for release in _users.pop(self._path, ()):
                release()
            delete_tree(self._path)


def delete_tree(top: Path) -> None:
    """Unlike `shutil.rmtree`, this gets through folders that are read-only or nested to any depth."""
    pending, emptied = [top], []
    while pending:
        path = pending.pop()
        with contextlib.suppress(FileNotFoundError):  # Another process may be deleting too.
            if not stat.S_ISDIR(path.lstat().st_mode):
                path.unlink()
                continue
            path.chmod(0o700)
            if len(os.fsencode(path)) > len(os.fsencode(top)) + _MAX_PATH_GROWTH:
                path = path.rename(top / uuid.uuid4().hex)
            pending.extend(path.iterdir())
            emptied.append(path)
    for folder in reversed(emptied):
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()
