"""Training tasks without end: a function of an index, a generator function, or an `IterableDataset`."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.task import Task
from agentenv_trl.data.files import Row
from agentenv_trl.data.rows import rows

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
    make_tasks: Callable[[deque[Row]], Iterator[Task]]

    def sample(self) -> Iterator[Task]:
        return self.make_tasks(deque(itertools.islice(rows(self.source), SAMPLE)))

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
        for number, row in enumerate(rows(self.source)):
            try:
                task, in_a_row = next(self.make_tasks(deque([row]))), 0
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


def streamed_id(row: Row) -> str:
    return f"stream-{row.place.number}"
