"""Groups tasks by toolset into environment classes, and makes the dataset rows that lead to them."""

import hashlib
import heapq
import itertools
import math
import pickle
import random
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool, Toolset
from agentenv_trl.data.streams import SAMPLE
from agentenv_trl.data.tasks import paused_garbage_collection
from agentenv_trl.env.batches import BatchCounter
from agentenv_trl.env.factory import STREAMED_TASK, BaseEnvironment, ClassSpec, environment_class
from agentenv_trl.env.wrapped import base_class
from agentenv_trl.rollout.suite import Suite

if TYPE_CHECKING:
    from datasets import Dataset

MAX_WEIGHTED_ROWS = 1_000_000
_MAX_NAME = 64
_BATCH = 10_000


class Catalog:
    def __init__(self, suites: Sequence[Suite]) -> None:
        self._samples: dict[str, tuple[Suite, Task]] = {}
        """By the name of a class, its suite and a task that has its toolset."""
        self.suites = suites
        self._names: dict[tuple[Suite, str], str] = {}
        self._counter = BatchCounter()
        for suite in suites:
            samples = {suite.toolset(task).key: task for task in suite.tasks.values()}
            toolsets = [suite.toolset(task) for task in samples.values()]
            for name, toolset in sorted(zip(class_names(suite, toolsets), toolsets, strict=True)):
                while name in self._samples:
                    name += "_"
                self._names[suite, toolset.key] = name
                self._samples[name] = suite, samples[toolset.key]

    def classes(self, is_sync: bool) -> dict[str, type[BaseEnvironment]]:
        """Both kinds have the same names, so one dataset serves them."""
        return {
            name: environment_class(ClassSpec(name, suite, sample, self._counter, base_class(suite, is_sync), is_sync))
            for name, (suite, sample) in self._samples.items()
        }

    def rows(self, split: str | None, weights: Mapping[str, float] | None = None) -> Iterator[dict[str, Any]]:
        """The rows of `split`. Without one, each world gives those of its own `split` setting."""
        tasks = {suite: _tasks_in(suite, split or suite.settings.split) for suite in self.suites}
        empty = [suite for suite, its_tasks in tasks.items() if not its_tasks]
        if len(empty) == len(tasks) or (empty and split is None):
            suite = empty[0]
            raise SetupError(
                f"{suite.name} has no task in the split {split or suite.settings.split!r}. "
                f"Its splits are: {', '.join(sorted({task.split for task in suite.tasks.values()}))}."
            )
        counts = {suite: len(its_tasks) for suite, its_tasks in tasks.items()}
        if weights is not None:
            counts = _weighted(counts, weights)
        # Spread each world evenly, so that a run without shuffling, or the head of the data set, still mixes them.
        turns = (_spread(suite, tasks[suite], count) for suite, count in counts.items())
        return (self._row(suite, task) for _, suite, task in heapq.merge(*turns, key=lambda turn: turn[0]))

    def endless_rows(self, weights: Mapping[str, float] | None) -> Iterator[tuple[int, dict[str, Any]]]:
        """Numbered rows, where some world has a stream. The worlds of a mix take turns, by their weights."""
        turns = (self._turns(suite, (weights or {}).get(suite.name, 1)) for suite in self.suites)
        for number, (_, suite, task) in enumerate(heapq.merge(*turns, key=lambda turn: turn[0])):
            if (suite, suite.toolset(task).key) not in self._names:
                raise SetupError(f"Task {task.id!r} has other tools than any of the stream's first {SAMPLE} tasks.")
            carried = b"" if suite.stream is None else pickle.dumps(task)
            yield number, self._row(suite, task) | {STREAMED_TASK: carried}

    def _turns(self, suite: Suite, weight: float) -> Iterator[tuple[float, Suite, Task]]:
        known = _tasks_in(suite, suite.settings.split)
        tasks = suite.stream if is_streaming(suite) else itertools.cycle(random.Random(0).sample(known, len(known)))
        return (((index + 0.5) / weight, suite, task) for index, task in enumerate(tasks or () if weight else ()))

    def _row(self, suite: Suite, task: Task) -> dict[str, Any]:
        row = dict(suite.backend.row(task))
        if suite.prefix or "task_id" not in row:  # A wrapped dataset may have a column of that name.
            row["task_id"] = suite.task_id(task)
        if len(self._samples) > 1:
            row["environment"] = self._names[suite, suite.toolset(task).key]
        return row


@paused_garbage_collection()
def as_dataset(rows: Iterator[dict[str, Any]]) -> "Dataset":
    """Rows take several times more memory as dicts than in Arrow, so they are converted a batch at a time."""
    import pyarrow
    from datasets import Dataset

    tables = []
    while batch := list(itertools.islice(rows, _BATCH)):
        columns = dict.fromkeys(column for row in batch for column in row)
        tables.append(Dataset.from_dict({column: [row.get(column) for row in batch] for column in columns}).data.table)
    # Without a fingerprint, `datasets` would copy the whole table to hash it.
    return Dataset(pyarrow.concat_tables(tables, promote_options="permissive"), fingerprint=uuid.uuid4().hex)


def is_streaming(suite: Suite) -> bool:
    return suite.stream is not None and suite.settings.split == "train"


def _spread(suite: Suite, tasks: Sequence[Task], count: int) -> Iterator[tuple[float, Suite, Task]]:
    """`count` of the tasks, repeated if need be, each with its place between 0 and 1."""
    return (((index + 0.5) / count, suite, tasks[index % len(tasks)]) for index in range(count))


def _tasks_in(suite: Suite, split: str) -> list[Task]:
    return [task for task in suite.tasks.values() if task.split == split]


def _weighted(counts: Mapping[Suite, int], weights: Mapping[str, float]) -> dict[Suite, int]:
    """The fewest rows that give each world its share and still hold every task."""
    counts = {suite: count for suite, count in counts.items() if weights[suite.name]}
    total_weight = sum(weights[suite.name] for suite in counts)
    shares = {suite: weights[suite.name] / total_weight for suite in counts}
    total = max(count / shares[suite] for suite, count in counts.items())
    total *= math.ceil(100 / total) if len(counts) > 1 else 1  # Otherwise rounding would bend the shares.
    if total > max(MAX_WEIGHTED_ROWS, 2 * sum(counts.values())):
        raise SetupError(
            f"These weights need {total:,.0f} rows to hold every task, and the limit is {MAX_WEIGHTED_ROWS:,}. "
            "Give the largest world more weight, or fewer tasks."
        )
    return {suite: round(total * share) for suite, share in shares.items()}


def class_names(suite: Suite, toolsets: Sequence[Toolset]) -> list[str]:
    """The world's name, and what sets each toolset apart. The order of tasks plays no part."""
    stem = "_".join(filter(None, (suite.prefix, suite.backend.name)))
    everything = {name for toolset in toolsets for name in toolset}
    names = [re.sub(r"\W+", "_", stem + _suffix(set(toolset), everything)) for toolset in toolsets]
    uses = Counter(names)
    return [
        name if uses[name] == 1 and len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{_digest(toolset)}"
        for name, toolset in zip(names, toolsets, strict=True)
    ]


def _digest(toolset: Toolset) -> str:
    """Stored datasets hold class names, so this goes by the tools as written, and not as templates are shown them."""
    written = Toolset(Tool(tool.name, tool.description, tool.parameters, tool.function) for tool in toolset.values())
    return hashlib.sha256(written.key.encode()).hexdigest()[:8]


def _suffix(tools: set[str], everything: set[str]) -> str:
    if tools == everything:
        return ""
    if not tools:
        return "_no_tools"
    missing = everything - tools
    word, named = ("without", missing) if len(missing) <= len(tools) else ("only", tools)
    return "_".join(["", word, *sorted(named)])
