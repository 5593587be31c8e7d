"""Sorts a folder's episodes into series, steps and groups."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from agentenv_trl.inspect.reports.errors import headline_of, outcome_of
from agentenv_trl.inspect.reports.memo import Memo
from agentenv_trl.runs.stats import grouped
from agentenv_trl.runs.summaries import TRACES
from agentenv_trl.runs.trace_reader import Trace


class Group(NamedTuple):
    id: str
    """It names the group in every report of the folder."""
    traces: list[Trace]
    kinds: set[tuple[str, str, bool | None]]
    """Each phase, outcome and result that it has."""
    errors: Counter[tuple[str, str]]
    """By outcome and headline."""


@dataclass(frozen=True)
class Series:
    """One world in one run in one folder of traces."""

    name: str
    world: str
    run: str
    folder: Path
    run_number: int
    traces: list[Trace]
    memo: Memo

    @cached_property
    def batches(self) -> dict[tuple[str, int | None], list[Trace]]:
        """The episodes by phase and by `step`. As a run grows, only its latest batch changes."""
        return grouped(self.traces, attrgetter("phase", "step"))

    @cached_property
    def groups(self) -> list[Group]:
        return [group for batch in self.batches.values() for group in self.memo(_groups_in, batch)]

    def steps(self, phase: str) -> dict[int, list[Trace]]:
        """A phase's episodes by the number of their step, in order."""
        numbered = ((its[0].step_number, its) for (name, _), its in self.batches.items() if name == phase)
        return dict(sorted((number, its) for number, its in numbered if number is not None))


def split_series(traces: Sequence[Trace], root: Path, memo: Memo) -> list[Series]:
    """Runs are never averaged together, whether they are in different folders or in one."""
    by_run: dict[tuple[Path, str, int], list[Trace]] = {}
    for (path, world, number), its in grouped(traces, attrgetter("path", "world", "run_number")).items():
        by_run.setdefault((path.parent, world, number), []).extend(its)
    names = _folder_names({folder for folder, _, _ in by_run}, root)
    rerun = {(folder, world) for folder, world, number in by_run if number > 1}
    rerun_folders = {folder for folder, _ in rerun}
    series = []
    for (folder, world, number), its in by_run.items():
        where, run = [names[folder]] * (len(names) > 1), [f"run {number}"]
        told_apart = ", ".join(where + run * ((folder, world) in rerun))
        name = f"{world} ({told_apart})" if told_apart else world
        label = ", ".join(where + run * (folder in rerun_folders))
        series.append(Series(name, world, label, folder, number, its, memo))
    return sorted(series, key=lambda each: each.name)


def _folder_names(folders: set[Path], root: Path) -> dict[Path, str]:
    """The traces in `base/traces` are called `base`, unless that folder has traces too."""
    runs = {each: each.parent for each in folders - {root} if each.name == TRACES and each.parent not in folders}
    return {folder: os.path.relpath(runs.get(folder, folder), root) for folder in folders}


def _groups_in(batch: list[Trace]) -> list[Group]:
    return [
        Group(
            hashlib.blake2b(ascii((batch[0].world, *key)).encode(), digest_size=6).hexdigest(),
            traces,
            {(trace.phase, outcome_of(trace), trace.solved) for trace in traces},
            Counter((outcome_of(trace), headline) for trace in traces if (headline := headline_of(trace))),
        )
        for key, traces in grouped(batch, _group_key).items()
    ]


def _group_key(trace: Trace) -> tuple[Any, ...]:
    if trace.group is None:
        return trace.path.name, trace.offset
    return trace.phase, trace.step, trace.task_id, trace.group
