"""Failures are counted and logged, and too many of them stop the run."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.failures import Crash, Failure, Fault
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task

MIN_WINDOW = 16
LASTING_WINDOWS = 3

_EFFECTS = {
    "unscored": "an episode is unscored",
    "reset_retries": "a reset failed and is tried again",
    "crashes": "an episode crashed, which is scored as a loss",
    "refused_requests": "the endpoint refused a request",
    "failed_teardowns": "a teardown failed, and the reward stands",
}
_WHY_TURNS_STAY_OPEN = {
    Ending.STOPPED: "Under TRL's own trainers a plain reply ends the rollout, so ask the model to call `end_turn`.",
    Ending.MAX_TURNS: "To allow a longer conversation, raise `max_turns`.",
    Ending.TOKEN_BUDGET: "It ran out of tokens, so raise `max_completion_length`.",
}


class TooManyFaultsError(RuntimeError):
    """So many episodes faulted, or crashed in one way, that going on would waste the run."""


class FailureLog:
    """Counts everything. Each kind of failure is logged in full once, then at its 2nd, 4th, 8th... time."""

    def __init__(self, world: str) -> None:
        self.counts: Counter[str] = Counter()
        self._world = world
        self._seen: Counter[tuple[object, ...]] = Counter()
        self._lowest_reward, self._best_crash = math.inf, -math.inf

    def outcome(self, outcome: Outcome) -> None:
        self.counts["episodes"] += 1
        if outcome.fault is not None and outcome.fault.cause == "aborted":
            self.counts["aborted"] += 1
            return
        self.failed(outcome)
        self._compare_with_crashes(outcome)
        if outcome.turns_left_open:
            self.counts["turns_left_open"] += outcome.turns_left_open
            if self._is_due("turns_left_open"):
                logger.warning(
                    "%s: task %r ended without a reply to each turn (%d left open so far), and was scored as it stood. "
                    "%s",
                    *(self._world, outcome.task.id, self.counts["turns_left_open"]),
                    _WHY_TURNS_STAY_OPEN.get(outcome.ending, f"Its ending was {outcome.ending.value!r}."),
                )

    def failed(self, outcome: Outcome) -> None:
        """Count the outcome's fault or crash, if it has one."""
        for effect, failure in (("unscored", outcome.fault), ("crashes", outcome.crash)):
            if failure is not None:
                self.counts[f"{effect}/{failure.cause}"] += 1
                self.failure(effect, failure, outcome.task)

    def failure(self, effect: str, failure: Failure, task: Task) -> None:
        self.counts[effect] += 1
        exception = failure.message.partition(":")[0] if failure.cause.endswith("_error") else ""
        kind = (effect, failure.cause, failure.tool, exception if exception.isidentifier() else "")
        if self._is_due(*kind):
            remedy = f"\n{_remedy(failure)}" if effect == "crashes" else ""
            first = f"{remedy}\n{failure.traceback}".rstrip()
            detail = first if self._seen[kind] == 1 else f" ({self._seen[kind]} so far)"
            logger.warning("%s, task %r: %s. %s%s", self._world, task.id, _EFFECTS[effect], failure, detail)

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

    def _compare_with_crashes(self, outcome: Outcome) -> None:
        if outcome.reward is None or outcome.fault is not None:
            return
        if outcome.crash is None:
            self._lowest_reward = min(self._lowest_reward, outcome.reward)
        else:
            self._best_crash = max(self._best_crash, outcome.reward)
        if self._best_crash > self._lowest_reward and self._is_first("crashing_pays"):
            logger.warning(
                "%s gave a reward of %g, and a crash earned %g. Training ranks a crash last, but the mean reward "
                "flatters a model that crashes. Set `crash_reward` to the lowest reward, or below.",
                *(self._world, self._lowest_reward, self._best_crash),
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
    crash: Crash | None = None


class FaultMonitor:
    """Stops a run whose first batch wholly fails, or in which one world's failures stay above its limit.

    All faults count together, and each type of crash by itself.
    """

    def __init__(self) -> None:
        self._first_batch = True
        self._windows: defaultdict[str, list[Health]] = defaultdict(list)
        self._bad_windows: Counter[str] = Counter()

    def check(self, batch: Sequence[Health]) -> None:
        raise_if_fatal([rollout.fault for rollout in batch])
        first, self._first_batch = self._first_batch, False
        watched = [rollout for rollout in batch if rollout.limit is not None]
        # One episode is somebody playing by hand: a GRPO batch has at least two.
        if first and len(failures := _commonest_failures(watched)) == len(batch) > 1:
            raise TooManyFaultsError(f"All {len(batch)} rollouts of the first batch failed. {_explain(failures)}")
        for rollout in watched:
            self._windows[rollout.world].append(rollout)
        for world in [world for world, window in self._windows.items() if len(window) >= MIN_WINDOW]:
            self._check_window(world, self._windows.pop(world))

    def _check_window(self, world: str, window: list[Health]) -> None:
        failures, limit = _commonest_failures(window), window[0].limit or 0
        rate = len(failures) / len(window)
        self._bad_windows[world] = self._bad_windows[world] + 1 if rate > limit else 0
        if self._bad_windows[world] >= LASTING_WINDOWS:
            kind = "crash" if isinstance(failures[0], Crash) else "fault"
            raise TooManyFaultsError(
                f"{world}'s {kind} rate has stayed above max_fault_rate={limit:g}, and is now {rate:.0%}. "
                f"{_explain(failures)}"
            )


def raise_if_fatal(faults: Sequence[Fault | None]) -> None:
    for fault in faults:
        if fault is not None and fault.fatal:
            raise SetupError(fault.message)


def _commonest_failures(rollouts: Sequence[Health]) -> Sequence[Failure]:
    """The faults, or the crashes of one type if those are more."""
    crashes: defaultdict[str, list[Failure]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.crash is not None:
            crashes[rollout.crash.cause].append(rollout.crash)
    faults: list[Failure] = [rollout.fault for rollout in rollouts if rollout.fault is not None]
    return max([faults, *crashes.values()], key=len)


def _explain(failures: Sequence[Failure]) -> str:
    cause, count = Counter(failure.cause for failure in failures).most_common(1)[0]
    example = next(failure for failure in failures if failure.cause == cause)
    deadline = example.as_fault().cause if isinstance(example, Crash) else cause
    fix = f"To go on, raise `{deadline}`." if deadline in Settings.model_fields else "To go on, fix the world."
    if isinstance(example, Crash):
        fix += " If the model is to blame, and should learn from these losses, pass `max_fault_rate=None`."
    return f"The commonest cause ({count} times) is {example}\n{fix}\n{example.traceback}".rstrip()


def _remedy(crash: Failure) -> str:
    return f"If the model cannot cause this, leave such episodes unscored with `faults={crash.cause!r}`."
