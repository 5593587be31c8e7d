"""reasoning-gym's generated puzzles, as rows and a reward function for `AgentEnv.from_dataset`."""

import functools
import pickle
import re
from collections.abc import Mapping
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.extras import require
from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.kit.graders.answers import FinalAnswer, Form
from agentenv_trl.workers.calls import FunctionWorkers

SYSTEM_PROMPT = "Work the problem out. Then give only your final answer between <answer> and </answer>."
BATCH = 200
SECONDS = 10
_HELD_OUT_FROM = BATCH * 10**7
_NAN = re.compile(r"(?i)\bnan\b")

workers = FunctionWorkers()


class Puzzles:
    """A puzzle is drawn from the seed plus its index, so the held-out ones start where training never gets."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        require("reasoning_gym", "reasoning-gym")
        from reasoning_gym.factory import DATASETS

        if name not in DATASETS:
            raise SetupError(f"reasoning-gym has no dataset {name!r}.{did_you_mean(name, DATASETS)}")
        self._dataset = pickle.dumps((name, dict(config)))
        try:
            batch_of(self._dataset, 0)
        except (TypeError, AssertionError, ValueError) as error:
            raise SetupError(f"reasoning-gym refuses this `config` for {name}: {error}") from None
        workers.prepare()

    def row(self, index: int) -> Any:
        return batch_of(self._dataset, index // BATCH)[index % BATCH]

    def held_out(self) -> list[Any]:
        return [self.row(_HELD_OUT_FROM + index) for index in range(BATCH)]

    def score(self, reply: str, row: dict[str, Any]) -> float:
        _, tag, rest = reply.rpartition("<answer>")
        final = FinalAnswer.of(reply)
        answer = (
            rest.partition("</answer>")[0] if tag else final.text if final.form is Form.ENCLOSED else reply
        ).strip()
        # NaN is never further from the right number than a tolerance, so some scorers would pay for it in full.
        if _NAN.search(answer) and not _NAN.search(str(row["answer"])):
            return 0.0
        return workers.call(functools.partial(_score, self._dataset, answer, row), SECONDS)


@functools.lru_cache(16)
def batch_of(dataset: bytes, number: int) -> Any:
    """`dataset` is a name and a config, pickled. Some datasets make all their puzzles at once, so each is small."""
    from reasoning_gym.factory import create_dataset

    name, config = pickle.loads(dataset)
    return create_dataset(name, **config | {"seed": (config.get("seed") or 0) + number * BATCH, "size": BATCH})


def _score(dataset: bytes, answer: str, row: dict[str, Any]) -> float:
    scorer = batch_of(dataset, 0).score_answer
    try:
        reward = float(scorer(answer, row))
    except BaseException:  # Some scorers raise on an answer of the wrong form, which is simply a wrong answer.
        return 0.0
    return reward if 0 <= reward <= 1 else float(reward > 1)
