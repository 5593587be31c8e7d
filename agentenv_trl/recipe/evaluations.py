"""A run's evaluations: the games that they play, and the figures that are kept and printed of them."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from datasets import concatenate_datasets

from agentenv_trl.data.files import HELD_OUT_SPLITS
from agentenv_trl.env import AgentEnv
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.stats import Estimate, grouped, mean_estimate, rate_estimate, solvable_worlds
from agentenv_trl.trl.warm_start import tasks_of

_KEPT = ("solve_rate", "reward", "unscored_rate", "malformed_call_rate", "no_call_rate", "out_of_tokens_rate", "world/")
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


def figures(logged: Mapping[str, Any], games: Sequence[Any]) -> dict[str, Any]:
    """The trainer's metrics, and under `intervals` the 95% interval of each that the games' results give."""
    metrics = {key.removeprefix("eval_"): value for key, value in logged.items()}
    kept = {key: value for key, value in metrics.items() if key.startswith(_KEPT) and not key.startswith("rewards")}
    intervals, solvable = {}, solvable_worlds(games)
    for name in kept:
        figure, _, world = name.partition("/")
        its_games = (game for game in games if world in ("", game.world))
        values: Any = [(game.task_id, _values(game, solvable).get(figure)) for game in its_games]
        by_task = grouped((pair for pair in values if pair[1] is not None), lambda pair: pair[0])
        if tasks := [[value for _, value in pairs] for pairs in by_task.values()]:
            kept[name], *intervals[name] = (mean_estimate if figure == "reward" else rate_estimate)(tasks)
    return {"games": len(games), "solve_rate": None, **kept, "intervals": intervals}


def _values(game: Any, solvable: set[str]) -> dict[str, Any]:
    endings = {"malformed_call_rate": game.ending == "malformed", "out_of_tokens_rate": game.ending == "token_budget"}
    solves = {"solve_rate": bool(game.solved)} if game.world in solvable else {}
    always = {"reward": game.reward, "unscored_rate": game.fault is not None}
    return always if game.fault else always | solves | endings | {"crash_rate": game.crash is not None}


def describe(name: str, kept: Mapping[str, Any]) -> str:
    known = {key: ends for key, ends in kept["intervals"].items() if kept.get(key) is not None}
    lines = [f"  {key} {Estimate(kept[key], *ends):.3f}" for key, ends in known.items()]
    return "\n".join([f"{_TITLES.get(name, name)} ({kept['games']} games):", *lines])
