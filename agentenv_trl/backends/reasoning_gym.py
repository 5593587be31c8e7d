"""reasoning-gym's generated puzzles, as rows and a reward function for `AgentEnv.from_dataset`."""

from collections.abc import Mapping
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.extras import require
from agentenv_trl.keywords import did_you_mean
from agentenv_trl.kit.answers import FinalAnswer

SYSTEM_PROMPT = "Work the problem out. Then give only your final answer between <answer> and </answer>."
HELD_OUT = 200
_SIZE = 2**30


class Puzzles:
    """A puzzle is drawn from the seed plus its index, so the held-out ones start where training never gets."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        require("reasoning_gym", "reasoning-gym")
        from reasoning_gym.factory import DATASETS, create_dataset

        if name not in DATASETS:
            raise SetupError(f"reasoning-gym has no dataset {name!r}.{did_you_mean(name, DATASETS)}")
        try:
            self._dataset = create_dataset(name, **{"seed": 0, **config, "size": _SIZE + HELD_OUT})
        except (TypeError, AssertionError, ValueError) as error:
            raise SetupError(f"reasoning-gym refuses this `config` for {name}: {error}") from None

    def row(self, index: int) -> Any:
        return self._dataset[index]

    def held_out(self) -> list[Any]:
        return [self.row(_SIZE + index) for index in range(HELD_OUT)]

    def score(self, reply: str, row: dict[str, Any]) -> float:
        answer = FinalAnswer(reply)
        try:
            return float(self._dataset.score_answer(answer.text if answer.is_enclosed else reply.strip(), row))
        except Exception:  # Some scorers crash on an answer of the wrong form, and that is the model's doing.
            return 0.0
