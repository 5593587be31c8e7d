"""Curves as inline SVG. No name from a trace is drawn: the page's own legend holds those."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib
import numpy
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from agentenv_trl.inspect.reports.tables import Series
from agentenv_trl.runs.stats import flat_share, grouped, is_flat, pass_rates, solvable_worlds, solved_share
from agentenv_trl.runs.trace_reader import Trace, read_teacher_kl

COLOURS = ("#3b74d9", "#e0822b", "#2f9e77", "#a45fd0", "#d6537a", "#1ba3b8", "#9a8a2a", "#7d8799")
_GREY = "#858d9b"  # It reads on a light page and on a dark one.
_MAX_POINTS = 120
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "axes.formatter.useoffset": False,  # With an offset, the axis of rewards from 10,000 to 10,004 reads 0 to 4.
    "axes.formatter.limits": (-5, 9),
}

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
    with matplotlib.rc_context(_STYLE):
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
    by_step = grouped((trace for trace in traces if trace.step is not None), lambda trace: trace.step or 0)
    steps = sorted(by_step)
    width = max(1, -(-len(steps) // _MAX_POINTS))
    spans = [steps[start : start + width] for start in range(0, len(steps), width)]
    return {fmean(span): [trace for step in span for trace in by_step[step]] for span in spans}


def _curve(bins: Sequence[tuple[dict[float, list[Trace]], ...]], measure: Measure, is_share: bool) -> str:
    figure, axes = _figure("step")
    for index, (train, evaluation) in enumerate(bins):
        colour = COLOURS[index % len(COLOURS)]
        line = {"linewidth": 1.6, "marker": "." if len(train) < 20 else ""}
        dots = {"linestyle": "", "marker": "D", "markersize": 6, "markeredgecolor": "white", "zorder": 3}
        for by_step, look in ((train, line), (evaluation, dots)):
            points = {step: value for step, traces in by_step.items() if (value := measure(traces)) is not None}
            axes.plot(list(points), list(points.values()), color=colour, **look)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if is_share:
        top = min(1, max(0.05, axes.dataLim.y1))
        axes.set_ylim(-0.04 * top, 1.06 * top)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return _svg(figure)


def _histograms(series: Sequence[Series]) -> Iterator[Chart]:
    scored = [[trace for trace in each.traces if trace.fault is None] for each in series]
    rewards = [[trace.reward for trace in traces] for traces in scored]
    rates = [list(pass_rates(traces).values()) for traces in scored]
    calls = [[len(trace.timings) for trace in traces] for traces in scored]
    most = max((count for its in calls for count in its), default=0)
    for title, label, values, bins in (
        ("Episodes by reward", "reward", rewards, _edges([reward or 0 for its in rewards for reward in its] or [0])),
        ("Tasks by pass rate", "pass rate", rates, [(edge - 0.5) / 10 for edge in range(12)]),
        ("Episodes by length", "calls", calls, [edge - 0.5 for edge in range(most + 2)] if most < 40 else 20),
    ):
        if any(values):
            figure, axes = _figure(label)
            colours = [COLOURS[index % len(COLOURS)] for index in range(len(series))]
            axes.hist(values, bins=bins, color=colours, rwidth=0.88, zorder=2)
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            yield Chart(title, _svg(figure), False)


def _edges(rewards: list[float]) -> list[float]:
    """NumPy cannot split a range that is only a rounding error wide."""
    margin = 0 if is_flat(rewards) is False else max(0.5, abs(rewards[0]) / 100)
    return list(numpy.linspace(min(rewards) - margin, max(rewards) + margin, 21))


def _figure(label: str) -> tuple[Any, Any]:
    figure = Figure(figsize=(4.6, 2.6), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.grid(axis="y", color=_GREY, alpha=0.25, linewidth=0.6)
    axes.set_xlabel(label, color=_GREY)
    axes.locator_params(nbins=5)
    return figure, axes


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True)
    return re.sub(r"(?s)^.*?(?=<svg)|<metadata>.*?</metadata>|<style.*?</style>", "", text.getvalue())
