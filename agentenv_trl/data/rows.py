"""`rows(source)` reads a file, a `datasets` object, a list or a function. All tasks and tables come through it."""

import inspect
import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.data.csv_files import read_csv
from agentenv_trl.data.files import Place, Row, check_count, check_is_file, check_size, read_bytes, split_name
from agentenv_trl.data.json_files import read_json
from agentenv_trl.data.yaml_files import read_yaml

_Source = Iterable[Task | Mapping[str, Any]] | str | os.PathLike[str] | Callable[..., Any]
TaskInput = _Source | Mapping[str, _Source] | Sequence[str | os.PathLike[str]]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".yaml", ".yml", ".csv", ".tsv", ".parquet")
_BATCH = 1000
_PANDAS_INDEX = "__index_level_0__"


def rows(source: Any, is_table: bool = False) -> Iterator[Row]:
    """The rows of one source, which may have no end. A table's CSV needs no `id`, and its cells stay as written."""
    if (path := path_of(source)) is not None:
        return _file_rows(path, is_table)
    if _is_dataset(source):
        return _arrow_rows(_dataset_records(source), "The dataset")
    if _is_function(source):
        takes_index = inspect.signature(source).parameters and not inspect.isgeneratorfunction(source)
        items = _by_index(source) if takes_index else map(without_nones, source())
        return (Row(Place("The stream of tasks", index, "index"), item) for index, item in enumerate(items))
    if not isinstance(source, Iterable) or isinstance(source, Task) or hasattr(source, "columns"):
        raise SetupError(
            f"`tasks` takes a list of tasks or dicts, a file, or a datasets.Dataset, not a {type(source).__name__}."
        )
    return (Row(Place("`tasks`", number, "item"), item) for number, item in enumerate(source, 1))


def all_rows(source: Any, is_table: bool = False, already_loaded: int = 0) -> deque[Row]:
    """The rows of a source that must end. They are counted first, since checking a million tasks takes long."""
    if _is_function(source):
        raise SetupError("A function gives tasks without end, which only a local world takes, and only for `train`.")
    found = deque[Row]()
    for count, row in enumerate(rows(source, is_table), already_loaded + 1):
        check_count(count, row.place)
        found.append(row)
    if not found and (path := path_of(source)):
        raise Place(str(path)).error("It holds no tasks. Add some, or remove the file.")
    return found


def by_split(sources: Any) -> list[tuple[str | None, Any]]:
    """The sources in `{"train": ..., "eval": ...}`, a `DatasetDict` or a list of files. Anything else is one source."""
    if isinstance(sources, list | tuple) and sources and all(map(_is_listed_file, sources)):
        return [(None, path) for path in sources]
    if not isinstance(sources, Mapping):
        return [(None, sources)]
    if "id" in sources or "prompt" in sources:
        raise SetupError("`tasks` is a single dict of fields. Pass a list with one dict for each task.")
    return [(split_name(str(split)), source) for split, source in sources.items()]


def path_of(source: object) -> Path | None:
    return Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The suffix that names a file's format: `.csv` for both `a.CSV` and `a.csv.gz`."""
    return PurePath(os.fspath(path).lower().removesuffix(".gz")).suffix


def is_stream(source: object) -> bool:
    return _is_function(source) or (_is_dataset(source) and not hasattr(source, "__len__"))


def class_labels(source: Any, column: str) -> list[str]:
    """The names that a column's numbers stand for, if it is a `ClassLabel` of a dataset or of its Parquet file."""
    if (path := path_of(source)) is None or suffix_of(path) != ".parquet":
        return list(getattr((getattr(source, "features", None) or {}).get(column), "names", ()))
    from pyarrow import BufferReader, parquet

    metadata = parquet.read_schema(BufferReader(read_bytes(path))).metadata or {}
    feature = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {}).get(column)
    return list(feature["names"]) if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else []


def without_nones(value: Any) -> Any:
    """Arrow gives every row every key, so a `None` means that one is absent."""
    if isinstance(value, dict):
        return {key: without_nones(item) for key, item in value.items() if item is not None}
    return [without_nones(item) for item in value] if isinstance(value, list) else value


def _is_listed_file(item: object) -> bool:
    """A list of prompts is a likelier mistake than a file with no suffix."""
    return isinstance(item, os.PathLike) or (isinstance(item, str) and suffix_of(item) in SUFFIXES)


def _is_function(source: object) -> bool:
    return callable(source) and not isinstance(source, Iterable)


def _is_dataset(source: object) -> bool:
    """This avoids importing `datasets`, which takes seconds."""
    return hasattr(source, "with_format") and hasattr(source, "iter")


def _file_rows(path: Path, is_table: bool) -> Iterator[Row]:
    match suffix_of(path):
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path)
        case ".yaml" | ".yml":
            return read_yaml(path)
        case ".csv" | ".tsv":
            return read_csv(path, is_table)
        case ".parquet":
            return _arrow_rows(_parquet_records(path), str(path))
    check_is_file(path)
    raise Place(str(path)).error(f"A task file's name ends in one of {', '.join(SUFFIXES)}. Save it as one of these.")


def _by_index(function: Callable[[int], Any]) -> Iterator[Any]:
    for index in itertools.count():
        try:
            yield function(index)
        except IndexError as error:
            raise SetupError(
                f"The function for tasks has none at the index {index}. Pass a finite list as it is."
            ) from error


def _arrow_rows(records: Iterable[dict[str, Any]], source: str) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        record.pop(_PANDAS_INDEX, None)
        yield Row(Place(source, number, "row"), without_nones(record))


def _dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    # A format such as NumPy's only changes the values' types, but `with_transform` makes the rows themselves.
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    for batch in (dataset if is_transformed else dataset.with_format(None)).iter(_BATCH):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    place = Place(str(path))
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(read_bytes(path)))
        check_size(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)), place)
        check_count(file.metadata.num_rows, place)
        if "arrow.json" in str(file.schema_arrow):  # `datasets` uses this type for a field whose shape varies by row.
            from datasets import Dataset

            yield from _dataset_records(Dataset(file.read(), fingerprint="tasks"))
        else:
            for batch in file.iter_batches(_BATCH):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise place.error(f"It cannot be read as Parquet. Write or fetch it again. ({error})") from None
