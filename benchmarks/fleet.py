"""Throughput of a fleet whose step has a fixed cost, against one slot's: python benchmarks/fleet.py

Rollouts are played as TRL plays them: through `env.factory`, with the calls of a turn gathered on another loop.
"""

import asyncio
import sys
import time
from functools import partial
from typing import Any

from agentenv_trl import AgentEnv, Fleet, FleetWorld, Simulator, Task, tool

STEP_SECONDS = 0.05
CHEAP_STEP_SECONDS = 0.01
"""Also shown, without a target: the cheaper the step, the more each call's own overhead weighs."""
TURNS = 30
TARGETS = {4: 3.8, 64: 50}


class FixedCost(Simulator):
    def __init__(self, seconds: float, slots: int) -> None:
        self.seconds, self.counts = seconds, [0] * slots

    def reset(self, starts: list[Any], mask: Any) -> list[int]:
        return self.counts

    def step(self, actions: list[Any], mask: Any) -> list[int]:
        time.sleep(self.seconds)
        self.counts = [count + (action or 0) for count, action in zip(self.counts, actions, strict=True)]
        return self.counts


class Ticker(FleetWorld):
    async def observe(self) -> str:
        return "Ready."

    @tool
    async def tick(self) -> int:
        """Take a step."""
        return await self.step_slot(1)

    async def score(self, reply: str) -> float:
        return self.state


async def play(rollouts: list[Any]) -> float:
    started = time.perf_counter()
    for _ in range(TURNS):
        await asyncio.gather(*(rollout.tick() for rollout in rollouts))
    return time.perf_counter() - started


def measure(slots: int, seconds: float) -> tuple[float, int]:
    """Slot-steps a second, and how many masked steps they took."""
    with (
        Fleet(partial(FixedCost, seconds), slots) as fleet,
        AgentEnv.local(Ticker, [Task(id="t", prompt="")], world_kwargs={"fleet": fleet}) as env,
    ):
        rollouts = [env.factory() for _ in range(slots)]
        for rollout in rollouts:
            rollout.reset(task_id="t")
        elapsed = asyncio.run(play(rollouts))
        if any(rollout.get_reward() != TURNS for rollout in rollouts):
            raise RuntimeError("A rollout lost a step.")
        return slots * TURNS / elapsed, fleet.steps


def main() -> bool:
    all_met = True
    for seconds in (STEP_SECONDS, CHEAP_STEP_SECONDS):
        one, _ = measure(1, seconds)
        for slots, target in TARGETS.items():
            rate, steps = measure(slots, seconds)
            line = f"{seconds * 1000:g} ms a step, {slots} slots: {rate / one:.2f}x, {steps} steps in {TURNS} turns"
            if seconds == STEP_SECONDS:
                all_met &= (met := rate / one >= target)
                line += f" (target: at least {target}x): {'met' if met else 'missed'}"
            print(line)
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
