"""Reads traces back."""

import contextlib
import csv
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.results import unscored_cause
from agentenv_trl.runs.traces import FILES, NO_STEP, STEP_PHASES, STEPS_FILE, VERSION


@dataclass(frozen=True, slots=True)
class Transcript:
    prompt: Messages
    completion: Messages
    calls: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    fault_message: str
    fault_traceback: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Trace:
    """One episode. Its text stays on disk until `transcript()`, so a long run fits in memory."""

    run: str
    phase: str
    step: int | None
    group: str | None
    world: str
    task_id: str
    split: str
    ending: str
    reward: float | None
    solved: bool | None
    fault: str | None
    """Why the episode is unscored, if it is."""
    fault_tool: str | None
    metrics: dict[str, float]
    seconds: dict[str, float] = field(repr=False)
    timings: tuple[tuple[str, float, bool], ...] = field(repr=False)
    """For each call: the tool, its seconds, and whether it was a mistake."""
    path: Path = field(repr=False)
    offset: int = field(repr=False)
    time: float = field(default=0.0, repr=False)
    run_number: int = 1
    """Which of the folder's training runs of this world it belongs to. A resumed run keeps its number."""
    crash: str | None = None
    """The type of its crash, if it crashed."""

    def transcript(self) -> Transcript:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            row = json.loads(file.readline())
        prompt, completion, calls, tools = (json.loads(row[key]) for key in ("prompt", "completion", "calls", "tools"))
        texts = row["fault_message"], row["fault_traceback"], row.get("reason", "")
        return Transcript(prompt, completion, calls, tools, *texts)


def trace_files(folder: str | os.PathLike[str]) -> list[Path]:
    path = Path(folder).absolute()
    return [path] if path.is_file() else sorted(path.rglob(FILES))


def read_traces(folder: str | os.PathLike[str], *, superseded: bool = False) -> list[Trace]:
    """The episodes in one file, or in every trace file below a folder.

    Args:
        superseded: Keep the steps that a resumed run played again. Runs are then not numbered.
    """
    if not (files := trace_files(folder)):
        raise SetupError(
            f"There are no traces below {os.fspath(folder)!r}. Give the folder of an `eval --output`, "
            "or of a run whose AgentEnv had a `trace_dir`."
        )
    if superseded:
        return [trace for path in files for trace in _read(path)]
    folders = itertools.groupby(files, lambda path: path.parent)
    return [trace for _, ranks in folders for trace in _latest([list(_read(path)) for path in ranks])]


def read_step_seconds(folder: Path) -> dict[int, list[float]]:
    """For each training step in one folder of traces, the seconds of its `STEP_PHASES`. A later play replaces one."""
    steps = {}
    with contextlib.suppress(FileNotFoundError), (folder / STEPS_FILE).open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            with contextlib.suppress(ValueError, TypeError):  # A kill can tear the last line.
                steps[int(row["step"])] = [float(row[phase]) for phase in STEP_PHASES]
    return steps


def _read(path: Path) -> Iterator[Trace]:
    offset = damaged = 0
    with path.open("rb") as file:
        for line in file:
            try:
                # A line without its end is being written, or was torn by a kill.
                trace = _parse(line, path, offset) if line.endswith(b"\n") and line.strip() else None
            except SetupError:
                raise
            except (ValueError, LookupError, TypeError, RecursionError):
                trace, damaged = None, damaged + 1
            if trace is not None:
                yield trace
            offset += len(line)
    if damaged:
        logger.warning("%s: left out %d lines that are not traces.", path, damaged)


def _parse(line: bytes, path: Path, offset: int) -> Trace:
    row = json.loads(line)
    if row["version"] != VERSION:
        raise SetupError(
            f"{path} holds traces of version {row['version']!r:.20}, and this agentenv_trl reads version {VERSION}. "
            "Use the release that wrote them."
        )
    reward = row["reward"] if row.get("has_reward", True) else None
    fault = unscored_cause(row["fault"], reward)
    return Trace(
        run=row["run"],
        phase=row["phase"],
        step=None if row["step"] == NO_STEP else row["step"],
        group=row["group"] or None,
        world=row["world"],
        task_id=row["task_id"],
        split=row["split"],
        ending=row["ending"],
        reward=reward,
        solved=None if fault else row["solved"],
        fault=fault,
        fault_tool=row["fault_tool"] or None,
        metrics=json.loads(row["metrics"]),
        seconds=row["seconds"],
        timings=tuple((str(call["name"]), call["seconds"], call["mistake"]) for call in json.loads(row["calls"])),
        path=path,
        offset=offset,
        time=row["time"],
        crash=row.get("crash") or ("unknown" if row["ending"] == Ending.CRASHED else None),
    )


Run = list[Trace]


def _latest(ranks: list[list[Trace]]) -> Iterator[Trace]:
    """Number the runs in the files of one folder, and drop what a resumed run played again."""
    runs_by_rank = [_runs(traces) for traces in ranks]
    for traces, runs in zip(ranks, runs_by_rank, strict=True):
        kept = []
        for world in {trace.world for trace in traces}:
            # Runs may differ in their number of ranks, so they are counted in the file that has the most.
            counted = max((each.get(world, []) for each in runs_by_rank), key=len)
            for run in runs.get(world, ()):
                number = _nearest(counted, run[0].time)
                kept += [_numbered(trace, number) for trace in run]
            stepless = (trace for trace in traces if trace.world == world and trace.step is None)
            kept += [_numbered(each, sum(run[0].time <= each.time for run in counted) or 1) for each in stepless]
        yield from sorted(kept, key=lambda trace: trace.offset)


def _nearest(runs: list[Run], time: float) -> int:
    """The number of the run that was playing at this time."""
    gaps = [min(abs(trace.time - time) for trace in run) for run in runs]
    return gaps.index(min(gaps)) + 1


def _runs(traces: list[Trace]) -> dict[str, list[Run]]:
    """The training runs in one file, by world."""
    runs: defaultdict[str, list[Run]] = defaultdict(list)
    for stretch in _stretches(trace for trace in traces if trace.step is not None):
        trained = [trace.step or 0 for trace in stretch if trace.phase == "train"]
        start = trained[0] if trained else stretch[-1].step or 0
        for world in {trace.world for trace in stretch}:
            _join(runs[world], [trace for trace in stretch if trace.world == world], start, bool(trained))
    return runs


def _stretches(traces: Iterable[Trace]) -> list[list[Trace]]:
    """The episodes of each writer, cut where its step goes back. Several writers may take turns in a file."""
    stretches: list[list[Trace]] = []
    current: dict[str, list[Trace]] = {}
    steps: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for trace in traces:
        stretch, step = current.get(trace.run), trace.step or 0
        if stretch is None or (trace.group is not None and step < steps[trace.run].get(trace.phase, 0)):
            trained = steps.pop(trace.run, {}).get("train", 0)
            moved: list[Trace] = []
            # The next run may have begun with an evaluation, although the last one had none.
            while stretch and stretch[-1].phase != "train" and (stretch[-1].step or 0) <= step < trained:
                moved.insert(0, stretch.pop())
            stretches.append(stretch := moved)
            current[trace.run] = stretch
        stretch.append(trace)
        steps[trace.run][trace.phase] = step
    return stretches


def _join(runs: list[Run], stretch: list[Trace], start: int, trains: bool) -> None:
    """A stretch that starts at step 0 replaces nothing. A later start resumes the last run that got so far."""
    played = {(trace.phase, trace.step) for trace in stretch}

    def is_replaced(trace: Trace) -> bool:
        # The evaluation at the checkpoint's own step still holds, since those weights were kept.
        given_up = trains and (trace.step or 0) >= start + (trace.phase != "train")
        return given_up or (trace.phase, trace.step) in played

    if start and runs:
        run = next((run for run in reversed(runs) if any((each.step or 0) >= start - 1 for each in run)), runs[-1])
        run[:] = [trace for trace in run if not is_replaced(trace)] + stretch
    elif runs and not any(trace.phase == "train" or is_replaced(trace) for trace in runs[-1]):
        runs[-1] += stretch  # a notebook may evaluate in one cell, and train in the next
    else:
        runs.append(stretch)


def _numbered(trace: Trace, number: int) -> Trace:
    """TRL's own trainers tell an environment no group, so the rollouts of a task in one of their batches are one."""
    group = f"{trace.run}-{trace.step}" if trace.group is None and trace.step is not None else trace.group
    if number > 1 and trace.step is not None:
        group = f"{number}:{group}"  # every run counts its groups from the start
    return trace if (group, number) == (trace.group, 1) else replace(trace, group=group, run_number=number)
