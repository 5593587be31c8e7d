"""What a call and a live episode cost in a world that does nothing, through the classes that TRL is handed."""

import asyncio
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from agentenv_trl import AgentEnv, Task, World, tool
from benchmarks.figures import report

SIZES = (100, 1000, 10_000)
ROUNDS = 7


class Blocking(World):
    def reset(self, task):
        pass

    @tool
    def step(self, number: int) -> str:
        """Do nothing."""
        return "ok"

    def score(self, reply):
        return 1


class Async(World):
    async def reset(self, task):
        pass

    @tool
    async def step(self, number: int) -> str:
        """Do nothing."""
        return "ok"

    async def score(self, reply):
        return 1


async def call_all(rollouts):
    """As `GRPOTrainer` does: one call of each rollout, gathered on a loop of its own."""
    started = time.perf_counter()
    results = await asyncio.gather(*(rollout.step(number=1) for rollout in rollouts))
    assert results == ["ok"] * len(rollouts)
    return (time.perf_counter() - started) / len(rollouts)


def resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


def measure(world, size):
    """Seconds for a call, and resident bytes, threads included, for a live episode."""

    def start(count):
        rollouts = [env.factory() for _ in range(count)]
        for rollout in rollouts:
            rollout.reset(task_id="only")
        asyncio.run(call_all(rollouts))
        return rollouts

    with AgentEnv.local(world, [Task(id="only", prompt="Go.")]) as env:
        start(20)  # the loop, and the allocator's arenas
        before = resident_bytes()
        rollouts = start(size)
        memory = (resident_bytes() - before) / size
        return statistics.median(asyncio.run(call_all(rollouts)) for _ in range(ROUNDS)), memory


def main():
    met = []
    for world in (Blocking, Async):
        for size in SIZES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, memory = fresh.submit(measure, world, size).result()
            case = f"{world.__name__.lower()} world that does nothing, {size} live episodes"
            met.append(report(case, f"{seconds * 1000:.3f} ms a call", "<= 0.2 ms", seconds <= 0.0002))
            met.append(report(case, f"{memory / 1000:.1f} kB an episode", "<= 30 kB", memory <= 30_000))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
