"""Parquet files and `datasets` objects. Arrow gives every row every field, so a `None` means that one is absent."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agentenv_trl.data.rows import MAX_TASKS, Place, Row, check_size

_BATCH = 1000
_PANDAS_INDEX = "__index_level_0__"


def is_dataset(value: object) -> bool:
    """This avoids importing `datasets`, which takes seconds."""
    return hasattr(value, "with_format") and hasattr(value, "iter")


def read_dataset(dataset: Any) -> Iterator[Row]:
    return _rows(_records(dataset), "The dataset")


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    check_size(path, path.stat().st_size)
    try:
        with parquet.ParquetFile(path) as file:
            _check_limits(path, file.metadata)
            yield from _rows(_parquet_records(file), str(path))
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise Place(str(path)).error(f"It cannot be read as Parquet. Write or fetch it again. ({error})") from None


def _check_limits(path: Path, metadata: Any) -> None:
    check_size(path, sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)))
    if metadata.num_rows > MAX_TASKS:
        raise Place(str(path)).error(f"It has {metadata.num_rows:,} rows, and the limit is {MAX_TASKS:,} tasks.")


def _parquet_records(file: Any) -> Iterator[dict[str, Any]]:
    if "arrow.json" in str(file.schema_arrow):  # `datasets` uses this type for a field whose shape varies by row
        from datasets import Dataset

        yield from _records(Dataset(file.read(), fingerprint="tasks"))
    else:
        for batch in file.iter_batches(_BATCH):
            yield from batch.to_pylist(maps_as_pydicts="strict")


def _records(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.with_format(None).iter(_BATCH):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _rows(records: Iterable[dict[str, Any]], source: str) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        record.pop(_PANDAS_INDEX, None)
        yield Row(Place(source, number, "row"), without_nones(record))


def without_nones(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nones(item) for key, item in value.items() if item is not None}
    return [without_nones(item) for item in value] if isinstance(value, list) else value
