"""Compares two evaluations task by task, which takes the tasks' own difficulty out of the interval."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.files import HELD_OUT_SPLITS
from agentenv_trl.inspect.evaluation.results import plain
from agentenv_trl.inspect.figures import INTERVAL, NUMBER, SHARE, interval, table
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout.served_policy import SamplingSettings
from agentenv_trl.runs import summaries
from agentenv_trl.runs.as_trained import as_trained
from agentenv_trl.runs.games import read_games
from agentenv_trl.runs.identity import Identity, listed
from agentenv_trl.runs.stats import (
    MISHAPS,
    Paired,
    Played,
    by_task,
    metrics_by_task,
    mishaps_by_task,
    paired,
    rewards_by_task,
    solve_of,
    solves_by_task,
)
from agentenv_trl.runs.trace_reader import read_traces

_MAX_SHOWN = 20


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
    worlds: dict[str, dict[str, Paired]] = field(default_factory=dict)
    """The `solve_rate` and `reward` of each world, if there are several."""
    mishaps: dict[str, Paired] = field(default_factory=dict)
    """The rates of those that happened, such as `crash_rate`."""
    is_one_run: bool = False
    """Whether A and B are one run, before and after GRPO."""
    has_same_tasks: bool = True
    """It is false if the tasks that A and B were played from differ in content, so that only their ids pair them."""

    def as_dict(self) -> dict[str, Any]:
        return {"version": summaries.FIGURES_VERSION, **plain(asdict(self))}

    @property
    def table(self) -> str:
        rows = [
            (name, f"{a:{spec}}", f"{b:{spec}}", f"{difference.value:+{spec}}", interval(difference, f"+{spec}"))
            for name, (a, b, difference), spec in self._figures()
        ]
        return table((*(("before", "after") if self.is_one_run else "AB"), "difference", INTERVAL), rows)

    @property
    def _solve_rate_is_in(self) -> list[str]:
        """The worlds that have a solve rate, if others have none."""
        solvable = [world for world, its in self.worlds.items() if "solve_rate" in its]
        return solvable if len(solvable) < len(self.worlds) else []

    def _figures(self) -> Iterator[tuple[str, Paired, str]]:
        where = f" in {listed(self._solve_rate_is_in, ', ')}" if self._solve_rate_is_in else ""
        for key, name, spec in (("solve_rate", f"solve rate{where}", SHARE), ("reward", "reward", NUMBER)):
            if overall := getattr(self, key):
                yield name, overall, spec
            yield from ((f"  {world}", its[key], spec) for world, its in self.worlds.items() if key in its)
        yield from ((name, pair, NUMBER) for name, pair in self.metrics.items() if pair.a or pair.b)
        yield from ((MISHAPS[key].label, pair, SHARE) for key, pair in self.mishaps.items())

    @property
    def sentence(self) -> str:
        """The difference in the solve rate if that tells games apart, else in the reward, and if it may be chance."""
        solve_rate = None if self._solve_rate_is_in else self.solve_rate
        if solve_rate and solve_rate.a == solve_rate.b and solve_rate.a in (0, 1):
            solve_rate = None  # Where rewards are graded, all games may fall short of a win, or all may reach it.
        a, b, difference = solve_rate or self.reward
        value, low, high = ((each or 0) * (100 if solve_rate else 1) for each in difference)
        if solve_rate:
            name, spec, gain = "solve rate", SHARE, f"{value:+z.1f} points ({INTERVAL}: {low:+z.1f} to {high:+z.1f})"
        else:
            name, spec, gain = "reward", NUMBER, f"{difference:+{NUMBER}}"
        opening = "With GRPO" if self.is_one_run else "From A to B"
        tasks = f"{self.tasks:,} task{'s' * (self.tasks > 1)}"
        if self.has_same_tasks:
            tasks = f"the same {tasks.removeprefix('1 ')}"
        else:
            tasks += " paired only by id, whose content may differ"
        change = f"from {a:{spec}} to {b:{spec}} on {tasks}: {gain}"
        if low <= 0 <= high:
            return f"{opening}, the {name} went {change}, which may be chance."
        return f"{opening}, the {name} {'rose' if low > 0 else 'fell'} {change}."

    def __repr__(self) -> str:
        lines = [f"A is {self.a}, and B is {self.b}: {self.tasks:,} shared tasks", self.table]
        for name, tasks in (("B won", self.won), ("B lost", self.lost)):
            lines += [f"{name} {len(tasks):,}: {listed(tasks, ', ', _MAX_SHOWN)}"] if tasks else []
        return printable("\n".join([*lines, *self.notes, self.sentence]))


class _Side(NamedTuple):
    name: str
    split: str
    identity: Identity
    as_played: Identity
    """What an evaluation would have stored of these games. A run's `identity` also describes its training."""
    played: Sequence[Played]
    caveats: list[str]
    """Each is a sentence without its subject."""


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str] | None = None) -> Comparison:
    """How much better `b` is than `a`, on the tasks that both scored.

    Each is the folder of an evaluation, or of a run, which stands for its evaluation after GRPO. Without `b`, the run
    `a` is compared before and after GRPO.
    """
    first, second = _before_and_after(Path(a)) if b is None else (_side(Path(a)), _side(Path(b)))
    played = first.played, second.played
    gains = _gains(*map(rewards_by_task, played)) | _gains(*_solves(*played))
    # Unrelated worlds often number their tasks alike.
    if not (gains and (b is None or first.identity.shares_a_world(second.identity))):
        what = [f"{side.name}, split {side.split} of {', '.join(side.identity.worlds)}," for side in (first, second)]
        raise SetupError(f"{what[0]} and {what[1]} have no scored task in common. Play the same in both.")
    ranked = sorted(gains, key=lambda task: -abs(gains[task]))
    overall, mishaps = _main_figures(*played), _each_paired(*map(mishaps_by_task, played))
    by_world = {
        world: _main_figures(*([game for game in games if game.world == world] for games in played))
        for world in sorted({game.world for game in first.played})
    }
    return Comparison(
        a=first.name,
        b=second.name,
        tasks=len(gains),
        solve_rate=overall.get("solve_rate"),
        reward=overall["reward"],
        metrics=_each_paired(*map(metrics_by_task, played)),
        won=[task for task in ranked if gains[task] > 0],
        lost=[task for task in ranked if gains[task] < 0],
        notes=list(_notes(first, second, len(gains))),
        worlds={world: its for world, its in by_world.items() if its and len(by_world) > 1},
        mishaps={key: pair for key, pair in mishaps.items() if pair.a or pair.b},
        is_one_run=b is None,
        has_same_tasks=_have_same_tasks(first.as_played, second.as_played),
    )


def _side(folder: Path) -> _Side:
    if summaries.holds_a_run(folder):
        return _of_run(folder, "after")
    stored = summaries.read_evaluation(folder, "Give a run's folder, or the `--output` of an `eval`.")
    identity, caveats = summaries.identity_in(stored), []
    if mixed := stored["mixed"]:
        caveats.append(f"was resumed in spite of changes: {listed(mixed)}.")
    if not (folder / summaries.SUMMARY).exists():
        caveats.append("has not finished, so it lacks its slowest rollouts. The same `eval` command plays the rest.")
    name, split = f"{folder} ({identity.settings['policy']})", identity.settings["split"]
    return _Side(name, split, identity, identity, read_traces(folder / summaries.TRACES), caveats)


def _before_and_after(folder: Path) -> tuple[_Side, _Side]:
    if not summaries.holds_a_run(folder):
        raise SetupError(f"{folder} holds no run, so it has no before and after. Give a run's folder, or two folders.")
    return _of_run(folder, "before"), _of_run(folder, "after")


def _of_run(folder: Path, name: str) -> _Side:
    summary = summaries.read_summary(folder)
    if name not in summary:
        raise SetupError(
            f"The run in {folder} has not played its evaluation {name} GRPO. Give the same `train` command again to "
            "finish it, or measure a checkpoint with `eval SOURCE --model CHECKPOINT --output DIR`."
        )
    identity, split = summaries.identity_in(summary), summary.get("eval_split", "eval")
    trained = summary["training_splits"]
    worlds = {world: _evaluated_parts(parts, trained.get(world, "train")) for world, parts in identity.worlds.items()}
    as_played = Identity(_sampling(identity.settings) | as_trained(folder), worlds=worlds, release=identity.release)
    return _Side(f"{folder} ({name} GRPO)", split, identity, as_played, read_games(folder, name), [])


def _sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings for playing, as an evaluation spells them. TRL has `None` for one that is off."""
    usual = asdict(SamplingSettings(max_completion_length=0))
    return {name: usual[name] if settings[name] is None else settings[name] for name in usual if name in settings}


def _evaluated_parts(parts: Mapping[str, str], trained: str) -> dict[str, str]:
    """A run's world without its dataset, and with only the split that its evaluations play."""
    held_out = (name for name in HELD_OUT_SPLITS if name != trained and f"the number of {name} tasks" in parts)
    played = f" {next(held_out, trained)} tasks"
    others = {name for name in parts if name.endswith(" tasks") and not name.endswith(played)}
    return {name: part for name, part in parts.items() if name not in {*others, "the dataset"}}


def _have_same_tasks(a: Identity, b: Identity) -> bool:
    """An earlier release's digests cannot be compared, and a note says so."""

    def tasks(parts: Mapping[str, str]) -> set[str]:
        return {part for name, part in parts.items() if name.endswith(" tasks")}

    shared = a.worlds.keys() & b.worlds.keys() if a.release and b.release else ()
    return all(tasks(a.worlds[world]) == tasks(b.worlds[world]) for world in shared)


def _gains(a: Mapping[str, list[float]], b: Mapping[str, list[float]]) -> dict[str, float]:
    return {task: fmean(b[task]) - fmean(a[task]) for task in sorted(a.keys() & b.keys())}


def _solves(a: Sequence[Played], b: Sequence[Played]) -> list[dict[str, list[float]]]:
    """A task has a solve rate if it has one on either side, since a weak model may never reach a game's verdict."""
    tasks = solves_by_task(a).keys() | solves_by_task(b).keys()
    return [by_task((game for game in side if game.task_id in tasks), solve_of) for side in (a, b)]


def _main_figures(a: Sequence[Played], b: Sequence[Played]) -> dict[str, Paired]:
    sides = zip(_solves(a, b), map(rewards_by_task, (a, b)), strict=True)
    return _each_paired(*({"solve_rate": solves, "reward": rewards} for solves, rewards in sides))


def _each_paired(
    a: Mapping[str, Mapping[str, list[float]]], b: Mapping[str, Mapping[str, list[float]]]
) -> dict[str, Paired]:
    """Each figure that both have for some task."""
    return {name: paired(a[name], b[name]) for name in a if not a[name].keys().isdisjoint(b.get(name, ()))}


def _notes(a: _Side, b: _Side, shared: int) -> Iterator[str]:
    are_runs = "policy" not in a.identity.settings | b.identity.settings
    if changed := a.identity.changes(b.identity) if are_runs else a.as_played.changes(b.as_played):
        yield f"From A to B: {listed(changed)}."
    for name, side in zip("AB", (a, b), strict=True):
        tasks, unscored = len({each.task_id for each in side.played}), sum(bool(each.fault) for each in side.played)
        if tasks > shared or unscored:
            yield f"Left out of {name}: {tasks - shared:,} of {tasks:,} tasks, and {unscored:,} unscored rollouts."
        yield from (f"{name} {caveat}" for caveat in side.caveats)
        if not side.identity.release:
            yield f"{name} is from an earlier release, so a change in its world's source or tasks may not show."
