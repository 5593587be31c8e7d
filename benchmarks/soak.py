"""100,000 episodes with exceptions, hangs and failing teardowns: no wrong reward, and flat memory and threads.

Then a scripted policy tries to profit from such failures, on every backend.
"""

import asyncio
import logging
import threading

from agentenv_trl import AgentEnv, Task, World, WorldError, tool
from benchmarks.figures import report
from benchmarks.overhead import resident_bytes

BATCH = 250
REWARD_AFTER = {"reset": None, "outage": None, "tool": 0, "hang": 0, "score": 0, "nan": 0}
FATES = (*REWARD_AFTER, "close", *["none"] * 18)
TASKS = [
    Task(id=str(number), prompt="Go.", config={"fate": FATES[number % len(FATES)], "value": number})
    for number in range(1013)
]


class Unreliable(World):
    def __init__(self, live):
        self.live, self.release = live, threading.Event()

    def reset(self, task):
        self.live.add(self)
        self.total, self.ballast = 0, bytearray(20_000)  # so that a leaked world shows
        self.fail_in("reset")

    def fail_in(self, phase):
        if self.task.config["fate"] == phase:
            raise OSError(f"injected in {phase}")

    @tool
    def add(self, amount: int) -> int:
        """Add."""
        self.fail_in("tool")
        if self.task.config["fate"] == "outage":
            raise WorldError("injected")
        self.total += amount
        return self.total

    @tool(timeout=0.05)
    def hang(self) -> None:
        """Hold a thread until the teardown."""
        self.release.wait()

    def score(self, reply):
        self.fail_in("score")
        return float("nan") if self.task.config["fate"] == "nan" else self.total + self.task.config["value"]

    def close(self):
        self.release.set()
        self.live.discard(self)
        self.fail_in("close")


async def play(rollout, task, amount):
    await rollout.add(amount=amount)
    if task.config["fate"] == "hang":
        await rollout.hang()
    await rollout.add(amount=amount)


def play_batch(rollouts, first):
    """How many rewards are wrong. Each episode has a reward of its own, so a mix-up shows."""
    plays = [(rollout, TASKS[number % len(TASKS)], number) for number, rollout in enumerate(rollouts, first)]
    for rollout, task, _ in plays:
        rollout.reset(task_id=task.id)

    async def play_all():
        await asyncio.gather(*(play(*each) for each in plays))

    asyncio.run(play_all())
    return sum(
        rollout.get_reward() != REWARD_AFTER.get(task.config["fate"], 2 * amount + task.config["value"])
        for rollout, task, amount in plays
    )


def soak(episodes):
    """Wrong rewards, worlds never closed, and (memory, threads) after each tenth of the run."""
    live, wrong, samples = set(), 0, []
    with AgentEnv.local(Unreliable, TASKS, world_kwargs={"live": live}, reset_retries=1) as env:
        rollouts = [env.factory() for _ in range(BATCH)]
        for first in range(0, episodes, BATCH):
            wrong += play_batch(rollouts, first)
            if (first + BATCH) % (episodes // 10) == 0:
                samples.append((resident_bytes(), threading.active_count()))
    return wrong, len(live), samples


def main(episodes=100_000):
    logging.getLogger("agentenv_trl").setLevel(logging.ERROR)
    wrong, unclosed, samples = soak(episodes)
    memory, threads = zip(*samples, strict=True)
    case = f"soak of {episodes:,} episodes"
    growth, more_threads = max(memory[5:]) / max(memory[:2]), max(threads[5:]) / max(threads[:2])
    from benchmarks.tricks import report_tricks  # Loaded any earlier, the trainers' memory would hide a leak.

    return all(
        [
            report(case, f"{wrong} wrong rewards, {unclosed} worlds not closed", "0", wrong == unclosed == 0),
            report(case, f"memory {max(memory[:2]) / 1e6:.0f} MB, then {growth:.2f} x that", "<= 1.1 x", growth <= 1.1),
            report(
                case, f"{max(threads[:2])} threads, then {more_threads:.2f} x that", "<= 1.1 x", more_threads <= 1.1
            ),
            report_tricks(),
        ]
    )


if __name__ == "__main__":
    raise SystemExit(not main())
