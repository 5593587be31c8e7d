"""The figures of a report. They count every episode, whether or not its transcript fits."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from agentenv_trl.inspect.reports.errors import headline_of
from agentenv_trl.runs.stats import Summary, grouped, solved_share, summarize
from agentenv_trl.runs.summaries import TRACES
from agentenv_trl.runs.trace_reader import Trace, read_step_seconds
from agentenv_trl.runs.trace_writer import PHASES_OF_WAITING

ENDINGS = {
    "finished": "The world or the agent ended it",
    "done": "The model wrote <done>",
    "reply": "The model gave a reply",
    "max_calls": "Out of calls",
    "max_turns": "Out of turns",
    "token_budget": "Out of tokens",
    "malformed": "A malformed call",
    "stopped": "Scored while still open",
}
_WAITS = {"queue": "Queue for a reset", "reset": "Reset", "tools": "Tools", "score": "Score"}
_MAX_ERRORS = 100
MAX_TOOL_NAME = 60
_STEP_PHASES = ("Generation", "Waiting for worlds", "Learning")


@dataclass(frozen=True)
class Series:
    """One world in one folder of traces."""

    name: str
    world: str
    run: str
    traces: list[Trace]

    def phase(self, name: str) -> list[Trace]:
        return [trace for trace in self.traces if trace.phase == name]


@dataclass(frozen=True)
class Period:
    label: str
    phase: str
    summary: Summary
    filters: dict[str, Any]
    """Those that list its episodes."""


def split_series(traces: Sequence[Trace], root: Path) -> list[Series]:
    """Runs are never averaged together, whether they are in different folders or in one."""
    folders = _folder_names({trace.path for trace in traces}, root)
    several = len(set(folders.values())) > 1
    rerun = {(folders[trace.path], trace.world) for trace in traces if trace.run_number > 1}
    rerun_folders = {folder for folder, _ in rerun}
    series = []
    by_run = grouped(traces, lambda trace: (folders[trace.path], trace.world, trace.run_number))
    for (folder, world, number), its in by_run.items():
        where, run = [folder] * several, [f"run {number}"]
        told_apart = ", ".join(where + run * ((folder, world) in rerun))
        name = f"{world} ({told_apart})" if told_apart else world
        series.append(Series(name, world, ", ".join(where + run * (folder in rerun_folders)), its))
    return sorted(series, key=lambda each: each.name)


def _folder_names(files: set[Path], root: Path) -> dict[Path, str]:
    """The traces in `base/traces` are called `base`, unless that folder has traces too."""
    folders = {file.parent for file in files}
    runs = {each: each.parent for each in folders - {root} if each.name == TRACES and each.parent not in folders}
    return {file: os.path.relpath(runs.get(file.parent, file.parent), root) for file in files}


def tables(series: Sequence[Series]) -> dict[str, Any]:
    traces = [trace for each in series for trace in each.traces]
    with_steps = {trace.phase for trace in traces if trace.step is not None}
    stepless = {trace.phase for trace in traces if trace.step is None}
    return {
        "episodes": len(traces),
        "unscored": sum(trace.fault is not None for trace in traces),
        "phases": Counter(trace.phase for trace in traces),
        "partly_stepless": [f"{phase}, no step" for phase in sorted(with_steps & stepless)],
        "steps": len({trace.step for trace in traces if trace.phase == "train"}),
        "results": [_result(each) for each in series],
        "outcomes": _outcomes(traces),
        "step_times": _step_times(traces),
        "waits": _shares({_WAITS[name]: [trace.seconds[name] for trace in traces] for name in PHASES_OF_WAITING}),
        "waited": sum(trace.seconds["waited"] for trace in traces),
        "tools": _tools(series),
    }


def _result(series: Series) -> dict[str, Any]:
    periods = list(_periods(series))
    by_phase = grouped(periods, lambda period: period.phase)
    # The headline shows before and after, by evaluation if there is one.
    headline = max(by_phase, key=lambda phase: (len(by_phase[phase]), phase.startswith("eval"), phase == "train"))
    return {
        "name": series.name,
        "periods": periods,
        "headline": by_phase[headline],
        "grouped": by_phase.get("train", by_phase[headline]),
        "metrics": sorted({name for period in periods for name in period.summary.metrics}),
    }


def _periods(series: Series) -> Iterator[Period]:
    """The start and the end of training and of its evaluations, then whatever has no step."""
    for phase, traces in grouped(series.traces, lambda trace: trace.phase).items():
        steps = sorted({trace.step_number for trace in traces if trace.step_number is not None})
        width = max(1, len(steps) // 10) if phase == "train" else 1
        for first, last in dict.fromkeys([(steps[0], steps[width - 1]), (steps[-width], steps[-1])] if steps else []):
            within = [trace for trace in traces if trace.step_number is not None and first <= trace.step_number <= last]
            label = f"step {first}" if first == last else f"steps {first} to {last}"
            filters = {"series": series.name, "phase": phase, "from": first, "to": last}
            yield Period(f"{phase}, {label}", phase, summarize(within), filters)
        if stepless := [trace for trace in traces if trace.step is None]:
            filters = {"series": series.name, "phase": f"{phase}, no step" if steps else phase}
            yield Period(phase, f"{phase} alone", summarize(stepless), filters)


def outcome_of(trace: Trace) -> str:
    """A row of the table of outcomes, and the value of the filter that lists its episodes."""
    if trace.fault is None:
        return f"crashed: {trace.crash}" if trace.crash else trace.ending
    return f"unscored: {trace.fault}" + (f" in {trace.fault_tool}" if trace.fault_tool else "")


def _outcomes(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    rows = []
    for outcome, its in grouped(traces, outcome_of).items():
        scored = its[0].fault is None
        errors = Counter(filter(None, map(headline_of, its))).most_common()
        rows.append(
            {
                "key": outcome,
                "label": ENDINGS.get(outcome, outcome[0].upper() + outcome[1:]),
                "scored": scored,
                "count": len(its),
                "share": len(its) / len(traces),
                "solved": solved_share(its),
                "reward": fmean(trace.reward or 0 for trace in its) if scored else None,
                "errors": errors[:_MAX_ERRORS],
                "other_errors": sum(count for _, count in errors[_MAX_ERRORS:]),
            }
        )
    return sorted(rows, key=lambda row: (not row["scored"], -row["count"]))


def _step_times(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    played = {(trace.path.parent, trace.step) for trace in traces if trace.phase == "train"}
    timed = {folder: read_step_seconds(folder) for folder in {folder for folder, _ in played}}
    steps = [seconds for folder, its in timed.items() for step, seconds in its.items() if (folder, step) in played]
    return _shares(dict(zip(_STEP_PHASES, zip(*steps, strict=True), strict=False)))


def _shares(seconds: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
    rows = [{"label": label, **_spread(its)} for label, its in seconds.items() if its]
    total = sum(row["total"] for row in rows)
    return [{**row, "share": row["total"] / total if total else 0} for row in rows]


def _tools(series: Sequence[Series]) -> list[dict[str, Any]]:
    """Every name that was called, by the time that it took in all."""
    rows = []
    for each in series:
        faults = Counter(trace.fault_tool for trace in each.traces)
        by_name = grouped((timing for trace in each.traces for timing in trace.timings), lambda timing: timing[0])
        for name, timings in by_name.items():
            _, seconds, mistakes = zip(*timings, strict=True)
            counts = {"mistakes": fmean(mistakes), "faults": faults[name]}
            rows.append({"world": each.name, "label": name[:MAX_TOOL_NAME], **counts, **_spread(seconds)})
    return sorted(rows, key=lambda row: -row["total"])


def _spread(seconds: Sequence[float]) -> dict[str, Any]:
    return {"count": len(seconds), "total": sum(seconds), "median": median(seconds), "slowest": max(seconds)}
