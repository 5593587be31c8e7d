"""`bundle.toml`, and the task files that belong to it."""

import glob
import re
import tomllib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentenv_trl.data.builder import explain
from agentenv_trl.data.paths import FileResolver
from agentenv_trl.data.readers import READERS, by_split, read_file
from agentenv_trl.data.rows import COMMON_SPLITS, Place, Row, read_text
from agentenv_trl.data.shared import VERSION, BundleContent

NAME = "bundle.toml"
_BESIDE = ("tasks", *COMMON_SPLITS)
_SHARD = re.compile(rf"-\d+-of-\d+.*|(?:{'|'.join(f'(?<=^{name})' for name in _BESIDE)})[-_.]?\d+$", re.IGNORECASE)
_NEAR_MISS = re.compile(r"(?:tasks?|train(?:ing)?|eval(?:uation)?|test(?:s|ing)?|valid(?:ation)?)(?:[\W_].*)?")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".gz", ".txt")


class Manifest:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        self.sources = FileResolver(self.folder, confined=True)
        try:
            self._text = read_text(path)
            data = tomllib.loads(self._text)
        except OSError as error:
            raise Place(str(path)).error(f"It cannot be read: {error.strerror}.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise Place(str(path)).error(f"This is not valid TOML: {error}.") from None
        self.content = self._checked(data)

    def place(self, key: str) -> Place:
        """Where a top-level key is first set. `tomllib` keeps no lines."""
        pattern = rf"""^[ \t]*\[{{0,2}}[ \t]*["']?{re.escape(key)}["']?[ \t]*[=.\]]"""
        match = re.search(pattern, self._text, re.MULTILINE)
        return Place(str(self.path), match and self._text.count("\n", 0, match.start()) + 1)

    def _checked(self, data: dict[str, Any]) -> BundleContent:
        if (version := data.get("version", VERSION)) not in (VERSION, str(VERSION)):
            raise self.place("version").error(
                f"This is the version of the format, and agentenv_trl reads {VERSION}, not {version!r}. "
                "Correct it, or upgrade the package.",
                "version",
            )
        if isinstance(files := data.get("files"), list):
            named = [{"src": file} if isinstance(file, str) else file for file in files]
            data["files"] = self.sources.files(named, self.place("files"))
        try:
            return BundleContent.model_validate(data)
        except ValidationError as error:
            raise explain(error, self.place, BundleContent) from None

    def task_rows(self) -> list[tuple[str | None, Iterator[Row]]]:
        """The rows of each task file, and its split."""
        if self.content.tasks is None:
            return [(split, read_file(path)) for split, path in self._found_by_name()]
        return [
            (split, self._listed(entry, number))
            for split, entries in by_split(self.content.tasks)
            for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1)
        ]

    def _listed(self, entry: Any, number: int) -> Iterator[Row]:
        if isinstance(entry, dict):
            yield Row(Place(str(self.path), number, "task"), entry)
            return
        if not isinstance(entry, str) or not entry:
            raise self.place("tasks").error(f'It takes file names, as in train = "a.csv", not {entry!r:.60}.', "tasks")
        pattern = entry.replace("\\", "/")
        for name in sorted(glob.glob(pattern, root_dir=self.folder)) or [pattern]:
            yield from read_file(self.folder / name)

    def _found_by_name(self) -> Iterator[tuple[str | None, Path]]:
        for path in [*sorted(self.folder.glob("*")), *sorted(self.folder.glob("tasks/*"))]:
            split = _SHARD.sub("", path.stem).lower()
            hidden = path.name.startswith((".", "~", "_"))  # this covers editors' lock files and macOS's `._x`
            if path.suffix.lower() in READERS and not hidden and (split in _BESIDE or path.parent != self.folder):
                yield None if split == "tasks" else split, path
            elif path.suffix.lower() in (*READERS, *_OTHER_FORMATS) and _NEAR_MISS.fullmatch(split):
                warnings.warn(
                    f"{path} is not read as tasks. If it holds some, save it under a name such as train.csv or "
                    f"eval.jsonl. If not, list the task files as `tasks` in {NAME}.",
                    stacklevel=2,
                )
