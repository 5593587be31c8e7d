"""Which of a model's games a warm start learns from: the best ones, and only those of the run's training tasks."""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.inspect.training_data import demonstration
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.digests import TaskDigests
from agentenv_trl.runs.stats import grouped, is_flat
from agentenv_trl.runs.trace_reader import Trace, read_traces, trace_files
from agentenv_trl.runs.trace_writer import TEACHER_GAMES
from agentenv_trl.runs.user_code import digest
from agentenv_trl.trl.warm_start import Demonstration, training_tasks


class TrainingTasks:
    """A run's training tasks, less any that equals one of another split. Each has the key that its traces hold."""

    def __init__(self, env: AgentEnv, streamed: int, seed: int) -> None:
        """Of a stream, the first `streamed` tasks count."""
        self.env, digests = env, TaskDigests()

        def keys(suite: Suite, task: Task) -> tuple[str, str]:
            """The second is of the prompt, which is all that an earlier release's traces say of a task."""
            return digests(suite.backend.problem(task)), _prompt_key(task.messages)

        tasks = ((suite, task) for suite in env.suites for task in suite.tasks.values())
        held_out = {key for suite, task in tasks if task.split != suite.settings.split for key in keys(suite, task)}
        rows, tables = training_tasks(env, streamed), set(filter(_is_plain_table, env.suites))
        random.Random(seed).shuffle(rows)
        self._rows: list[tuple[Suite, Task, str]] = []
        self._suites: dict[str, dict[str, Suite]] = {}
        for suite, task in rows:
            key, prompt = keys(suite, task)
            # In a table, a held-out question is given away whatever the row's other columns hold.
            if (prompt if suite in tables else key) not in held_out:
                self._rows.append((suite, task, key))
                for each in {key, prompt} - held_out:  # A prompt that a held-out task shares could stand for either.
                    self._suites.setdefault(each, {})[suite.name] = suite

    def __iter__(self) -> Iterator[tuple[Suite, Task, str]]:
        return iter(self._rows)

    def suite_of(self, trace: Trace) -> Suite | None:
        """The world in which this game's task is trained on, if there is one."""
        suites = self._suites.get(trace.task_digest or _prompt_key(trace.transcript().prompt), {})
        return suites.get(trace.world) or next(iter(suites.values()), None)


def _is_plain_table(suite: Suite) -> bool:
    """Under any runner. A table with a simulated user may leave the question to that user."""
    definition = suite.backend.definition()
    return "rewards" in definition and definition.get("user") is None


def _prompt_key(messages: Messages) -> str:
    return digest([(message["role"], message["content"]) for message in messages])


def read_games(folder: str) -> list[Trace]:
    """Every trace below the folder, those of a run's teacher included."""
    folders = [each for each in (Path(folder), *Path(folder).rglob(TEACHER_GAMES)) if trace_files(each)]
    return [trace for each in folders or [Path(folder)] for trace in read_traces(each, superseded=True)]


def is_played_out(trace: Trace) -> bool:
    """A fault or a crash says nothing of how well the task can be played, and its cause may be mended by now."""
    return trace.fault is None and trace.crash is None


def best_games(traces: Sequence[Trace], tasks: TrainingTasks, say: Callable[[str], None]) -> list[Demonstration]:
    """The games that were solved or, in a world where none was, those that earned more than the mean."""
    by_suite = grouped(traces, tasks.suite_of)
    if strangers := by_suite.pop(None, []):
        say(f"{len(strangers):,} of {len(traces):,} stored games are left out: this run does not train on their tasks.")
    if not by_suite:
        raise SetupError(
            "No stored game is of one of this run's training tasks. Tasks are compared by their prompts, data and "
            "seeds, so give --warm_start_traces games of these very tasks, such as from "
            "`eval --split train --output FOLDER`."
        )
    games: dict[str, Demonstration] = {}
    for suite in tasks.env.suites:
        scored = [trace for trace in by_suite.get(suite, ()) if is_played_out(trace)]
        if best := [trace for trace in scored if trace.solved]:
            say(f"{suite.name}: {len(best):,} of {len(scored):,} games were won, and the warm start learns from those.")
        elif is_flat(trace.reward for trace in scored) is False:
            mean = fmean(trace.reward or 0 for trace in scored)
            best = [trace for trace in scored if (trace.reward or 0) > mean]
            say(
                f"{suite.name}: none of {len(scored):,} games was won, so the warm start learns from the "
                f"{len(best):,} that earned more than their mean of {mean:g}."
            )
        else:
            say(f"{suite.name}: none of {len(scored):,} games was won, and none earned more than another.")
        for game in filter(None, map(demonstration, best)):
            game["is_agents"], game["old_result_chars"] = suite.is_agent, suite.settings.old_result_chars
            games[json.dumps(game)] = game
    if not games:
        raise SetupError(_why_nothing([trace for its in by_suite.values() for trace in its]))
    # Games are stored as they end, and that order must not change what a seed gives.
    ordered = [games[key] for key in sorted(games)]
    return random.Random(0).sample(ordered, len(ordered))


def _why_nothing(traces: Sequence[Trace]) -> str:
    if not any(map(is_played_out, traces)):
        last = max(traces, key=lambda trace: trace.time)
        told = last.transcript()
        error = told.reason.strip().rpartition("\n")[2]  # A crash's reason is its traceback.
        cause = printable(told.fault_message or error or str(last.fault or last.crash))
        return f"No game for the warm start was scored: {cause}\nMend that, and give the same command again."
    kept = sorted({str(trace.path.parent) for trace in traces if trace.path.parent.parent.name == TEACHER_GAMES})
    anew = f" These games are kept, so to have the same teacher play anew, delete {' and '.join(kept)}." if kept else ""
    endings = ", ".join(f"{name} {count:,}" for name, count in Counter(each.ending for each in traces).most_common())
    return (
        f"The teacher won no whole game of {len(traces):,}, so the warm start has nothing to learn from. The games "
        f"ended so: {endings}. To read them, run `agentenv-trl report {traces[-1].path.parent}`.\n"
        "Choose a stronger --teacher, raise --max_completion_length if they ran out of tokens, or check that a right "
        f"answer counts as solved.{anew} --warm_start_steps 0 goes on without a warm start."
    )
