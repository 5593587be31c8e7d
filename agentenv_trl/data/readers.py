"""Turns whatever `tasks=` was given into rows."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.data.arrow_rows import is_dataset, read_dataset, read_parquet
from agentenv_trl.data.csv_rows import read_csv
from agentenv_trl.data.json_rows import read_json
from agentenv_trl.data.rows import MAX_TASKS, Place, Row, split_name
from agentenv_trl.data.yaml_rows import read_yaml

READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".yaml": read_yaml,
    ".yml": read_yaml,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def by_split(tasks: Any) -> list[tuple[str | None, Any]]:
    """The parts of `{"train": ..., "eval": ...}` or a `DatasetDict`, or a list's files. Anything else is one part."""
    if isinstance(tasks, list | tuple) and tasks and all(map(_is_task_file, tasks)):
        return [(None, path) for path in tasks]
    if not isinstance(tasks, Mapping):
        return [(None, tasks)]
    if "id" in tasks or "prompt" in tasks:
        raise SetupError("`tasks` is a single dict of fields. Pass a list with one dict for each task.")
    return [(split_name(str(split)), part) for split, part in tasks.items()]


def _is_task_file(item: object) -> bool:
    """A list of prompts is a likelier mistake than a file with no suffix."""
    return isinstance(item, os.PathLike) or (isinstance(item, str) and Path(item).suffix.lower() in READERS)


def read_objects(tasks: Any) -> Iterator[Row]:
    if is_dataset(tasks):
        return read_dataset(tasks)
    if callable(tasks) and not isinstance(tasks, Iterable):
        raise SetupError("A function gives tasks without end, which only a local world takes, and only for `train`.")
    if not isinstance(tasks, Iterable) or hasattr(tasks, "model_fields_set") or hasattr(tasks, "columns"):
        raise SetupError(
            f"`tasks` takes a list of tasks or dicts, a file, or a datasets.Dataset, not a {type(tasks).__name__}."
        )
    # Checking a million tasks takes long, so a generator without end is found out first.
    if isinstance(tasks, Iterator) and len(tasks := list(itertools.islice(tasks, MAX_TASKS + 1))) > MAX_TASKS:
        raise SetupError(
            f"The limit is {MAX_TASKS:,} tasks. For tasks without end, pass the generator's function without calling "
            "it, or a function of an index."
        )
    return (Row(Place("`tasks`", number, "item"), task) for number, task in enumerate(tasks, 1))


def read_file(
    path: Path, is_table: bool = False, if_empty: str = "It holds no tasks. Add some, or remove the file."
) -> Iterator[Row]:
    place, empty = Place(str(path)), True
    try:
        if path.is_dir():
            raise place.error("This is a folder. Name a task file, or pass a bundle as the source.")
        if not path.is_file():
            raise place.error(f"There is no such file.{nearest_file(path)}")
        if path.suffix.lower() not in READERS:
            raise place.error(f"A task file's name ends in one of {', '.join(READERS)}. Save it as one of these.")
        reader = READERS[path.suffix.lower()]
        for row in read_csv(path, is_table) if reader is read_csv else reader(path):
            empty = False
            yield row
    except OSError as error:
        raise place.error(f"It cannot be read: {error.strerror}.") from None
    if empty:
        raise place.error(if_empty)


def nearest_file(path: Path) -> str:
    try:
        return did_you_mean(path.name, os.listdir(path.parent))
    except OSError:
        return ""
