"""Loads a world with its tasks. A bundle is a folder that holds both, and a `bundle.toml` that describes them."""

import glob
import os
import re
import tomllib
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import marked_tools
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.data import manifest
from agentenv_trl.data.files import COMMON_SPLITS, Place, Row, read_text
from agentenv_trl.data.paths import FileResolver
from agentenv_trl.data.references import (
    BUILT_IN,
    checked_world,
    find_world,
    names_code,
    names_table,
    no_such_world,
    spelling_of,
)
from agentenv_trl.data.rows import SUFFIXES, TaskInput, by_split, path_of, suffix_of
from agentenv_trl.data.streams import TaskStream
from agentenv_trl.data.tasks import TaskLoader, explain, given_fields, load_tasks
from agentenv_trl.utils.keywords import did_you_mean

LocalSource = type[World] | str | os.PathLike[str]

_BESIDE = ("tasks", *COMMON_SPLITS)
_SHARD = re.compile(rf"-\d+-of-\d+.*|(?:{'|'.join(f'(?<=^{name})' for name in _BESIDE)})[-_.]?\d+$", re.IGNORECASE)
_NEAR_MISS = re.compile(r"(?:tasks?|train(?:ing)?|eval(?:uation)?|test(?:s|ing)?|valid(?:ation)?)(?:[\W_].*)?")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".txt")


@dataclass(frozen=True)
class Bundle:
    world: type[World]
    tasks: list[Task]
    world_kwargs: dict[str, Any] = field(default_factory=dict)
    stream: TaskStream | None = None


def load_bundle(source: LocalSource, tasks: TaskInput | None = None) -> Bundle:
    """`source` is a class, a built-in's name, `module:Class`, `file.py:Class`, or a bundle. `tasks` replace its own."""
    if isinstance(source, str | os.PathLike):
        text = spelling_of(source)
        if text not in BUILT_IN and not names_code(text):  # `./wordle` names a bundle, even where `wordle` is a folder.
            return _BundleLoader(_manifest_path(text)).bundle(tasks)
        source = find_world(text, Path.cwd())
    world = checked_world(source, repr(source), " Pass the class itself, not an instance.")
    loaded = TaskLoader(_tool_names(world)).load(world.default_tasks() if tasks is None else tasks)
    return Bundle(world, loaded.tasks, stream=loaded.stream)


def _manifest_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if names_table(text):
        raise SetupError(
            f"{path} is a task file. Name a world as the source, and pass this file as `tasks`. "
            "For a table of questions, use `AgentEnv.from_dataset`."
        )
    if path.suffix.lower() == ".toml":
        return path
    if not os.path.isdir(path):
        raise no_such_world(text, Path())
    if not os.path.isfile(path / manifest.NAME):
        raise SetupError(f'{path} has no {manifest.NAME}. Add one, with a line such as: world = "world.py:MyWorld"')
    return path / manifest.NAME


def _tool_names(world: type[World]) -> list[str]:
    return [tool.name for tool in marked_tools(world).values()]


class _BundleLoader(TaskLoader):
    """Gives each task the bundle's defaults, and keeps the paths in the bundle's files inside its folder."""

    def __init__(self, path: Path) -> None:
        self._path, self._folder, self._text = path, path.parent, read_text(path)
        self._resolver = FileResolver(self._folder, confined=True)
        self._reads_own_files = False
        self._manifest = self._read_manifest()
        try:
            self._world = find_world(self._manifest.world, self._folder)
        except SetupError as error:
            raise self._place("world").error(str(error), "world") from error.__cause__
        super().__init__(_tool_names(self._world))
        self.check_rules(self._manifest.access, self._place("access"))

    def bundle(self, tasks: TaskInput | None) -> Bundle:
        if tasks is not None:
            self.load(tasks)
        elif not self._load_own_files():
            self._load_default_tasks()
        return Bundle(self._world, self.tasks, self._manifest.world_kwargs, self.stream)

    def resolver(self, source: Any) -> FileResolver | None:
        is_inside = (path := path_of(source)) is not None and self._resolver.holds(path.parent)
        return self._resolver if self._reads_own_files or is_inside else super().resolver(source)

    def task(self, data: Any, place: Place, splits: list[str], resolver: FileResolver | None) -> Task:
        task = super().task(given_fields(data) if isinstance(data, Task) else data, place, splits, resolver)
        # The bundle's rules join last, so that an error counts the task's own rules from 0.
        rules = self._manifest.access
        return task.model_copy(update={"access": (*rules, *task.access)}) if rules else task

    def with_defaults(self, fields: dict[str, Any], place: Place) -> dict[str, Any]:
        self._manifest.fill(fields, place)
        return fields

    def _place(self, key: str) -> Place:
        """Where a top-level key is first set. `tomllib` keeps no lines."""
        pattern = rf"""^[ \t]*\[{{0,2}}[ \t]*["']?{re.escape(key)}["']?[ \t]*[=.\]]"""
        match = re.search(pattern, self._text, re.MULTILINE)
        return Place(str(self._path), match and self._text.count("\n", 0, match.start()) + 1)

    def _read_manifest(self) -> manifest.Manifest:
        try:
            data = tomllib.loads(self._text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise Place(str(self._path)).error(f"This is not valid TOML: {error}.") from None
        if (version := data.get("version", manifest.VERSION)) not in (manifest.VERSION, str(manifest.VERSION)):
            raise self._place("version").error(
                f"This is the version of the format, and agentenv_trl reads {manifest.VERSION}, not {version!r}. "
                "Correct it, or upgrade the package.",
                "version",
            )
        if isinstance(files := data.get("files"), list):
            named = [{"src": file} if isinstance(file, str) else file for file in files]
            data["files"] = self._resolver.files(named, self._place("files"))
        try:
            return manifest.Manifest.model_validate(data)
        except ValidationError as error:
            problem, name = explain(error)
            key = re.split(r"[.\[]", name)[0]
            hint = "" if key in manifest.Manifest.model_fields else did_you_mean(key, manifest.Manifest.model_fields)
            raise self._place(key).error(problem + hint, name) from None

    def _load_own_files(self) -> bool:
        """Whether the bundle lists any tasks, or has a task file."""
        self._reads_own_files = True
        sources = list(self._found_by_name() if self._manifest.tasks is None else self._listed())
        for split, source in sources:
            if isinstance(source, Row):
                self.tasks += self.make(deque([source]), None, split)
            else:
                self.load(source if split is None else {split: source})
        self._reads_own_files = False
        return bool(sources)

    def _load_default_tasks(self) -> None:
        try:
            tasks = load_tasks(self._world.default_tasks())
        except SetupError as error:
            missing = f"{self._folder} has no task file, such as train.jsonl or tasks/train.csv."
            raise SetupError(f"{missing} {error}") from None
        source, overriding = f"{self._world.__name__}.default_tasks()", self._manifest.overriding
        rows = deque(Row(Place(source, n, "item"), overriding(dict(task))) for n, task in enumerate(tasks, 1))
        self.tasks += self.make(rows, None, None)

    def _listed(self) -> Iterator[tuple[str | None, Path | Row]]:
        for split, entries in by_split(self._manifest.tasks):
            for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
                if isinstance(entry, dict):
                    yield split, Row(Place(str(self._path), number, "task"), entry)
                elif isinstance(entry, str) and entry:
                    pattern = entry.replace("\\", "/")
                    names = sorted(glob.glob(pattern, root_dir=self._folder)) or [pattern]
                    yield from ((split, self._folder / name) for name in names)
                else:
                    problem = f'It takes file names, as in train = "a.csv", not {entry!r:.60}.'
                    raise self._place("tasks").error(problem, "tasks")

    def _found_by_name(self) -> Iterator[tuple[str | None, Path]]:
        for path in [*sorted(self._folder.glob("*")), *sorted(self._folder.glob("tasks/*"))]:
            unpacked = path.with_suffix("") if path.suffix.lower() == ".gz" else path
            if unpacked != path and unpacked.is_file():  # `gunzip --keep` leaves both.
                continue
            split, suffix = _SHARD.sub("", unpacked.stem).lower(), suffix_of(path)
            hidden = path.name.startswith((".", "~", "_"))  # This covers editors' lock files and macOS's `._x`.
            if suffix in SUFFIXES and not hidden and (split in _BESIDE or path.parent != self._folder):
                yield None if split == "tasks" else split, path
            elif (suffix in (*SUFFIXES, *_OTHER_FORMATS) or unpacked != path) and _NEAR_MISS.fullmatch(split):
                warnings.warn(
                    f"{path} is not read as tasks. If it holds some, save it under a name such as train.csv or "
                    f"eval.jsonl. If not, list the task files as `tasks` in {manifest.NAME}.",
                    stacklevel=2,
                )
