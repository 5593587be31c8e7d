"""Finds the world and the tasks that a source names."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import marked_tools
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.data import manifest
from agentenv_trl.data.builder import Builder
from agentenv_trl.data.paths import FileResolver
from agentenv_trl.data.readers import READERS, by_split, read_file, read_objects
from agentenv_trl.data.references import BUILT_IN, checked_world, find_world
from agentenv_trl.data.rows import Place, Row
from agentenv_trl.data.streams import TaskStream, is_iterable_dataset, is_stream
from agentenv_trl.data.tables import Table

LocalSource = type[World] | str | os.PathLike[str]
_Tasks = Iterable[Task | Mapping[str, Any]] | str | os.PathLike[str] | Callable[..., Any]
TaskInput = _Tasks | Mapping[str, _Tasks] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Bundle:
    world: type[World]
    tasks: list[Task]
    world_kwargs: dict[str, Any] = field(default_factory=dict)
    stream: TaskStream | None = None


def load_bundle(source: LocalSource, tasks: TaskInput | None = None) -> Bundle:
    """`source` is a class, a built-in's name, `module:Class`, `file.py:Class`, or a bundle. `tasks` replace its own."""
    if isinstance(source, str | os.PathLike):
        if (path := _manifest_path(source)) is not None:
            return _from_manifest(manifest.Manifest(path), tasks)
        source = find_world(os.fspath(source), Path.cwd())
    world = checked_world(source, repr(source), " Pass the class itself, not an instance.")
    builder = Builder(tools=_tool_names(world))
    stream = _build(builder, world.default_tasks() if tasks is None else tasks)
    return Bundle(world, builder.tasks, stream=stream)


def load_tasks(tasks: TaskInput) -> list[Task]:
    """Tasks from a file, a `datasets.Dataset`, tasks or dicts, or a dict of any of these by split."""
    _build(builder := Builder(), tasks, may_stream=False)
    return builder.tasks


def load_table(rows: TaskInput, table: Table) -> tuple[list[Task], TaskStream | None]:
    """Tasks from the rows of a dataset. Each gets its split and its number there as its id."""
    builder, stream, numbers = Builder(), None, defaultdict[str, Iterator[int]](itertools.count)

    def with_id(row: Row) -> Row:
        split = row.data["split"]
        return row._replace(data=row.data | {"id": f"{split}-{next(numbers[split])}"})

    for split, part in by_split(rows):
        table.check_features(getattr(part, "features", None) or {})
        if split in (None, "train") and (is_iterable_dataset(part) or is_stream(part)):
            stream = TaskStream(part, Builder(), split, table)
            builder.add(stream.sample())
        else:
            is_file = isinstance(part, str | os.PathLike)
            read = read_file(Path(os.path.expanduser(part)), is_table=True) if is_file else read_objects(part)
            builder.add(map(with_id, table.task_rows(read, split)))
    return builder.tasks, stream


def _manifest_path(source: str | os.PathLike[str]) -> Path | None:
    if source in BUILT_IN:  # a run's output folder may well be called `wordle`; `./wordle` names a bundle
        return None
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path / manifest.NAME):
        return path / manifest.NAME
    if os.path.isdir(path):
        raise SetupError(f'{path} has no {manifest.NAME}. Add one, with a line such as: world = "world.py:MyWorld"')
    if path.suffix.lower() in READERS and ":" not in path.name:
        raise SetupError(
            f"{path} is a task file. Name a world as the source, and pass this file as `tasks`. "
            "For a table of questions, name a grader instead: `-o reward=numeric`, or `AgentEnv.from_dataset`."
        )
    return path if path.suffix.lower() == ".toml" else None


def _from_manifest(bundle: manifest.Manifest, tasks: TaskInput | None) -> Bundle:
    content = bundle.content
    try:
        world = find_world(content.world, bundle.folder)
    except SetupError as error:
        raise bundle.place("world").error(str(error), "world") from error.__cause__
    builder = Builder(content, _tool_names(world))
    builder.check_rules(content.access, bundle.place("access"))
    stream = None
    if tasks is not None:
        stream = _build(builder, tasks, bundle.sources)
    elif listed := bundle.task_rows():
        for split, rows in listed:
            builder.add(rows, split, bundle.sources)
    else:
        builder.add(_own_rows(world, bundle))
    return Bundle(world, builder.tasks, content.world_kwargs, stream)


def _own_rows(world: type[World], bundle: manifest.Manifest) -> list[Row]:
    try:
        tasks = load_tasks(world.default_tasks())
    except SetupError as error:
        raise SetupError(f"{bundle.folder} has no task file, such as train.jsonl or tasks/train.csv. {error}") from None
    source = f"{world.__name__}.default_tasks()"
    return [Row(Place(source, n, "item"), bundle.content.overriding(dict(task))) for n, task in enumerate(tasks, 1)]


def _build(
    builder: Builder, tasks: TaskInput, bundle: FileResolver | None = None, may_stream: bool = True
) -> TaskStream | None:
    """Add the tasks to `builder`. Of a stream it gets only a sample, and the stream is returned."""
    stream = None
    for split, part in by_split(tasks):
        if isinstance(part, str | os.PathLike):
            path = Path(os.path.expanduser(part))
            in_bundle = bundle is not None and bundle.holds(path.parent)
            builder.add(read_file(path), split, bundle if in_bundle else FileResolver(path.parent, confined=False))
        elif may_stream and split in (None, "train") and is_stream(part):
            stream = TaskStream(part, builder, split)
            builder.add(stream.sample(), split)
        else:
            builder.add(read_objects(part), split)
    return stream


def _tool_names(world: type[World]) -> list[str]:
    return [tool.name for tool in marked_tools(world).values()]
