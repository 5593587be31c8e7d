"""Chooses the games that a run is evaluated on."""

import itertools
import random
from typing import Any

from datasets import concatenate_datasets

from agentenv_trl.env import AgentEnv
from agentenv_trl.rollout.source import Source
from agentenv_trl.tasks.rows import HELD_OUT_SPLITS


def held_out_split(source: Source) -> str | None:
    splits = {task.split for task in source.tasks.values()} - {source.settings.split}
    return next((split for split in HELD_OUT_SPLITS if split in splits), None)


def evaluation_rows(env: AgentEnv, games: int) -> Any:
    """The same games each time, shared equally among the worlds of a mix."""
    splits = {source: held_out_split(source) or source.settings.split for source in env.sources}
    rows = concatenate_datasets([env.dataset_for(split) for split in dict.fromkeys(splits.values())])
    by_world: dict[Source, list[int]] = {}
    for index, (source, task) in enumerate(map(env.find, rows["task_id"])):
        if task.split == splits[source]:
            by_world.setdefault(source, []).append(index)
    cycles = [itertools.cycle(random.Random(0).sample(indices, len(indices))) for indices in by_world.values()]
    return rows.select([next(cycles[game % len(cycles)]) for game in range(games)])
