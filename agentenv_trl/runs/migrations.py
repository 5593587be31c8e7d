"""Turns what earlier releases stored into today's form, so that no other module has to know an older one."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError

TRACES_VERSION = 3
RUN_VERSION = EVALUATION_VERSION = STEPS_VERSION = 2
AS_TRAINED_VERSION = GAMES_VERSION = 1
NO_ROLLOUT = -1
_WITHOUT_A_TEACHER = {"teacher": None, "warm_start_traces": None, "world_weight": 1.0}

Stored = dict[str, Any]


def _is_current(stored: Stored, current: int, path: Path) -> bool:
    if (version := stored["version"]) not in range(1, current + 1):
        raise SetupError(
            f"{path} is of version {version!r:.20}, and this release of agentenv_trl reads up to version {current}. "
            "Upgrade it from a newer checkout."
        )
    return bool(version == current)


def run_summary(stored: Stored, path: Path, traced_worlds: Callable[[], Iterable[str]]) -> Stored:
    """A run's `summary.json`."""
    # A setting that a summary lacks matches any value, so a teacher would otherwise join an older run unnoticed.
    stored = stored | {"settings": _WITHOUT_A_TEACHER | stored.get("settings", {})}
    if not _is_current(stored, RUN_VERSION, path):
        stored = _first_run_summary(stored, traced_worlds)
    # Before the splits had a key of their own, they were only in these words.
    worlds = stored.get("made_from", {}).get("worlds", {})
    datasets = {world: parts.get("the dataset", "") for world, parts in worlds.items()}
    splits = {world: dataset.partition(" rows of ")[2] or "train" for world, dataset in datasets.items()}
    return {"training_splits": splits} | stored


def _first_run_summary(stored: Stored, traced_worlds: Callable[[], Iterable[str]]) -> Stored:
    """The first release named the worlds only in the traces, and kept no intervals."""
    no_intervals = {"intervals": dict.fromkeys(("solve_rate", "reward"), (None, None))}
    figures: Stored = {name: no_intervals | stored[name] for name in ("base", "before", "after") if name in stored}
    made_from = stored.get("made_from") or {"worlds": {world: {} for world in traced_worlds()}}
    return {**stored, **figures, "version": RUN_VERSION, "made_from": _made_from(made_from)}


def evaluation(stored: Stored, path: Path) -> Stored:
    """An evaluation's `eval.json`."""
    if _is_current(stored, EVALUATION_VERSION, path):
        return stored
    others = ("version", "worlds", "tasks", "made_from", "mixed")
    settings = {name: value for name, value in stored.items() if name not in others}
    if "temperature" in settings:  # The first release had neither setting.
        settings = {"top_p": 1.0, "repetition_penalty": 1.0} | settings
    made_from = _made_from(stored.get("made_from") or {"worlds": {world: {} for world in stored["worlds"]}})
    for parts in made_from["worlds"].values():
        parts["the set of tasks"] = f"#{stored['tasks']}"
    return {"settings": settings, "made_from": made_from, "mixed": stored.get("mixed", [])}


def as_trained(stored: Stored, path: Path) -> Stored:
    """A model's `as_trained.json`, which has had one form so far."""
    _is_current(stored, AS_TRAINED_VERSION, path)
    return stored


def games(stored: Stored, path: Path) -> Stored:
    """The results of one of a run's evaluations, which have had one form so far."""
    _is_current(stored, GAMES_VERSION, path)
    return stored


def _made_from(old: Stored) -> Stored:
    """The digests of code and tasks keep their old names, so they are compared only with others of version 1."""
    worlds: dict[str, dict[str, str]] = {world: {} for world in old["worlds"]}
    for world, parts in old["worlds"].items():
        for name, value in parts.items():
            worlds[world][name] = value.removeprefix("~")
            if name.startswith("the set of "):
                worlds[world][name.replace("set", "number", 1)] = value.partition(" ")[0]
    return {"weights": old.get("weights"), "worlds": worlds, "release": None}


def trace(row: Stored, path: Path) -> Stored:
    if _is_current(row, TRACES_VERSION, path):
        return row
    crash = row.get("crash") or "unknown" * (row["ending"] == "crashed")
    added = {"attempt": "", "reason": "", "has_solved": True, "task_digest": "", "rollout": NO_ROLLOUT}
    return {**added, **row, "crash": crash}


def trace_like(row: Stored, first: Stored) -> Stored:
    """A row in the form of its folder's `first` one, since `datasets` cannot load rows with different columns."""
    if first.get("version") not in range(1, TRACES_VERSION + 1):
        return row
    alike = {name: row[name] for name in first if name in row} | {"version": first["version"]}
    return alike | {"run": row["attempt"] or row["run"]} if first["version"] == 1 else alike


def steps(lines: list[str], columns: list[str]) -> list[str] | None:
    """The lines of an empty or a version 1 `steps.csv` with today's `columns`, or `None` for any other file."""
    if lines and lines[0] != "version,step,generation,waiting,learning":
        return None
    return [",".join(columns), *(f"{STEPS_VERSION},{line.partition(',')[2]}," for line in lines[1:])]


def attempts(traces: list[Any]) -> list[tuple[str, list[Any]]]:
    """The run and the traces of each attempt, among those of a folder that have a step and name no attempt.

    Version 1 named none. Neither do TRL's own trainers, which tell an environment nothing.
    """
    found: list[tuple[str, list[Any]]] = []
    for stretch in _stretches(trace for trace in traces if trace.path == traces[0].path):
        found.append((_run_of(stretch, found), stretch))
    # Every rank plays every step, so another rank's trace joins the first rank's that ended nearest to it.
    same_step = defaultdict(list)
    for _, stretch in found:
        for trace in stretch:
            same_step[trace.phase, trace.step].append((trace.time, stretch))
    anywhere = [(stretch[-1].time, stretch) for _, stretch in found]
    for trace in (trace for trace in traces if trace.path != traces[0].path):
        min(same_step[trace.phase, trace.step] or anywhere, key=lambda each: abs(each[0] - trace.time))[1].append(trace)
    return found


def _stretches(traces: Iterable[Any]) -> list[list[Any]]:
    """The episodes of each writer, cut where its step goes back. Several writers may take turns in a file."""
    stretches: list[list[Any]] = []
    current: dict[str, list[Any]] = {}
    steps: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for trace in traces:
        stretch = current.get(trace.run)
        if stretch is None or (trace.group is not None and trace.step < steps[trace.run].get(trace.phase, 0)):
            trained = steps.pop(trace.run, {}).get("train", 0)
            moved: list[Any] = []
            # The next run may have begun with an evaluation, although the last one had none.
            while stretch and stretch[-1].phase != "train" and stretch[-1].step <= trace.step < trained:
                moved.insert(0, stretch.pop())
            stretches.append(stretch := moved)
            current[trace.run] = stretch
        stretch.append(trace)
        steps[trace.run][trace.phase] = trace.step
    return stretches


def _run_of(stretch: list[Any], earlier: list[tuple[str, list[Any]]]) -> str:
    """A stretch that starts at step 0 is a new run. A later start resumes the last run that got so far."""
    start = next((trace.step for trace in stretch if trace.phase == "train"), stretch[-1].step)
    worlds, played = {trace.world for trace in stretch}, {(trace.phase, trace.step) for trace in stretch}
    related: list[tuple[str, list[Any]]] = [
        (run, its) for run, its in reversed(earlier) if any(trace.world in worlds for trace in its)
    ]
    if related and start:
        return next((run for run, its in related if any(trace.step >= start - 1 for trace in its)), related[0][0])
    if related and not any(each.phase == "train" or each.step or (each.phase, 0) in played for each in related[0][1]):
        return related[0][0]  # A notebook may evaluate in one cell, and train in the next.
    return f"#{len(earlier)}"
