"""An evaluation's folder. Its traces are its progress, and `eval.json` says what may add to them."""

import itertools
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.inspect import provenance
from agentenv_trl.runs.records import Trace, read_traces, trace_files

VERSION = 1
SETTINGS, SUMMARY, TRACES = "eval.json", "summary.json", "traces"
# The first release did not record these settings, and always played with these values.
_ADDED_LATER: dict[str, Any] = {"top_p": 1.0, "repetition_penalty": 1.0}


def resume(folder: Path, settings: dict[str, Any], allow_changes: bool) -> tuple[list[Trace], list[str]]:
    """Claim the folder for these settings. Return what was played there already, and what has changed since."""
    settings = json.loads(json.dumps({"version": VERSION, **settings}, default=repr))
    traces = read_traces(folder / TRACES) if trace_files(folder / TRACES) else []
    mixed = []
    if traces or (folder / SUMMARY).exists():  # a training run has a summary too, which must not be overwritten
        earlier = read_settings(folder, "Choose another `output`.")
        changed = changes(earlier, settings) if traces else []
        if provenance.certain(changed) and not allow_changes:
            raise SetupError(
                f"{folder} holds another evaluation: {provenance.listed(changed)}. Choose another `output`. "
                "If none of this affects the figures, resume it with --allow-changes."
            )
        if changed and not allow_changes:
            _set_aside(folder, changed)
            traces = []
        if traces and "made_from" not in earlier:  # Today's record would pass for that of the earlier rollouts.
            del settings["made_from"]
        mixed = list(dict.fromkeys([*earlier.get("mixed", ()), *changed])) if traces else []
    try:
        (folder / TRACES).mkdir(parents=True, exist_ok=True)
        write_json(folder / SETTINGS, settings | {"mixed": mixed})
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error}. Choose another `output`.") from error
    return traces, mixed


def _set_aside(folder: Path, changed: list[str]) -> None:
    """In an archive, the earlier rollouts are neither lost nor found by what reads traces."""
    archive = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}.zip").exists())
    files = trace_files(folder / TRACES)
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as kept:
        for file in (*files, folder / SETTINGS):
            kept.write(file, file.relative_to(folder))
    for file in files:
        file.unlink()
    logger.warning(
        "Playing every rollout again, since %s. The earlier ones are in %s. If such a change cannot affect the "
        "figures, --allow-changes resumes instead.",
        provenance.listed(changed),
        archive,
    )


def read_settings(folder: Path, fix: str) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise SetupError(f"{folder} is not an evaluation's folder: it has no readable {SETTINGS}. {fix}") from None


def changes(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How two evaluations' settings differ. A scripted policy has no sampling settings to compare."""
    earlier, now = _ADDED_LATER | dict(earlier), _ADDED_LATER | dict(now)
    recorded = "made_from" in earlier and "made_from" in now
    skipped = ("made_from", "mixed", *(("worlds", "tasks") if recorded else ()))
    names = [name for name in now if name in earlier and name not in skipped]
    found = [f"{name} was {earlier[name]!r}, now {now[name]!r}" for name in names if earlier[name] != now[name]]
    return found + (provenance.changes(earlier["made_from"], now["made_from"]) if recorded else [])


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)
