"""Compares two evaluations task by task, which takes the tasks' own difficulty out of the interval."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.evaluation.results import plain
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.runs import summaries
from agentenv_trl.runs.identity import listed
from agentenv_trl.runs.stats import Estimate, by_task, mean_estimate, metrics_by_task, rate_difference, solves_by_task
from agentenv_trl.runs.trace_reader import Trace, read_traces

_MAX_SHOWN = 20


class Paired(NamedTuple):
    """The means over the shared tasks, each of which counts once, and B's less A's."""

    a: float
    b: float
    difference: Estimate


@dataclass(frozen=True, repr=False)
class Comparison:
    a: str
    b: str
    tasks: int
    """How many have a scored rollout in both."""
    solve_rate: Paired | None
    """It is `None` if the worlds do not say what is solved."""
    reward: Paired
    metrics: dict[str, Paired]
    won: list[str]
    """The tasks whose pass rate is higher in B, the largest gain first. A task with none goes by its mean reward."""
    lost: list[str]
    notes: list[str]
    """What differs between the evaluations, and what was left out."""

    def as_dict(self) -> dict[str, Any]:
        return {"version": summaries.FIGURES_VERSION, **plain(asdict(self))}

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"A is {self.a}, and B is {self.b}: {self.tasks:,} shared tasks"
        figures = [("solve rate", self.solve_rate, ".1%")] if self.solve_rate else []
        figures.append(("reward", self.reward, ".3f"))
        for name, (a, b, difference), spec in figures + [(name, pair, ".3f") for name, pair in self.metrics.items()]:
            yield f"  {name:<13} A {a:{spec}}   B {b:{spec}}   difference {difference:+{spec}}"
        for name, tasks in (("B won", self.won), ("B lost", self.lost)):
            yield f"  {name:<13} {len(tasks):,}" + (f": {listed(tasks, ', ', _MAX_SHOWN)}" if tasks else "")
        yield from self.notes


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Comparison:
    """How much better the evaluation in the folder `b` is than that in `a`, on the tasks that both scored."""
    fix = "Give the `--output` of an `eval`. For a trained model, run `eval SOURCE --model FOLDER --output DIR` first."
    stored = [summaries.read_evaluation(Path(folder), fix) for folder in (a, b)]
    played = [read_traces(Path(folder, summaries.TRACES)) for folder in (a, b)]
    solves = list(map(solves_by_task, played))
    rewards = [by_task(traces, lambda trace: trace.reward or 0.0) for traces in played]
    in_pass_rate = _gains(*solves)
    gains = _gains(*rewards) | in_pass_rate
    of_a, of_b = map(summaries.identity_in, stored)
    if not (gains and of_a.shares_a_world(of_b)):  # Unrelated worlds often number their tasks alike.
        what = [f"the split {each.settings['split']} of {', '.join(each.worlds)}" for each in (of_a, of_b)]
        raise SetupError(f"{a} ({what[0]}) and {b} ({what[1]}) have no scored task in common. Play the same in both.")
    rates = list(in_pass_rate.values())
    ranked = sorted(gains, key=lambda task: -abs(gains[task]))
    return Comparison(
        a=f"{a} ({of_a.settings['policy']})",
        b=f"{b} ({of_b.settings['policy']})",
        tasks=len(gains),
        solve_rate=_paired(*solves)._replace(difference=rate_difference(rates)) if rates else None,
        reward=_paired(*rewards),
        metrics=dict(_paired_metrics(*played)),
        won=[task for task in ranked if gains[task] > 0],
        lost=[task for task in ranked if gains[task] < 0],
        notes=list(_notes(stored, played, len(gains))),
    )


def _gains(a: Mapping[str, list[float]], b: Mapping[str, list[float]]) -> dict[str, float]:
    return {task: fmean(b[task]) - fmean(a[task]) for task in sorted(a.keys() & b.keys())}


def _paired(a: Mapping[str, list[float]], b: Mapping[str, list[float]]) -> Paired:
    gains = _gains(a, b)
    before, after = (fmean(fmean(side[task]) for task in gains) for side in (a, b))
    return Paired(before, after, mean_estimate([[gain] for gain in gains.values()]))


def _paired_metrics(a: list[Trace], b: list[Trace]) -> Iterator[tuple[str, Paired]]:
    first, second = metrics_by_task(a), metrics_by_task(b)
    for name in sorted(first.keys() & second.keys()):
        if not first[name].keys().isdisjoint(second[name]):
            yield name, _paired(first[name], second[name])


def _notes(stored: list[dict[str, Any]], played: list[list[Trace]], shared: int) -> Iterator[str]:
    a, b = identities = list(map(summaries.identity_in, stored))
    if changed := a.changes(b):
        yield f"From A to B: {listed(changed)}."
    for name, evaluation, identity, traces in zip("AB", stored, identities, played, strict=True):
        tasks, unscored = len({each.task_id for each in traces}), sum(bool(each.fault) for each in traces)
        if tasks > shared or unscored:
            yield f"Left out of {name}: {tasks - shared:,} of {tasks:,} tasks, and {unscored:,} unscored rollouts."
        if mixed := evaluation["mixed"]:
            yield f"{name} was resumed in spite of changes: {listed(mixed)}."
        if not identity.release:
            yield f"{name} is from an earlier release, so a change in its world's source or tasks may not show."
