"""The files that say what a folder holds: a run's `summary.json`, and an evaluation's `eval.json`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agentenv_trl.core.disk import writing
from agentenv_trl.core.errors import SetupError
from agentenv_trl.runs import migrations
from agentenv_trl.runs.identity import Identity
from agentenv_trl.runs.migrations import Stored
from agentenv_trl.runs.trace_reader import read_traces, trace_files

SUMMARY, EVALUATION, TRACES = "summary.json", "eval.json", "traces"
FIGURES_VERSION = 1
"""The version of an evaluation's own `summary.json`, and of a comparison's JSON."""
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def holds_a_run(folder: Path) -> bool:
    """An evaluation has a `summary.json` too, and so may a model that another program wrote."""
    try:
        stored = json.loads((folder / SUMMARY).read_bytes())
        return "version" in stored and "model_name_or_path" in stored["settings"]
    except UNREADABLE:
        return False


def read_summary(folder: Path) -> Stored:
    """A run's summary, which is empty if the folder has none."""

    def traced_worlds() -> list[str]:
        traces = read_traces(folder) if trace_files(folder) else ()
        return sorted({trace.world for trace in traces if trace.step is not None})

    if not (path := folder / SUMMARY).exists():
        return {}
    try:
        return migrations.run_summary(json.loads(path.read_bytes()), path, traced_worlds)
    except SetupError:
        raise
    except UNREADABLE:
        raise SetupError(f"{path} is not the summary of a run. Choose another --output_dir.") from None


def write_summary(folder: Path, summary: Stored) -> None:
    write_json(folder / SUMMARY, {"version": migrations.RUN_VERSION, **summary})


def read_evaluation(folder: Path, fix: str) -> Stored:
    try:
        return migrations.evaluation(json.loads((folder / EVALUATION).read_bytes()), folder / EVALUATION)
    except SetupError:
        raise
    except UNREADABLE:
        raise SetupError(f"{folder} is not an evaluation's folder: it has no readable {EVALUATION}. {fix}") from None


def write_evaluation(folder: Path, evaluation: Stored) -> None:
    write_json(folder / EVALUATION, {"version": migrations.EVALUATION_VERSION, **evaluation})


def identity_in(stored: Stored) -> Identity:
    return Identity(stored["settings"], **stored["made_from"])


def as_stored(identity: Identity) -> Stored:
    made_from = asdict(identity)
    return {"settings": made_from.pop("settings"), "made_from": made_from}


def write_json(path: Path, content: Any) -> None:
    """A reader never finds half a file."""
    draft = path.with_name(f".{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        draft.replace(path)
