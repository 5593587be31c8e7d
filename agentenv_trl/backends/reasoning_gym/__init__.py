"""reasoning-gym's generated puzzles, as rows and a reward function for `AgentEnv.from_dataset`."""

import pickle
import re
from collections.abc import Mapping
from typing import Any

from agentenv_trl.backends.reasoning_gym.scorer import BATCH, batch_of, score_apart, workers
from agentenv_trl.core.errors import SetupError
from agentenv_trl.extras import require
from agentenv_trl.keywords import did_you_mean
from agentenv_trl.kit.answers import FinalAnswer

SYSTEM_PROMPT = "Work the problem out. Then give only your final answer between <answer> and </answer>."
_HELD_OUT_FROM = BATCH * 10**7
_NAN = re.compile(r"(?i)\bnan\b")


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
        final = FinalAnswer(reply)
        answer = (rest.partition("</answer>")[0] if tag else final.text if final.is_enclosed else reply).strip()
        # NaN is never further from the right number than a tolerance, so some scorers would pay for it in full.
        if _NAN.search(answer) and not _NAN.search(str(row["answer"])):
            return 0.0
        return score_apart(self._dataset, answer, row)
