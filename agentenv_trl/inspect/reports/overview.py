"""Puts several runs side by side, and finds the settings in which they differ."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.reports.series import Series
from agentenv_trl.runs import summaries
from agentenv_trl.runs.identity import Identity, listed
from agentenv_trl.runs.stats import grouped


def overview(series: Sequence[Series]) -> dict[str, Any] | None:
    """A report of one run has none."""
    runs = dict(sorted(grouped(series, lambda each: each.run).items()))
    if len(runs) < 2:
        return None
    known = {run: identity for run, its in runs.items() if (identity := _identity(its, series))}
    differing = {name for a, b in itertools.permutations(known.values(), 2) for name in a.other_settings(b)}
    return {
        "runs": list(runs),
        "worlds": sorted({each.world for each in series}),
        "places": {(each.world, each.run): index for index, each in enumerate(series)},
        "settings": {name: [_shown(known.get(run), name) for run in runs] for name in sorted(differing)},
        "other_changes": _other_changes(known),
        "unknown": [run for run in runs if run not in known],
    }


def _identity(run: Sequence[Series], everything: Sequence[Series]) -> Identity | None:
    """A folder keeps the settings of its last run alone. Those leave out `max_steps`, since a run may be extended."""
    first = run[0]
    neighbours = (each for each in everything if (each.folder, each.world) == (first.folder, first.world))
    if any(each.run_number > first.run_number for each in neighbours):
        return None
    folder = first.folder.parent if first.folder.name == summaries.TRACES else first.folder
    try:
        if (folder / summaries.EVALUATION).exists():
            return summaries.identity_in(summaries.read_evaluation(folder, ""))
        identity = summaries.identity_in(summaries.read_summary(folder))
    except (SetupError, LookupError, TypeError):  # Traces are worth showing with or without their settings.
        return None
    steps = max((step for each in run for step in each.steps("train")), default=0)
    return replace(identity, settings=identity.settings | {"steps": steps})


def _shown(identity: Identity | None, name: str) -> str:
    if identity is None or name not in identity.settings:
        return "n/a"
    value = identity.settings[name]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _other_changes(known: dict[str, Identity]) -> list[str]:
    """What no setting shows, such as other weights, or a world's source. Each run is compared with the first."""
    if not known:
        return []
    (first, a), *later = known.items()
    notes = []
    for run, b in later:
        shared = {world: parts for world, parts in a.worlds.items() if world in b.worlds}
        others = replace(b, worlds={world: b.worlds[world] for world in shared})
        if changes := replace(a, settings={}, worlds=shared).changes(others):
            notes.append(f"From {first} to {run}: {listed(changes)}.")
    return notes
