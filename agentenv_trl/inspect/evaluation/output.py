"""An evaluation's folder. Its traces are its progress, and `eval.json` says what may add to them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.inspect.records import Trace, read_traces, trace_files
from agentenv_trl.inspect.sources import spelled, task_content
from agentenv_trl.rollout.source import Source

VERSION = 1
SETTINGS, SUMMARY, TRACES = "eval.json", "summary.json", "traces"
# The first release did not record these settings, and always played with these values.
_ADDED_LATER = {"top_p": 1.0, "repetition_penalty": 1.0}


def digest(tasks: Mapping[str, tuple[Source, Task]]) -> str:
    hashed = hashlib.sha256()
    for task_id in sorted(tasks):
        source, task = tasks[task_id]
        row = source.backend.row(task)  # a wrapped class keeps its data here
        hashed.update(ascii((task_id, task.seed, task_content(task), spelled(row))).encode())
    return hashed.hexdigest()[:16]


def resume(folder: Path, settings: dict[str, Any]) -> list[Trace]:
    """Claim the folder for these settings, and return what was played under them already."""
    settings = json.loads(json.dumps({"version": VERSION, **settings}, default=repr))
    traces = read_traces(folder / TRACES) if trace_files(folder / TRACES) else []
    if traces:
        _check_same(folder, settings)
    try:
        (folder / TRACES).mkdir(parents=True, exist_ok=True)
        write_json(folder / SETTINGS, settings)
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error}. Choose another `output`.") from error
    return traces


def _check_same(folder: Path, settings: dict[str, Any]) -> None:
    try:
        earlier = _ADDED_LATER | dict(json.loads((folder / SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise SetupError(f"{folder} holds traces that are not an evaluation's. Choose another `output`.") from None
    changes = [
        f"{name} was {earlier.get(name)!r}, now {now!r}" for name, now in settings.items() if earlier.get(name) != now
    ]
    if changes:
        raise SetupError(
            f"{folder} holds another evaluation: {'; '.join(changes)}. "
            "Choose another `output`, or use the same settings to resume it."
        )


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)
