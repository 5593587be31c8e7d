"""Writes episodes as JSON Lines, a file for each rank.

`datasets` takes a column's type from the first rows that it sees, and fails on a later row that differs. So no value
is ever null, and whatever has a shape of its own (messages, arguments, metrics) is stored as JSON text.
"""

import contextlib
import csv
import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from agentenv_trl.chat.messages import data_url, is_image, with_blocks
from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import logger
from agentenv_trl.core.failures import Fault
from agentenv_trl.rollout.results import EpisodeRecord
from agentenv_trl.runs import migrations
from agentenv_trl.runs.digests import TaskDigests

FILES = "episodes-rank*.jsonl"
STEPS_FILE = "steps.csv"
TEACHER_GAMES = "teacher_games"
"""The folder in which a run keeps the traces of its teacher."""
STEP_PHASES = ("generation", "waiting", "learning")
TEACHER_KL = "teacher_kl"
NO_STEP = -1
IMAGE_SIDE = 512
"""A larger image is scaled down to this many pixels a side."""
PHASES_OF_WAITING = ("queue", "reset", "tools", "score")

_STEP_COLUMNS = ["version", "step", *STEP_PHASES, TEACHER_KL]
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_NO_FAULT = Fault("", "")
_BLOCK = 1 << 16
_writing = threading.Lock()


class TraceWriter:
    """Appends each episode with one write, so a kill loses no earlier one. It never raises: a reward comes first."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self.lost = 0
        """Episodes that could not be written."""
        self.run = new_id()
        """The run of the episodes that name none."""
        self._first_row: dict[str, Any] | None = None
        self._digests = TaskDigests()

    def __call__(self, record: EpisodeRecord) -> None:
        rank = _rank()
        try:
            if self._first_row is None:
                self._first_row = _first_row(self.folder)
            row = _row(record, record.run or self.run, rank)
            row["task_digest"] = self._digests(record.problem or record.outcome.task)
            row = migrations.trace_like(row, self._first_row)
            # Arrow refuses a lone surrogate, which a model can spell in JSON.
            line = (_as_json(row) + "\n").encode(errors="replace")
            with _writing:
                _append(self.folder / FILES.replace("*", str(rank)), line)
        except Exception as error:
            self.lost += 1
            if self.lost.bit_count() == 1:
                logger.error(
                    "Could not write a trace to %s (%d lost so far): %s. Rewards are not affected. "
                    "Free some space, or give `trace_dir` a folder that can be written to.",
                    *(self.folder, self.lost, error),
                )

    def write_step(self, step: int, figures: Mapping[str, float]) -> None:
        """Add a training step's figures. They go into a CSV file, which a search for the traces' JSON does not find."""
        path, values = self.folder / STEPS_FILE, [_us(figures[name]) for name in STEP_PHASES]
        # A full disk is reported by the episodes, which are written to the same folder.
        with contextlib.suppress(OSError):
            if _has_todays_columns(path):
                with open(path, "a", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerow([migrations.STEPS_VERSION, step, *values, figures.get(TEACHER_KL, "")])


def _has_todays_columns(path: Path) -> bool:
    """Begin the file or migrate it, in one move that a kill cannot tear. One of an unknown form is left as it is."""
    with open(path, "a+", encoding="utf-8", errors="replace") as file:
        file.seek(0)
        if (header := file.readline()).rstrip().split(",") == _STEP_COLUMNS:
            return True
        lines = migrations.steps((header + file.read()).splitlines(), _STEP_COLUMNS)
    if lines is not None:
        partial = path.with_name(f".{path.name}.{new_id()}")
        try:
            partial.write_text("".join(f"{line}\r\n" for line in lines), encoding="utf-8", newline="")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return lines is not None


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def _first_row(folder: Path) -> dict[str, Any]:
    for path in folder.glob(FILES):
        with contextlib.suppress(ValueError, TypeError), path.open("rb") as file:
            return dict(json.loads(file.readline()))
    return {}


def _rank() -> int:
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _row(record: EpisodeRecord, run: str, rank: int) -> dict[str, Any]:
    outcome = record.outcome
    fault = outcome.fault or _NO_FAULT
    seconds = {name: outcome.seconds.get(name, 0) for name in PHASES_OF_WAITING} | {"waited": record.waited or 0}
    calls = [
        {"name": c.name, "arguments": c.arguments, "result": c.result, "mistake": c.mistake, "seconds": _us(c.seconds)}
        | ({"reward": c.reward} if c.reward else {})
        for c in outcome.calls
    ]
    return {
        "version": migrations.TRACES_VERSION,
        "run": run,
        "attempt": record.attempt,
        "rank": rank,
        "time": _us(time.time()),
        "phase": record.phase,
        "step": NO_STEP if record.step is None else record.step,
        "group": record.group or "",
        "world": record.world,
        "task_id": record.task_id,
        "split": outcome.task.split,
        "ending": outcome.ending.value,
        "has_reward": outcome.reward is not None,
        "reward": float(outcome.reward or 0),
        "has_solved": outcome.solved is not None,
        "solved": bool(outcome.solved),
        "fault": fault.cause,
        "fault_tool": fault.tool or "",
        "fault_message": fault.message,
        "fault_traceback": fault.traceback,
        "turns_left_open": outcome.turns_left_open,
        "seconds": {name: _us(value) for name, value in seconds.items()},
        "metrics": _as_json(dict(outcome.metrics)),
        "calls": _as_json(calls),
        "prompt": _messages_as_json(outcome.prompt if record.prompt is None else record.prompt),
        "completion": _messages_as_json(outcome.completion if record.completion is None else record.completion),
        "tools": _as_json(list(record.tools)),
        "reason": outcome.reason,
        "crash": outcome.crash.cause if outcome.crash else "",
        "rollout": migrations.NO_ROLLOUT if record.rollout is None else record.rollout,
    }


def _us(seconds: float) -> float:
    return round(float(seconds), 6)


def _messages_as_json(messages: Messages) -> str:
    def stored(block: Any) -> Any:
        has_image = is_image(block) and hasattr(block.get("image"), "thumbnail")
        return {"type": "image", "url": data_url(block["image"], IMAGE_SIDE)} if has_image else block

    return _as_json(
        [
            each | {"content": list(map(stored, each["content"]))} if isinstance(each.get("content"), list) else each
            for each in with_blocks(messages)
        ]
    )


def _as_json(value: Any) -> str:
    """An object in a call made by hand is stored as its `repr`."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr, skipkeys=True)


def _append(path: Path, line: bytes) -> None:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        _lock(file)
        size = _drop_torn_line(file)
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(size)
            if not size:  # `datasets` cannot start from an empty file.
                path.unlink()
            raise


def _lock(file: BinaryIO) -> None:
    """Processes of one rank share a file, and none may take another's unfinished line for a torn one."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)


def _drop_torn_line(file: BinaryIO) -> int:
    """Cut what a killed writer left after the last whole line, and return the size."""
    size = end = file.seek(0, os.SEEK_END)
    block = 1
    while end:
        start = file.seek(max(0, end - block))
        newline = file.read(end - start).rfind(b"\n")
        end, block = start + newline + 1, _BLOCK
        if newline >= 0:
            break
    if end == size:
        return size
    file.seek(end)
    return file.truncate(end) if is_torn(file.read()) else size + file.write(b"\n")


def is_torn(line: bytes) -> bool:
    """Whether a line is still being written, or was cut by a kill. An editor may only have dropped its newline."""
    if not line.endswith(b"\n"):
        try:
            json.loads(line)
        except (ValueError, RecursionError):
            return True
    return False
