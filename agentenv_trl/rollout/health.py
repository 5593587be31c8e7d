"""Failures are counted and logged, and too many of them stop the run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentenv_trl.core.errors import Fault, SetupError, logger
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task

MIN_WINDOW = 16
LASTING_WINDOWS = 3

CLASS_ADVICE = {
    "tool_error": "raise ToolError, or name the exception in @tool(mistakes=...)",
    "tool_timeout": "use @tool(mistakes=TimeoutError)",
    "reply_error": "raise ToolError in `on_reply`",
    "score_error": "have `score` return a low reward for such a play",
    "simulator_error": "have the tool raise ToolError for such an action, before it steps the slot",
    "simulator_timeout": "have the tool raise ToolError for such an action, before it steps the slot",
}
"""The `Backend.advice` for worlds that are classes with `@tool` methods."""

_EFFECTS = {
    "unscored": "an episode is unscored",
    "reset_retries": "a reset failed and is tried again",
    "overruns": "the score failed after a call had missed its deadline, so the episode earns 0",
    "crashes": "the agent crashed after the policy had replied, which is scored as a loss",
    "refused_requests": "the endpoint refused a request",
    "failed_teardowns": "a teardown failed, and the reward stands",
}
_WHY_TURNS_STAY_OPEN = {
    Ending.STOPPED: "Under TRL's own trainers a plain reply ends the rollout, so ask the model to call `end_turn`.",
    Ending.MAX_TURNS: "To allow a longer conversation, raise `max_turns`.",
    Ending.TOKEN_BUDGET: "It ran out of tokens, so raise `max_completion_length`.",
}


class TooManyFaultsError(RuntimeError):
    """So many episodes faulted that going on would waste the run."""


class FailureLog:
    """Counts everything. Each kind of failure is logged in full once, then at its 2nd, 4th, 8th... time."""

    def __init__(self, world: str) -> None:
        self.counts: Counter[str] = Counter()
        self._world = world
        self._seen: Counter[tuple[object, ...]] = Counter()

    def outcome(self, outcome: Outcome) -> None:
        self.counts["episodes"] += 1
        if outcome.fault is not None and outcome.fault.cause == "aborted":
            self.counts["aborted"] += 1
        elif outcome.fault is not None:
            self.unscored(outcome)
        elif outcome.crash is not None:
            self.counts[f"crashes/{outcome.crash.cause}"] += 1
            self.failure("crashes", outcome.crash, outcome.task)
        elif outcome.turns_left_open:
            self.counts["turns_left_open"] += outcome.turns_left_open
            if self._is_due("turns_left_open"):
                logger.warning(
                    "%s: task %r ended without a reply to each turn (%d left open so far), and was scored as it stood. "
                    "%s",
                    *(self._world, outcome.task.id, self.counts["turns_left_open"]),
                    _WHY_TURNS_STAY_OPEN.get(outcome.ending, f"Its ending was {outcome.ending.value!r}."),
                )

    def unscored(self, outcome: Outcome) -> None:
        if outcome.fault is not None:
            self.counts[f"unscored/{outcome.fault.cause}"] += 1
            self.failure("unscored", outcome.fault, outcome.task)

    def failure(self, effect: str, fault: Fault, task: Task) -> None:
        self.counts[effect] += 1
        exception = fault.message.partition(":")[0] if fault.cause.endswith("_error") else ""
        kind = (effect, fault.cause, fault.tool, exception if exception.isidentifier() else "")
        if self._is_due(*kind):
            detail = f"\n{fault.traceback}".rstrip() if self._seen[kind] == 1 else f" ({self._seen[kind]} so far)"
            logger.warning("%s, task %r: %s. %s%s", self._world, task.id, _EFFECTS[effect], fault, detail)

    def cut_observation(self, length: int, task: Task) -> None:
        self.counts["cut_observations"] += 1
        if self._is_due("cut_observations"):
            logger.warning(
                "%s, task %r: the model is shown only the start of a prompt of %d characters (%d cut so far). "
                "Shorten what `observe` and `on_reply` return, or raise `max_observation_chars`.",
                *(self._world, task.id, length, self.counts["cut_observations"]),
            )

    def hidden_reply(self) -> None:
        if self._is_first("hidden_reply"):
            logger.warning(
                "%s: TRL's own trainers pass no reply on, so the judge reads only the calls. Use AgentGRPOTrainer, or "
                "set `needs_reply = True` on the world, and tell the model to reply with `end_turn`.",
                self._world,
            )

    def crashing_pays(self, reward: float, crash_reward: float) -> None:
        if self._is_first("crashing_pays"):
            logger.warning(
                "%s returned a reward of %g, and a crash earns %g, so evaluations flatter a model that crashes it. "
                "Set `crash_reward` to the lowest reward, or below.",
                *(self._world, reward, crash_reward),
            )

    def _is_first(self, kind: str) -> bool:
        return self._is_due(kind) and self._seen[kind,] == 1

    def _is_due(self, *kind: object) -> bool:
        self._seen[kind] += 1
        return self._seen[kind].bit_count() == 1


class Health(NamedTuple):
    """What the monitor needs to know of one rollout. It is small, since it travels between ranks."""

    world: str
    limit: float | None
    fault: Fault | None
    advice: Mapping[str, str] = CLASS_ADVICE


class FaultMonitor:
    """Stops a run whose first batch wholly fails, or in which one world's fault rate stays above its limit."""

    def __init__(self) -> None:
        self._first_batch = True
        self._windows: defaultdict[str, list[Health]] = defaultdict(list)
        self._bad_windows: Counter[str] = Counter()

    def check(self, batch: Sequence[Health]) -> None:
        raise_if_fatal([rollout.fault for rollout in batch])
        first, self._first_batch = self._first_batch, False
        watched = [rollout for rollout in batch if rollout.limit is not None]
        # One episode is somebody playing by hand: a GRPO batch has at least two.
        if first and len(watched) == len(batch) > 1 and all(rollout.fault for rollout in batch):
            raise TooManyFaultsError(f"All {len(batch)} rollouts of the first batch failed. {_explain(batch)}")
        for rollout in watched:
            self._windows[rollout.world].append(rollout)
        for world in [world for world, window in self._windows.items() if len(window) >= MIN_WINDOW]:
            self._check_window(world, self._windows.pop(world))

    def _check_window(self, world: str, window: list[Health]) -> None:
        rate = sum(rollout.fault is not None for rollout in window) / len(window)
        limit = window[0].limit or 0
        self._bad_windows[world] = self._bad_windows[world] + 1 if rate > limit else 0
        if self._bad_windows[world] >= LASTING_WINDOWS:
            raise TooManyFaultsError(
                f"{world}'s fault rate has stayed above max_fault_rate={limit:g}, and is now {rate:.0%}. "
                f"{_explain(window)}"
            )


def raise_if_fatal(faults: Sequence[Fault | None]) -> None:
    for fault in faults:
        if fault is not None and fault.fatal:
            raise SetupError(fault.message)


def _explain(rollouts: Sequence[Health]) -> str:
    faults = [(rollout.fault, rollout.advice) for rollout in rollouts if rollout.fault is not None]
    cause, count = Counter(fault.cause for fault, _ in faults).most_common(1)[0]
    example, advice = next((fault, advice) for fault, advice in faults if fault.cause == cause)
    fix = f"To go on, raise `{cause}`." if cause in Settings.model_fields else "To go on, fix the world."
    if cause in advice:
        fix += f" If the model is to blame, it should be scored. To score it, {advice[cause]}."
    return f"The commonest cause ({count} times) is {example}\n{fix}\n{example.traceback}".rstrip()
