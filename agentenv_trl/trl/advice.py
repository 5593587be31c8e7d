"""Tells the user, early and once, that a run cannot learn or is learning the wrong thing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import TrainerCallback

from agentenv_trl.core.errors import logger
from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.loop import Trajectory

_ENOUGH_GROUPS = 16
"""Fewer groups than this may well be all alike by chance."""

_OUT_OF_TOKENS = (
    "%d of the first %d rollouts ran out of tokens. max_completion_length=%s is the budget for a whole episode, tool "
    "results included: raise it, turn thinking off with chat_template_kwargs={'enable_thinking': False}, or give the "
    "model a warm start, with `train --teacher`."
)
_PAST_THE_CONTEXT = (
    "A prompt takes %d tokens, and the model's context is %d. The model was not built to read that far, and the "
    "rollout ends after one turn. Shorten the prompt, or use a model with a longer context."
)
_NO_SIGNAL = "The last %d groups of rollouts taught the model nothing, so their gradient was zero. %s"
_IDLING_PAYS = (
    "Doing nothing beat every try in %d groups, and no try ever beat it, so the model is learning to stop calling "
    "tools. Make a game with no call earn less than a lost one, in the score or with a function in `reward_funcs`, "
    "or give the model a warm start, with `train --teacher`."
)


class RolloutFacts(NamedTuple):
    """What the advice needs to know of one rollout. It is small, since it travels between ranks."""

    prompt_tokens: int
    out_of_tokens: bool
    tried_a_call: bool
    solved: bool

    @classmethod
    def of(cls, trajectory: Trajectory) -> "RolloutFacts":
        outcome = trajectory.outcome
        tried = outcome.ending is Ending.MALFORMED or any(each["role"] == "tool" for each in trajectory.completion)
        prompt_tokens = len(trajectory.segments[0].context)
        return cls(prompt_tokens, outcome.ending is Ending.TOKEN_BUDGET, tried, bool(outcome.solved))


class _Scored(NamedTuple):
    facts: RolloutFacts
    reward: float
    carries_loss: bool


class Advisor(TrainerCallback):  # type: ignore[misc]
    """Every rank is told of all ranks' rollouts, and only the one that `speaks` logs."""

    def __init__(self, speaks: bool, has_teacher: bool = False) -> None:
        self._speaks, self._has_teacher = speaks, has_teacher
        self._said: set[str] = set()
        self._batch: Sequence[RolloutFacts] = ()
        self._useless_groups: list[list[_Scored]] = []
        self._has_learned = self._a_try_beat_idling = False
        self._idling_won = 0

    def played(self, batch: Sequence[RolloutFacts], budget: int | None, context_length: int | None) -> None:
        is_first, self._batch = not self._batch, batch
        longest, out_of_tokens = max(each.prompt_tokens for each in batch), sum(each.out_of_tokens for each in batch)
        if context_length is not None and longest >= context_length:
            self.say(_PAST_THE_CONTEXT, longest, context_length)
        elif is_first and 2 * out_of_tokens > len(batch):
            self.say(_OUT_OF_TOKENS, out_of_tokens, len(batch), budget)

    def scored(self, rewards: Sequence[float], carries_loss: Sequence[bool], group_size: int) -> None:
        """`rewards` are the totals of the training batch that was last played. An unscored rollout's is NaN."""
        rollouts = [_Scored(*each) for each in zip(self._batch, rewards, carries_loss, strict=True)]
        groups = [
            [each for each in rollouts[start : start + group_size] if not math.isnan(each.reward)]
            for start in range(0, len(rollouts), group_size)
        ]
        is_taught = self._has_teacher and any(carries_loss)
        if is_taught or any(_rewards_differ(group) and any(each.carries_loss for each in group) for group in groups):
            self._has_learned, self._useless_groups = True, []
        elif _NO_SIGNAL not in self._said:
            self._useless_groups += groups
            if len(self._useless_groups) >= _ENOUGH_GROUPS:
                self._explain_useless_groups()
        for group in groups:
            self._compare_with_idling(group)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._useless_groups and not self._has_learned:
            self._explain_useless_groups()
        self._warn_of_idling(after=2)

    def _explain_useless_groups(self) -> None:
        groups = self._useless_groups
        rollouts = [each for group in groups for each in group]
        if any(map(_rewards_differ, groups)):
            why = "Their rollouts ran out of tokens, and `mask_truncated_completions` hides those. Raise the budget."
        elif all(len(group) < 2 for group in groups):
            why = "No group had two scored rollouts to compare. See `unscored_rate`, and what `reward_funcs` return."
        elif all(each.facts.solved for each in rollouts):
            why = "Every rollout solved its task. Check that the score can tell a loss, or add harder tasks."
        else:
            is_constant = len({each.reward for each in rollouts}) == 1
            seen = f"Every rollout earned {rollouts[0].reward:g}" if is_constant else "Each group's rewards were equal"
            fix = (
                "Check that the score depends on the moves. Then give the model a teacher, with `--teacher` or "
                "`teacher=`, or give partial credit or easier tasks."
            )
            why = f"{seen}. {fix}"
        self.say(_NO_SIGNAL, len(groups), why)

    def _compare_with_idling(self, group: Sequence[_Scored]) -> None:
        tries, idle = ([each.reward for each in group if each.facts.tried_a_call is tried] for tried in (True, False))
        if tries and idle:
            self._idling_won += min(idle) > max(tries)
            self._a_try_beat_idling |= max(tries) > min(idle)
            self._warn_of_idling(after=_ENOUGH_GROUPS // 2)

    def _warn_of_idling(self, after: int) -> None:
        if self._idling_won >= after and not self._a_try_beat_idling:
            self.say(_IDLING_PAYS, self._idling_won)

    def say(self, message: str, *values: object) -> None:
        """Each `message` is logged once, whatever its `values`."""
        if self._speaks and message not in self._said:
            logger.warning(message, *values)
        self._said.add(message)


def _rewards_differ(group: Sequence[_Scored]) -> bool:
    """TRL's advantages for equal rewards are rounding noise and not 0, so the rewards themselves are compared."""
    return len({each.reward for each in group}) > 1
