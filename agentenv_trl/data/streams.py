"""Training tasks without end: a function of an index, a generator function, or an `IterableDataset`."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.task import Task
from agentenv_trl.data.arrow_rows import is_dataset, read_dataset, without_nones
from agentenv_trl.data.builder import Builder
from agentenv_trl.data.rows import MAX_TASKS, Place, Row
from agentenv_trl.data.tables import Table

SAMPLE = 100
"""How many of a stream's first tasks are kept in memory, for checks and for playing by hand."""
_HELD_OUT_TOO_LATE = (
    "The stream has rows for %r after its first %d. They are neither trained on nor evaluated. "
    "Pass them apart: {'train': stream, %r: rows}."
)


@dataclass(frozen=True)
class TaskStream:
    """Each pass gives the same tasks from the start, which is how a resumed run finds its place."""

    source: Any
    builder: Builder
    split: str | None
    table: Table | None = None
    """Set where the source gives a table's rows, and not tasks."""

    def sample(self) -> Iterator[Row]:
        return self._task_rows(itertools.islice(_rows_of(self.source), SAMPLE))

    def __iter__(self) -> Iterator[Task]:
        """A stream that ends starts again. The trainer could not resume in a second epoch of unknown length."""
        while True:
            tasks = self._one_pass()
            if (first := next(tasks, None)) is None:
                raise SetupError("The stream of tasks gave none for training. It must start anew each time it is read.")
            yield first
            yield from tasks

    def _one_pass(self) -> Iterator[Task]:
        """One bad row, hours into a run, must not end it."""
        skipped = in_a_row = held_out = 0
        for number, row in enumerate(_rows_of(self.source)):
            try:
                task, in_a_row = self.builder.build(next(self._task_rows([row])), self.split), 0
            except SetupError as error:
                skipped, in_a_row = skipped + 1, in_a_row + 1
                if in_a_row == SAMPLE:
                    raise
                if skipped.bit_count() == 1:
                    logger.warning("A row is left out of training (%d so far). %s", skipped, error)
                continue
            if task.split == "train":
                yield task
            elif number >= SAMPLE and (held_out := held_out + 1) == 1:
                logger.warning(_HELD_OUT_TOO_LATE, task.split, SAMPLE, task.split)

    def _task_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A task without an id is named after its index."""
        for row in rows if self.table is None else self.table.task_rows(rows, self.split):
            has_id = not isinstance(row.data, Mapping) or "id" in row.data
            yield row if has_id else row._replace(data={"id": f"stream-{row.place.number}", **row.data})


def is_iterable_dataset(value: object) -> bool:
    return is_dataset(value) and not hasattr(value, "__len__")


def is_stream(tasks: Any) -> bool:
    """An `IterableDataset` that is short enough is loaded whole, since a program may count on its length."""
    if is_iterable_dataset(tasks):
        return any(True for _ in itertools.islice(tasks, MAX_TASKS, None))
    return callable(tasks) and not isinstance(tasks, Iterable)


def _rows_of(source: Any) -> Iterator[Row]:
    if is_dataset(source):
        return read_dataset(source)
    takes_index = inspect.signature(source).parameters and not inspect.isgeneratorfunction(source)
    items = _by_index(source) if takes_index else map(without_nones, source())
    return (Row(Place("The stream of tasks", index, "index"), item) for index, item in enumerate(items))


def _by_index(function: Callable[[int], Any]) -> Iterator[Any]:
    for index in itertools.count():
        try:
            yield function(index)
        except IndexError as error:
            raise SetupError(
                f"The function for tasks has none at the index {index}. Pass a finite list as it is."
            ) from error
