"""Curves as inline SVG. No name from a trace is drawn: the page's own legend holds those."""

import functools
import itertools
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from agentenv_trl.inspect.reports.series import Series
from agentenv_trl.inspect.reports.svg import Plot, axis
from agentenv_trl.runs.stats import flat_share, is_flat, pass_rates, solvable_worlds, solved_share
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
    if any(step is not None for each in series for _, step in each.batches):
        bins = [(_binned(each.steps("train")), _binned(each.steps("eval"))) for each in series]
        has_solves = any(solvable_worlds(batch) for each in series for batch in each.batches.values())
        # Every series has the same memo.
        curves: list[tuple[str, Measure, bool]] = [
            (title, functools.partial(series[0].memo, measure), is_share)
            for title, measure, is_share in _CURVES
            if has_solves or measure is not solved_share
        ]
        return [
            Chart(title, _curve(bins, measure, is_share), True)
            for title, measure, is_share in [*curves, *_teachers_curve(series)]
        ]
    return list(_histograms(series))


def _teachers_curve(series: Sequence[Series]) -> Iterator[tuple[str, Measure, bool]]:
    """A folder keeps one figure for each step, which is that of its last run."""
    trained = sorted((each.run_number, each.folder) for each in series if each.steps("train"))
    last_run = {folder: number for number, folder in trained}
    divergences = {folder: read_teacher_kl(folder) for folder in last_run}

    def measure(traces: list[Trace]) -> float | None:
        folder = traces[0].path.parent
        steps = {trace.step for trace in traces if trace.phase == "train" and trace.run_number == last_run[folder]}
        values = [divergences[folder][step] for step in steps if step is not None and step in divergences[folder]]
        return fmean(values) if values else None

    if any(divergences.values()):
        yield "Divergence from the teacher, per token", measure, False


def _binned(by_step: dict[int, list[Trace]]) -> dict[float, list[Trace]]:
    """In a long run, neighbouring steps share a point. Their number doubles, so that most points stay as they were."""
    steps = list(by_step)
    width = 2 ** (max(0, len(steps) - 1) // _MAX_POINTS).bit_length()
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
