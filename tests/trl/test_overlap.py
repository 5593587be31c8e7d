"""Overlap is shown with barriers: a world that waits for all the others can pass only if they run together."""

import asyncio
import threading

import pytest

from agentenv_trl import AgentEnv, Task, World, tool
from tests.support.training import call, train
from tests.support.worlds import WAIT

ROLLOUTS = 8
TASKS = [Task(id=str(n), prompt=f"Task {n}.") for n in range(8)]


class Together(World):
    def __init__(self, barrier, rewarded):
        self.barrier, self.rewarded = barrier, rewarded

    def reset(self, task):
        self.barrier.wait()

    @tool
    def step(self, last: bool) -> str:
        """Step."""
        self.barrier.wait()
        if last:
            self.finish()
        return "ok"

    def score(self, reply):
        self.barrier.wait()
        return 1

    def close(self):
        assert self.rewarded.wait(WAIT)


class Observing(Together):
    def observe(self):
        return "A room."


def together(world, script, trainer):
    rewarded = threading.Event()
    kwargs = {"barrier": threading.Barrier(ROLLOUTS, timeout=WAIT), "rewarded": rewarded}
    with AgentEnv.local(world, TASKS, world_kwargs=kwargs) as env:
        try:
            run = train(env, script, trainer, rollouts=ROLLOUTS)
        finally:
            rewarded.set()
    assert not env.counts["failed_teardowns"]
    return run


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_resets_tools_and_scores_overlap_and_no_reward_waits_for_a_teardown(trainer):
    assert together(Together, [call("step", last=False), call("step", last=True)], trainer).rewards == [1] * ROLLOUTS


def test_our_trainer_also_overlaps_observations_and_unfinished_episodes():
    run = together(Observing, [call("step", last=False), "I give up."], "ours")
    assert run.rewards == [1] * ROLLOUTS
    assert run.rollouts[0].prompt == [{"role": "user", "content": "Task 0.\n\nA room."}]
    assert run.log["world_wait_seconds"] > 0


@pytest.mark.parametrize(("trainer", "ending"), [("trl", call("stop")), ("ours", call("stop")), ("ours", "Bye.")])
def test_scoring_starts_while_others_still_play(trainer, ending):
    scored = threading.Event()

    class Early(World):
        @tool
        def stop(self) -> None:
            self.finish()

        @tool
        def wait(self) -> bool:
            return scored.wait(WAIT)

        def score(self, reply):
            scored.set()
            return 1

    def script(view):
        return "Bye." if view.turn else ending if "Task 0." in view.text else call("wait")

    with AgentEnv.local(Early, TASKS) as env:
        assert train(env, script, trainer).rollouts[-1].results == ["true"]


def test_one_rollouts_calls_run_in_order_under_trls_trainer():
    class Ordered(World):
        def reset(self, task):
            self.seen = []

        @tool
        async def note(self, number: int) -> list:
            for _ in range(50 - 10 * number):  # an earlier call takes longer
                await asyncio.sleep(0)
            self.seen.append(number)
            return self.seen

        def score(self, reply):
            return 0

    with AgentEnv.local(Ordered, TASKS) as env:
        run = train(env, [[call("note", number=n) for n in range(3)]], "trl")
    assert [rollout.results for rollout in run.rollouts] == [["[0]", "[0, 1]", "[0, 1, 2]"]] * 4
