"""Curves as inline SVG. No name from a trace is drawn: the page's own legend holds those."""

import itertools
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from agentenv_trl.inspect.reports.svg import Plot, axis
from agentenv_trl.inspect.reports.tables import Series
from agentenv_trl.runs.stats import flat_share, grouped, is_flat, pass_rates, solvable_worlds, solved_share
from agentenv_trl.runs.trace_reader import Trace, read_teacher_kl

COLOURS = ("#3b74d9", "#e0822b", "#2f9e77", "#a45fd0", "#d6537a", "#1ba3b8", "#9a8a2a", "#7d8799")
_MAX_POINTS = 120

Measure = Callable[[list[Trace]], float | None]


class Chart(NamedTuple):
    title: str
    svg: str
    by_step: bool


def _mean_of(value: Callable[[Trace], Any]) -> Measure:
    def measure(traces: list[Trace]) -> float | None:
        values = [value(trace) for trace in traces if trace.fault is None]
        return fmean(values) if values else None

    return measure


_CURVES: tuple[tuple[str, Measure, bool], ...] = (
    ("Reward", _mean_of(lambda trace: trace.reward), False),
    ("Solve rate", solved_share, True),
    ("Groups with equal rewards", flat_share, True),
    ("Out of tokens, or malformed", _mean_of(lambda trace: trace.ending in ("token_budget", "malformed")), True),
    ("Unscored", lambda traces: fmean(trace.fault is not None for trace in traces), True),
    ("Seconds in the world, per episode", lambda traces: fmean(map(_seconds, traces)), False),
)


def _seconds(trace: Trace) -> float:
    return sum(trace.seconds.values()) - trace.seconds["waited"]


def charts(series: Sequence[Series]) -> list[Chart]:
    if any(trace.step is not None for each in series for trace in each.traces):
        bins = [(_binned(each.phase("train")), _binned(each.phase("eval"))) for each in series]
        has_solves = solvable_worlds(trace for each in series for trace in each.traces)
        curves = [curve for curve in _CURVES if has_solves or solved_share not in curve]
        curves += _teachers_curve(series)
        return [Chart(title, _curve(bins, measure, is_share), True) for title, measure, is_share in curves]
    return list(_histograms(series))


def _teachers_curve(series: Sequence[Series]) -> Iterator[tuple[str, Measure, bool]]:
    """A folder keeps one figure for each step, which is that of its last run."""
    trained = grouped((trace for each in series for trace in each.phase("train")), lambda trace: trace.path.parent)
    divergences = {folder: read_teacher_kl(folder) for folder in trained}
    last_run = {folder: max(trace.run_number for trace in traces) for folder, traces in trained.items()}

    def measure(traces: list[Trace]) -> float | None:
        folder = traces[0].path.parent
        steps = {trace.step for trace in traces if trace.phase == "train" and trace.run_number == last_run[folder]}
        values = [divergences[folder][step] for step in steps if step is not None and step in divergences[folder]]
        return fmean(values) if values else None

    if any(divergences.values()):
        yield "Divergence from the teacher, per token", measure, False


def _binned(traces: list[Trace]) -> dict[float, list[Trace]]:
    """Episodes by step. In a long run, neighbouring steps share a point."""
    by_step = grouped((trace for trace in traces if trace.step is not None), lambda trace: trace.step_number or 0)
    steps = sorted(by_step)
    width = max(1, -(-len(steps) // _MAX_POINTS))
    spans = [steps[start : start + width] for start in range(0, len(steps), width)]
    return {fmean(span): [trace for step in span for trace in by_step[step]] for span in spans}


def _curve(bins: Sequence[tuple[dict[float, list[Trace]], ...]], measure: Measure, is_share: bool) -> str:
    def points(by_step: dict[float, list[Trace]]) -> dict[float, float]:
        return {step: value for step, traces in by_step.items() if (value := measure(traces)) is not None}

    curves = [(points(train), points(evaluation)) for train, evaluation in bins]
    steps = [step for both in bins for by_step in both for step in by_step]
    values = [value for both in curves for curve in both for value in curve.values()]
    y = axis([0, 0.05, *values], label="{:z.0%}".format) if is_share else axis(values)
    plot = Plot(axis(steps, whole=True), y, "step")
    for (train, evaluation), colour in zip(curves, itertools.cycle(COLOURS)):
        plot.line(train, colour)
        plot.diamonds(evaluation, colour)
    return plot.svg()


def _histograms(series: Sequence[Series]) -> Iterator[Chart]:
    scored = [[trace for trace in each.traces if trace.fault is None] for each in series]
    rewards = [[trace.reward or 0 for trace in traces] for traces in scored]
    rates = [list(pass_rates(traces).values()) for traces in scored]
    calls = [[len(trace.timings) for trace in traces] for traces in scored]
    most = max((count for its in calls for count in its), default=0)
    width = most // 40 + 1
    for title, label, values, edges in (
        ("Episodes by reward", "reward", rewards, _edges([reward for its in rewards for reward in its] or [0])),
        ("Tasks by pass rate", "pass rate", rates, [(edge - 0.5) / 10 for edge in range(12)]),
        ("Episodes by length", "calls", calls, [edge - 0.5 for edge in range(0, most + width + 1, width)]),
    ):
        if any(values):
            yield Chart(title, _histogram(values, edges, label), False)


def _histogram(values: Sequence[Sequence[float]], edges: list[float], label: str) -> str:
    """In each bin, the bars of the series stand side by side."""
    counts = [Counter(bisect(edges, value, 1, len(edges) - 1) - 1 for value in its) for its in values]
    heights = [0, *(count for its in counts for count in its.values())]
    plot = Plot(axis(edges, whole=label == "calls"), axis(heights, whole=True), label)
    step = edges[1] - edges[0]
    width = 0.88 * step / len(values)
    for index, (its, colour) in enumerate(zip(counts, itertools.cycle(COLOURS))):
        for place, count in its.items():
            start = edges[place] + 0.06 * step + index * width
            plot.bar(start, start + width, count, colour)
    return plot.svg()


def _edges(rewards: list[float]) -> list[float]:
    """A range that is only a rounding error wide cannot be split."""
    margin = 0 if is_flat(rewards) is False else max(0.5, abs(rewards[0]) / 100)
    low, high = min(rewards) - margin, max(rewards) + margin
    return [low + (high - low) * edge / 20 for edge in range(21)]
