"""The figures of a report. They count every episode, whether or not its transcript fits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean, median
from typing import Any, TypeVar

from agentenv_trl.inspect.reports.errors import outcome_of
from agentenv_trl.inspect.reports.series import Series
from agentenv_trl.runs.stats import Summary, grouped, solved_share, summarize
from agentenv_trl.runs.trace_reader import Trace, read_step_seconds
from agentenv_trl.runs.trace_writer import PHASES_OF_WAITING

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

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
class Period:
    label: str
    phase: str
    summary: Summary
    filters: dict[str, Any]
    """Those that list its episodes."""


def tables(series: Sequence[Series]) -> dict[str, Any]:
    batches = [(phase, step, its) for each in series for (phase, step), its in each.batches.items()]
    with_steps = {phase for phase, step, _ in batches if step is not None}
    stepless = {phase for phase, step, _ in batches if step is None}
    phases = {phase: sum(len(its) for _, _, its in same) for phase, same in grouped(batches, itemgetter(0)).items()}
    episodes, seconds = sum(phases.values()), _merged(series, _seconds_by_stage)
    outcomes = _outcomes(series, episodes)
    return {
        "episodes": episodes,
        "unscored": sum(row["count"] for row in outcomes if not row["scored"]),
        "phases": phases,
        "partly_stepless": [f"{phase}, no step" for phase in sorted(with_steps & stepless)],
        "steps": len({(each.folder, each.run_number, step) for each in series for step in each.steps("train")}),
        "results": [_result(each) for each in series],
        "outcomes": outcomes,
        "step_times": _step_times(series),
        "waits": _shares({_WAITS[name]: seconds[name] for name in PHASES_OF_WAITING}),
        "waited": sum(seconds["waited"]),
        "tools": _tools(series),
    }


def _merged(series: Sequence[Series], split: Callable[[list[Trace]], dict[K, list[T]]]) -> dict[K, list[T]]:
    """What `split` would give for all the episodes, put together from what it gives for each batch."""
    merged: dict[K, list[T]] = defaultdict(list)
    for each in series:
        for batch in each.batches.values():
            for key, items in each.memo(split, batch).items():
                merged[key] += items
    return merged


def _seconds_by_stage(traces: list[Trace]) -> dict[str, list[float]]:
    return {name: [trace.seconds[name] for trace in traces] for name in (*PHASES_OF_WAITING, "waited")}


def _by_outcome(traces: list[Trace]) -> dict[str, list[Trace]]:
    return grouped(traces, outcome_of)


def _timings_by_tool(traces: list[Trace]) -> dict[str, list[tuple[str, float, bool]]]:
    return grouped((timing for trace in traces for timing in trace.timings), itemgetter(0))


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
    for phase in dict.fromkeys(phase for phase, _ in series.batches):
        by_step = series.steps(phase)
        steps = list(by_step)
        width = max(1, len(steps) // 10) if phase == "train" else 1
        for first, last in dict.fromkeys([(steps[0], steps[width - 1]), (steps[-width], steps[-1])] if steps else []):
            within = [trace for step in steps if first <= step <= last for trace in by_step[step]]
            label = f"step {first}" if first == last else f"steps {first} to {last}"
            filters = {"series": series.name, "phase": phase, "from": first, "to": last}
            yield Period(f"{phase}, {label}", phase, series.memo(summarize, within), filters)
        if stepless := series.batches.get((phase, None)):
            filters = {"series": series.name, "phase": f"{phase}, no step" if steps else phase}
            yield Period(phase, f"{phase} alone", series.memo(summarize, stepless), filters)


def _outcomes(series: Sequence[Series], episodes: int) -> list[dict[str, Any]]:
    rows, counts = [], Counter[tuple[str, str]]()
    for group in (group for each in series for group in each.groups if group.errors):
        counts.update(group.errors)
    commonest_first = counts.most_common()
    for outcome, its in _merged(series, _by_outcome).items():
        scored = its[0].fault is None
        errors = [(message, count) for (its_outcome, message), count in commonest_first if its_outcome == outcome]
        rows.append(
            {
                "key": outcome,
                "label": ENDINGS.get(outcome, outcome[0].upper() + outcome[1:]),
                "scored": scored,
                "count": len(its),
                "share": len(its) / episodes,
                "solved": solved_share(its),
                "reward": fmean(trace.reward or 0 for trace in its) if scored else None,
                "errors": errors[:_MAX_ERRORS],
                "other_errors": sum(count for _, count in errors[_MAX_ERRORS:]),
            }
        )
    return sorted(rows, key=lambda row: (not row["scored"], -row["count"]))


def _step_times(series: Sequence[Series]) -> list[dict[str, Any]]:
    played = {(each.folder, step) for each in series for phase, step in each.batches if phase == "train"}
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
        for name, timings in _merged([each], _timings_by_tool).items():
            seconds, mistakes = (list(map(itemgetter(column), timings)) for column in (1, 2))
            counts = {"mistakes": fmean(mistakes), "faults": faults[name]}
            rows.append({"world": each.name, "label": name[:MAX_TOOL_NAME], **counts, **_spread(seconds)})
    return sorted(rows, key=lambda row: -row["total"])


def _spread(seconds: Sequence[float]) -> dict[str, Any]:
    return {"count": len(seconds), "total": sum(seconds), "median": median(seconds), "slowest": max(seconds)}
