"""Training tasks without end: a function of an index, a generator function, or an `IterableDataset`."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.tasks.arrow_rows import is_dataset, read_dataset, without_nones
from agentenv_trl.tasks.rows import MAX_TASKS, Place, Row

SAMPLE = 100
"""How many of a stream's first tasks are kept in memory, for checks and for playing by hand."""


@dataclass(frozen=True)
class TaskStream:
    """Each pass gives the same tasks from the start, which is how a resumed run finds its place."""

    source: Any
    build: Callable[[Row], Task]

    def sample(self) -> Iterator[Row]:
        return itertools.islice(rows_of(self.source), SAMPLE)

    def __iter__(self) -> Iterator[Task]:
        """A stream that ends starts again. The trainer could not resume in a second epoch of unknown length."""
        while True:
            tasks = (task for task in map(self.build, rows_of(self.source)) if task.split == "train")
            if (first := next(tasks, None)) is None:
                raise SetupError("The stream of tasks gave none for training. It must start anew each time it is read.")
            yield first
            yield from tasks


def is_iterable_dataset(value: object) -> bool:
    return is_dataset(value) and not hasattr(value, "__len__")


def is_stream(tasks: Any) -> bool:
    """An `IterableDataset` that could be loaded whole is, since a program may count on its length."""
    if is_iterable_dataset(tasks):
        return any(True for _ in itertools.islice(tasks, MAX_TASKS, None))
    return callable(tasks) and not isinstance(tasks, Iterable)


def rows_of(source: Any) -> Iterator[Row]:
    if is_dataset(source):
        return read_dataset(source)
    items = map(without_nones, source()) if _takes_no_index(source) else map(source, itertools.count())
    return (Row(Place("The stream of tasks", index, "index"), item) for index, item in enumerate(items))


def _takes_no_index(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return not parameters or inspect.isgeneratorfunction(function)
