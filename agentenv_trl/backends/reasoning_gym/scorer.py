"""Runs reasoning-gym's scorers in workers.

Some scorers run the model's answer as Python. In the trainer's process, `99**98**97` would hold the interpreter for
ever.
"""

import functools
import pickle
from typing import Any

from agentenv_trl.workers.calls import FunctionWorkers

BATCH = 200
SECONDS = 10

workers = FunctionWorkers()


@functools.lru_cache(16)
def batch_of(dataset: bytes, number: int) -> Any:
    """`dataset` is a name and a config, pickled. Some datasets make all their puzzles at once, so each is small."""
    from reasoning_gym.factory import create_dataset

    name, config = pickle.loads(dataset)
    return create_dataset(name, **config | {"seed": (config.get("seed") or 0) + number * BATCH, "size": BATCH})


def score_apart(dataset: bytes, answer: str, row: dict[str, Any]) -> float:
    return workers.call(functools.partial(_score, dataset, answer, row), SECONDS)


def _score(dataset: bytes, answer: str, row: dict[str, Any]) -> float:
    scorer = batch_of(dataset, 0).score_answer
    try:
        reward = float(scorer(answer, row))
    except BaseException:  # Some scorers raise on an answer of the wrong form, which is simply a wrong answer.
        return 0.0
    return reward if 0 <= reward <= 1 else float(reward > 1)
