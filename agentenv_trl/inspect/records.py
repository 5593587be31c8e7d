"""Reads traces back."""

import contextlib
import csv
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.rollout.traces import FILES, NO_STEP, STEP_PHASES, STEPS_FILE, VERSION, unscored_cause


@dataclass(frozen=True, slots=True)
class Transcript:
    prompt: Messages
    completion: Messages
    calls: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    fault_message: str
    fault_traceback: str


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

    def transcript(self) -> Transcript:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            row = json.loads(file.readline())
        prompt, completion, calls, tools = (json.loads(row[key]) for key in ("prompt", "completion", "calls", "tools"))
        return Transcript(prompt, completion, calls, tools, row["fault_message"], row["fault_traceback"])


def trace_files(folder: str | os.PathLike[str]) -> list[Path]:
    path = Path(folder).absolute()
    return [path] if path.is_file() else sorted(path.rglob(FILES))


def read_traces(folder: str | os.PathLike[str], *, superseded: bool = False) -> list[Trace]:
    """The episodes in one file, or in every trace file below a folder.

    Args:
        superseded: Keep the steps that a resumed run played again.
    """
    if not (files := trace_files(folder)):
        raise SetupError(
            f"There are no traces below {os.fspath(folder)!r}. Give the folder of an `eval --output`, "
            "or of a run whose AgentEnv had a `trace_dir`."
        )
    return [trace for path in files for trace in (_read(path) if superseded else _latest(_read(path)))]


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
    )


def _latest(traces: Iterable[Trace]) -> list[Trace]:
    """Drop what a resumed run replaced: training from the step it went back to, and evaluations from there on.

    TRL's own trainers tell an environment neither step nor group, so all their episodes stay. The rollouts of a
    task in one of their batches count as a group.
    """
    steps: defaultdict[tuple[str, str], dict[int, list[Trace]]] = defaultdict(dict)
    last: dict[tuple[str, str], tuple[str, int]] = {}
    kept = []
    for trace in traces:
        if trace.step is None or trace.group is None:
            kept.append(trace if trace.step is None else replace(trace, group=f"{trace.run}-{trace.step}"))
            continue
        key = trace.world, trace.phase
        run, step = last.get(key, (trace.run, trace.step))
        if trace.phase == "train" and (trace.run != run or trace.step < step):
            steps[key] = {earlier: rows for earlier, rows in steps[key].items() if earlier < trace.step}
            evaluations = steps[trace.world, "eval"]
            for later in [later for later in evaluations if later > trace.step]:
                del evaluations[later]
        elif (trace.run, trace.step) != (run, step):
            steps[key].pop(trace.step, None)
        steps[key].setdefault(trace.step, []).append(trace)
        last[key] = trace.run, trace.step
    kept += [trace for by_step in steps.values() for rows in by_step.values() for trace in rows]
    return sorted(kept, key=lambda trace: trace.offset)
