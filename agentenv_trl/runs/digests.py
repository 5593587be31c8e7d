"""Digests of tasks and files, which are alike in every process and wherever a project lies."""

import hashlib
import json
import os
import re
from pathlib import Path

from agentenv_trl.core.task import Task
from agentenv_trl.runs.user_code import digest

_TASK_DEFAULTS = {name: each.get_default(call_default_factory=True) for name, each in Task.model_fields.items()}


class TaskDigests:
    """Knows a task by what it is, whatever its id and its split. Its files count by their content, so they may move."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}

    def __call__(self, problem: Task) -> str:
        """The key of a task's games. `problem` is what `Backend.problem` makes of the task."""
        return digest([self.content(problem), problem.seed])

    def content(self, task: Task) -> str:
        for path in {file.src for file in task.files if not (file.checksum or file.src in self._files)}:
            self._files[path] = files_digest(path)
        files = [(file.dest or Path(file.src).name, file.checksum or self._files[file.src]) for file in task.files]
        return task_content(task.model_copy(update={"files": files}) if files else task)


def task_content(task: Task) -> str:
    """All that sets a problem apart but its seed."""
    given = {name: value for name, value in vars(task).items() if value != _TASK_DEFAULTS.get(name, ...)}
    return stable_text({name: value for name, value in given.items() if name not in ("id", "split", "seed")})


def stable_text(content: object) -> str:
    """The text is alike in every process."""
    try:
        return json.dumps(content, sort_keys=True, default=_without_addresses)
    except (TypeError, ValueError):  # A config may have keys that JSON cannot hold.
        return _without_addresses(content)


def _without_addresses(value: object) -> str:
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    if hasattr(value, "getbands") and hasattr(value, "tobytes"):  # An image's `repr` leaves out its pixels.
        return hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value.tolist() if hasattr(value, "tolist") else value))


def files_digest(path: str | os.PathLike[str]) -> str:
    """The content of a file, or the names and content of those in a folder."""
    top = Path(path)
    if top.is_dir():
        files = sorted(file for file in top.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        return digest([(file.relative_to(top).as_posix(), files_digest(file)) for file in files])
    try:
        with top.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # The episode that needs the file will say what is wrong with it.
        return ""
