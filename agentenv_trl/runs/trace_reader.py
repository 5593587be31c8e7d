"""Reads traces back."""

import contextlib
import csv
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.rollout.results import unscored_cause
from agentenv_trl.runs import migrations
from agentenv_trl.runs.trace_writer import FILES, NO_STEP, STEP_PHASES, STEPS_FILE, TEACHER_GAMES, TEACHER_KL, is_torn


@dataclass(frozen=True, slots=True)
class Transcript:
    prompt: Messages
    completion: Messages
    calls: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    fault_message: str
    fault_traceback: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Trace:
    """One episode. Its text stays on disk until `transcript()`, so a long run fits in memory."""

    run: str
    phase: str
    step: int | None
    group: str | None
    world: str
    task_id: str
    split: str
    ending: str
    reward: float | None
    solved: bool | None
    """It is `None` if the episode is unscored, or if its game did not say."""
    fault: str | None
    """Why the episode is unscored, if it is."""
    fault_tool: str | None
    metrics: dict[str, float]
    seconds: dict[str, float] = field(repr=False)
    timings: tuple[tuple[str, float, bool], ...] = field(repr=False)
    """For each call: the tool, its seconds, and whether it was a mistake."""
    path: Path = field(repr=False)
    offset: int = field(repr=False)
    time: float = field(default=0.0, repr=False)
    run_number: int = 1
    """Which of the folder's training runs of this world it belongs to. A resumed run keeps its number."""
    crash: str | None = None
    """The type of its crash, if it crashed."""
    attempt: str = ""
    """Each start of a run has its own. It is empty outside `AgentGRPOTrainer`."""
    task_digest: str = field(default="", repr=False)
    """It tells its task from any other with that id. It is empty in a folder that an earlier release began."""
    rollout: int | None = field(default=None, repr=False)
    """Its number among its task's rollouts in an evaluation, from 0. An earlier release stored none."""

    @property
    def step_number(self) -> int | None:
        """The step as the console and the checkpoints count it, which is the number to show.

        `step` counts the updates that the model had had. So training step 7 has a `step` of 6, and the evaluation that
        follows it has 7.
        """
        return None if self.step is None else self.step + (self.phase == "train")

    def transcript(self) -> Transcript:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            row = migrations.trace(json.loads(file.readline()), self.path)
        prompt, completion, calls, tools = (json.loads(row[key]) for key in ("prompt", "completion", "calls", "tools"))
        texts = row["fault_message"], row["fault_traceback"], row["reason"]
        return Transcript(prompt, completion, calls, tools, *texts)


def trace_files(folder: str | os.PathLike[str]) -> list[Path]:
    """A teacher's games must not pass for its student's, so they are found only from their own folder."""
    path = Path(folder).absolute()
    if path.is_file():
        return [path]
    return sorted(file for file in path.rglob(FILES) if TEACHER_GAMES not in file.relative_to(path).parts)


def read_traces(folder: str | os.PathLike[str], *, superseded: bool = False) -> list[Trace]:
    """The episodes in one file, or in every trace file below a folder.

    Args:
        superseded: Keep the steps that a resumed run played again. Runs are then not numbered.
    """
    if not (files := trace_files(folder)):
        raise SetupError(
            f"There are no traces below {os.fspath(folder)!r}. Give the folder of an `eval --output`, "
            "or of a run whose AgentEnv had a `trace_dir`."
        )
    if superseded:
        return [trace for path in files for trace in _read(path)]
    return TraceFollower(Path(folder)).read()


class TraceFollower:
    """Reads the traces below a folder again and again while they grow, and parses each episode once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: defaultdict[Path, list[Trace]] = defaultdict(list)

    def read(self) -> list[Trace]:
        """The episodes so far, without those that a resumed run played again. There may be none yet."""
        folders: defaultdict[Path, list[Trace]] = defaultdict(list)
        for path in trace_files(self._folder):
            known = self._known[path]
            known[-1:] = _read(path, known[-1].offset if known else 0)  # Only the start of a line is on record.
            folders[path.parent] += known
        return [trace for ranks in folders.values() for trace in _latest(ranks)]


def read_step_seconds(folder: Path) -> dict[int, list[float]]:
    """For each training step in one folder of traces, the seconds of its `STEP_PHASES`. A later play replaces one."""
    return {step: seconds for step, (seconds, _) in _read_steps(folder).items()}


def read_teacher_kl(folder: Path) -> dict[int, float]:
    """The divergence from the teacher, for each step that had one."""
    return {step: divergence for step, (_, divergence) in _read_steps(folder).items() if divergence is not None}


def _read_steps(folder: Path) -> dict[int, tuple[list[float], float | None]]:
    steps = {}
    with contextlib.suppress(FileNotFoundError), (folder / STEPS_FILE).open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            with contextlib.suppress(ValueError, TypeError):  # A kill can tear the last line.
                divergence = float(row[TEACHER_KL]) if row.get(TEACHER_KL) else None
                steps[int(row["step"])] = [float(row[phase]) for phase in STEP_PHASES], divergence
    return steps


def _read(path: Path, offset: int = 0) -> Iterator[Trace]:
    damaged = 0
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            try:
                trace = _parse(line, path, offset) if line.strip() and not is_torn(line) else None
            except SetupError:
                raise
            except (ValueError, LookupError, TypeError, RecursionError):
                trace, damaged = None, damaged + 1
            if trace is not None:
                yield trace
            offset += len(line)
    if damaged:
        logger.warning("%s: left out %d lines that are not traces.", path, damaged)


def _parse(line: bytes, path: Path, offset: int) -> Trace:
    row = migrations.trace(json.loads(line), path)
    reward = row["reward"] if row["has_reward"] else None
    fault = unscored_cause(row["fault"], reward)
    return Trace(
        run=row["run"],
        phase=row["phase"],
        step=None if row["step"] == NO_STEP else row["step"],
        group=row["group"] or None,
        world=row["world"],
        task_id=row["task_id"],
        split=row["split"],
        ending=row["ending"],
        reward=reward,
        solved=row["solved"] if row["has_solved"] and not fault else None,
        fault=fault,
        fault_tool=row["fault_tool"] or None,
        metrics=json.loads(row["metrics"]),
        seconds=row["seconds"],
        timings=tuple((str(call["name"]), call["seconds"], call["mistake"]) for call in json.loads(row["calls"])),
        path=path,
        offset=offset,
        time=row["time"],
        crash=row["crash"] or None,
        attempt=row["attempt"],
        task_digest=row["task_digest"],
        rollout=None if row["rollout"] == migrations.NO_ROLLOUT else row["rollout"],
    )


def _latest(traces: list[Trace]) -> Iterator[Trace]:
    """Number the runs in the files of one folder, and drop what a resumed run played again."""
    runs: dict[str, list[Trace]] = {}
    for run, attempt in _attempts(traces):
        runs[run] = _still_standing(runs.get(run, []), attempt) + attempt
    counts, numbers = Counter[str](), dict[int, int]()
    for kept in runs.values():
        counts.update({trace.world for trace in kept})
        numbers |= {id(trace): counts[trace.world] for trace in kept}
    # An episode without a step goes with the last run before it in its file.
    last: dict[tuple[Path, str], int] = {}
    for trace in traces:
        if trace.step is None or id(trace) in numbers:
            number = last[trace.path, trace.world] = numbers.get(id(trace)) or last.get((trace.path, trace.world), 1)
            yield _numbered(trace, number)


def _attempts(traces: list[Trace]) -> list[tuple[str, list[Trace]]]:
    """Each attempt's run and traces, in the order of the first rank's file."""
    by_id = defaultdict(list)
    for trace in traces:
        if trace.step is not None:
            by_id[trace.attempt].append(trace)
    attempts = migrations.attempts(by_id.pop("", []))
    # A trainer learns which run it resumes only when it trains, and may have evaluated before that.
    attempts += [(max(its, key=lambda trace: trace.phase == "train").run, its) for its in by_id.values()]
    return sorted(attempts, key=lambda each: (each[1][0].path, each[1][0].offset))


def _still_standing(earlier: list[Trace], attempt: list[Trace]) -> list[Trace]:
    """The evaluation at the checkpoint's own step still holds, since those weights were kept."""
    played = {(trace.phase, trace.step) for trace in attempt}
    start = min((step or 0 for phase, step in played if phase == "train"), default=math.inf)
    return [
        trace
        for trace in earlier
        if (trace.step or 0) < start + (trace.phase != "train") and (trace.phase, trace.step) not in played
    ]


def _numbered(trace: Trace, number: int) -> Trace:
    """TRL's own trainers tell an environment no group, so the rollouts of a task in one of their batches are one."""
    group = f"{trace.run}-{trace.step}" if trace.group is None and trace.step is not None else trace.group
    if number > 1 and trace.step is not None:
        group = f"{number}:{group}"  # Every run counts its groups from the start.
    return trace if (group, number) == (trace.group, 1) else replace(trace, group=group, run_number=number)
