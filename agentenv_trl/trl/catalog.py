"""Groups tasks by toolset into environment classes, and makes the dataset rows that lead to them."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.member import Member
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Toolset
from agentenv_trl.trl.environment import ClassSpec, Environment, Ledger, Rollout, environment_class

MAX_WEIGHTED_ROWS = 1_000_000
_MAX_NAME = 64


class Catalog:
    def __init__(self, members: Sequence[Member]) -> None:
        self.classes: dict[str, type[Rollout]] = {}
        self._members = members
        self._names: dict[tuple[Member, str], str] = {}
        ledger = Ledger()
        for member in members:
            samples = {member.source.toolset(task).key: task for task in member.source.tasks.values()}
            toolsets = [member.source.toolset(task) for task in samples.values()]
            base = member.source.backend.environment_base or Environment
            for name, toolset in sorted(zip(class_names(member, toolsets), toolsets, strict=True)):
                name = self._names[member, toolset.key] = self._unused(name)
                self.classes[name] = environment_class(ClassSpec(name, member, samples[toolset.key], ledger, base))

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self.classes else name

    def rows(self, split: str | None, weights: Mapping[str, float] | None = None) -> list[dict[str, Any]]:
        """The rows of `split`. Without one, each world gives those of its own `split` setting."""
        tasks = {member: _tasks_in(member, split or member.source.settings.split) for member in self._members}
        empty = [member for member, its_tasks in tasks.items() if not its_tasks]
        if len(empty) == len(tasks) or (empty and split is None):
            source = empty[0].source
            raise SetupError(
                f"{empty[0].name} has no task in the split {split or source.settings.split!r}. "
                f"Its splits are: {', '.join(sorted({task.split for task in source.tasks.values()}))}."
            )
        counts = {member: len(its_tasks) for member, its_tasks in tasks.items()}
        if weights is not None:
            counts = _weighted(counts, weights)
        # Spread each world evenly, so that a run without shuffling, or the head of the data set, still mixes them.
        places = [
            ((index + 0.5) / count, member, tasks[member][index % len(tasks[member])])
            for member, count in counts.items()
            for index in range(count)
        ]
        return [self._row(member, task) for _, member, task in sorted(places, key=lambda place: place[0])]

    def _row(self, member: Member, task: Task) -> dict[str, Any]:
        row = dict(member.source.backend.row(task))
        if member.prefix or "task_id" not in row:  # a wrapped dataset may have a column of that name
            row["task_id"] = member.task_id(task)
        if len(self.classes) > 1:
            row["environment"] = self._names[member, member.source.toolset(task).key]
        return row


def _tasks_in(member: Member, split: str) -> list[Task]:
    return [task for task in member.source.tasks.values() if task.split == split]


def _weighted(counts: Mapping[Member, int], weights: Mapping[str, float]) -> dict[Member, int]:
    """The fewest rows that give each world its share and still hold every task."""
    counts = {member: count for member, count in counts.items() if weights[member.name]}
    total_weight = sum(weights[member.name] for member in counts)
    shares = {member: weights[member.name] / total_weight for member in counts}
    total = max(count / shares[member] for member, count in counts.items())
    total *= math.ceil(100 / total) if len(counts) > 1 else 1  # or rounding would bend the shares
    if total > max(MAX_WEIGHTED_ROWS, 2 * sum(counts.values())):
        raise SetupError(
            f"These weights need {total:,.0f} rows to hold every task, and the limit is {MAX_WEIGHTED_ROWS:,}. "
            "Give the largest world more weight, or fewer tasks."
        )
    return {member: round(total * share) for member, share in shares.items()}


def class_names(member: Member, toolsets: Sequence[Toolset]) -> list[str]:
    """The world's name, and what sets each toolset apart. The order of tasks plays no part."""
    stem = "_".join(filter(None, (member.prefix, member.source.backend.name)))
    everything = {name for toolset in toolsets for name in toolset}
    names = [re.sub(r"\W+", "_", stem + _suffix(set(toolset), everything)) for toolset in toolsets]
    uses = Counter(names)
    return [
        name
        if uses[name] == 1 and len(name) <= _MAX_NAME
        else f"{name[: _MAX_NAME - 9]}_{hashlib.sha256(toolset.key.encode()).hexdigest()[:8]}"
        for name, toolset in zip(names, toolsets, strict=True)
    ]


def _suffix(tools: set[str], everything: set[str]) -> str:
    if tools == everything:
        return ""
    if not tools:
        return "_no_tools"
    missing = everything - tools
    word, named = ("without", missing) if len(missing) <= len(tools) else ("only", tools)
    return "_".join(["", word, *sorted(named)])
