"""Resolves the paths that a task file names. A bundle may come from anyone, so its paths must stay inside it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from agentenv_trl.data.files import Place


class FileResolver:
    def __init__(self, folder: Path, confined: bool) -> None:
        self.folder, self._confined = folder.resolve(), confined
        self._resolved: dict[str, str] = {}

    def holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.folder)

    def files(self, files: Iterable[Any], place: Place) -> list[Any]:
        """A task's `files`, each with an absolute `src`. Whatever is malformed is left for validation."""
        resolved = []
        for index, file in enumerate(files):
            if isinstance(file, Mapping) and isinstance(src := file.get("src"), str | bytes) and src:
                src = os.fsdecode(src)  # Parquet may hold bytes, which pydantic would take as a path
                file = {**file, "src": self._resolve(src, place, f"files[{index}].src")}
                name, dest = PureWindowsPath(src).name, str(file.get("dest", ""))
                # A link keeps its own name, not its target's.
                if name not in ("", "..", PurePath(file["src"]).name) and (dest in ("", ".") or dest.endswith("/")):
                    file["dest"] = str(PurePosixPath(dest, name))
            resolved.append(file)
        return resolved

    def with_images(self, part: Any, place: Place) -> Any:
        """In a task file's prompt, an image is a block with a `path`."""
        match part:
            case list():
                return [each if isinstance(each, list) else self.with_images(each, place) for each in part]
            case {"type": "image", "path": str(src)}:
                try:
                    return {"type": "image", "image": Path(self._resolve(src, place, "prompt")).read_bytes()}
                except OSError as error:
                    raise place.error(str(error), "prompt") from None
            case {"role": _, "content": list(content)}:
                return part | {"content": self.with_images(content, place)}
        return part

    def _resolve(self, src: str, place: Place, field: str) -> str:
        if src not in self._resolved:
            try:
                self._resolved[src] = str(self._checked(src))
            except OSError as error:
                raise place.error(f"{src!r:.80} cannot be read: {error.strerror}.", field) from None
            except ValueError as error:
                raise place.error(str(error), field) from None
        return self._resolved[src]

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
