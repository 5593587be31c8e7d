"""A run's evaluations: the games that they play, and the figures that are kept and printed of them."""

import contextlib
import itertools
import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import concatenate_datasets

from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.files import HELD_OUT_SPLITS
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.evaluation.comparison import compare
from agentenv_trl.inspect.figures import NUMBER, SHARE, estimates_table
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.stats import (
    MISHAPS,
    Estimate,
    Played,
    grouped,
    mean_estimate,
    mishaps_by_task,
    rewards_by_task,
    solves_by_task,
)
from agentenv_trl.trl.warm_start import tasks_of

_LABELS = {"solve_rate": "solve rate", "reward": "reward"} | {name: mishap.label for name, mishap in MISHAPS.items()}
_KEPT = (*_LABELS, "no_call_rate", "world/")
_TITLES = {"base": "Before the warm start", "before": "Before GRPO", "after": "After GRPO"}


def held_out_split(suite: Suite) -> str | None:
    splits = {task.split for task in suite.tasks.values()} - {suite.settings.split}
    return next((split for split in HELD_OUT_SPLITS if split in splits), None)


def evaluation_rows(env: AgentEnv, games: int) -> Any:
    """The same games each time, shared equally among the worlds of a mix."""
    splits = {suite: held_out_split(suite) or suite.settings.split for suite in env.suites}
    rows = concatenate_datasets([env.dataset_for(split) for split in dict.fromkeys(splits.values())])
    by_world: dict[Suite, list[int]] = {}
    for index, (suite, task) in enumerate(tasks_of(env, rows)):
        if task.split == splits[suite]:
            by_world.setdefault(suite, []).append(index)
    cycles = [itertools.cycle(random.Random(0).sample(indices, len(indices))) for indices in by_world.values()]
    return rows.select([next(cycles[game % len(cycles)]) for game in range(games)])


def even_batch_size(config: Any, games: int) -> int:
    """Several ranks fill their last batch by playing games again. This size takes as many batches, and fewest games."""
    most = int(config.per_device_eval_batch_size)
    if config.world_size == 1 or config.num_generations_eval != 1:
        return most
    each = math.ceil(games / config.world_size)
    return math.ceil(each / math.ceil(each / most)) if each else most


def figures(logged: Mapping[str, Any], games: Sequence[Played]) -> dict[str, Any]:
    """The trainer's metrics, and under `intervals` the 95% interval of each that the games' results give."""
    metrics = {key.removeprefix("eval_"): value for key, value in logged.items()}
    kept = {key: value for key, value in metrics.items() if key.startswith(_KEPT) and not key.startswith("rewards")}
    worlds = grouped(games, lambda game: game.world)
    values = {"": _by_task(games)} | {world: _by_task(its) for world, its in worlds.items()}
    intervals = {}
    for name in kept:
        figure, _, world = name.partition("/")
        if tasks := values.get(world, {}).get(figure):
            kept[name], *intervals[name] = mean_estimate(list(tasks.values()))
    counts = {"games": len(games), "tasks": len({game.task_id for game in games})}
    return {**counts, "solve_rate": None, **kept, "intervals": intervals}


def _by_task(games: Sequence[Played]) -> dict[str, dict[str, list[float]]]:
    return {"solve_rate": solves_by_task(games), "reward": rewards_by_task(games), **mishaps_by_task(games)}


def describe(name: str, kept: Mapping[str, Any]) -> str:
    """A table of what `figures` kept. A mishap is shown only if it happened."""
    rows = []
    for figure, label in _LABELS.items():
        for key in sorted(key for key in kept["intervals"] if key.partition("/")[0] == figure):
            if kept.get(key) is not None and (kept[key] or figure not in MISHAPS):
                shown = f"  {key.partition('/')[2]}" if "/" in key else label
                rows.append(
                    (shown, Estimate(kept[key], *kept["intervals"][key]), NUMBER if figure == "reward" else SHARE)
                )
    return f"{_heading(_TITLES.get(name, name), kept)}\n{estimates_table(rows)}"


def describe_in_run(name: str, kept: Mapping[str, Any], folder: Path) -> str:
    """As `describe`, but the figures after GRPO stand beside those before it, if the run has both."""
    if name == "after":
        with contextlib.suppress(SetupError):
            return f"{_heading('Before and after GRPO', kept)}\n{compare(folder).table}"
    return describe(name, kept)


def _heading(title: str, kept: Mapping[str, Any]) -> str:
    """The number of tasks explains the intervals' width. An earlier release did not keep it."""
    tasks = f" of {count:,} task{'s' * (count > 1)}" if (count := kept.get("tasks")) else ""
    return f"{title} ({kept['games']:,} games{tasks}):"


def conclusion(folder: Path) -> str:
    """What GRPO did, from the games that the run played both before and after it."""
    try:
        return compare(folder).sentence
    except SetupError as error:  # The model is trained and saved all the same.
        return f"There is no comparison of before and after. {error}"
