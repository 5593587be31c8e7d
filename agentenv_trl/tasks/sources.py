"""Resolves a task's `files[].src`. A bundle may come from anyone, so its paths must stay inside its own folder."""

import os
from pathlib import Path, PureWindowsPath


class FileResolver:
    def __init__(self, folder: Path, confined: bool) -> None:
        self.folder, self._confined = folder.resolve(), confined
        self._resolved: dict[str, str] = {}

    def resolve(self, src: str) -> str:
        """The absolute path, or a `ValueError` that says what is wrong with `src`."""
        if src not in self._resolved:
            try:
                self._resolved[src] = str(self._checked(src))
            except OSError as error:
                raise ValueError(f"{src!r:.80} cannot be read: {error.strerror}.") from None
        return self._resolved[src]

    def holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.folder)

    def _checked(self, src: str) -> Path:
        written = self.folder / src.replace("\\", "/")
        path = Path(os.path.realpath(written))
        if self._confined and (PureWindowsPath(src).anchor or not path.is_relative_to(self.folder)):
            raise ValueError(f"{src!r:.80} is absolute or leads out of the bundle. Copy it into {self.folder}.")
        if not path.exists():
            raise ValueError(f"{src!r:.80} does not exist. Paths start from {self.folder}.")
        if self._confined and path.is_dir():
            self._check_links(path)
        return path

    def _check_links(self, top: Path) -> None:
        pending, seen = [top], set()
        while pending:
            if (folder := os.path.realpath(pending.pop())) in seen:
                continue
            seen.add(folder)
            for entry in Path(folder).iterdir():
                if entry.is_symlink() and not self.holds(entry):
                    raise ValueError(f"The link {entry} leads out of the bundle. Replace it with a copy.")
                if entry.is_dir():
                    pending.append(entry)
