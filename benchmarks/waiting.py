"""The time that worlds add to a training step, through the real trainers with scripted generation.

A figure is the time that the trainer's thread spends idle while one step generates and scores its batch: the wall
clock less that thread's CPU time. Each is the median of three steps. Subtracting a step without worlds would give the
same, but at 1,024 rollouts tokenising varies from run to run by more than the worlds take.
"""

import argparse
import asyncio
import itertools
import os
import random
import statistics
import time
import warnings
from functools import partial
from types import SimpleNamespace

from datasets import Dataset

from agentenv_trl import AgentEnv, Task, World, tool
from benchmarks.figures import report
from tests.support.training import call, make_trainer

RESET, CALL, SCORE, TEARDOWN, CALLS = 0.8, 0.2, 0.4, 2.0, 3
CRITICAL_PATH = RESET + CALLS * CALL + SCORE
SCRIPT = [call("work")] * CALLS
TASKS = [Task(id=str(number), prompt="Work.") for number in range(512)]


class Slow(World):
    def __init__(self, scale=1, finishes=True):
        self.scale, self.finishes = scale, finishes

    def reset(self, task):
        time.sleep(RESET * self.scale)

    @tool
    def work(self) -> str:
        """Do some work."""
        time.sleep(CALL * self.scale)
        return self.worked()

    def worked(self):
        if self.finishes and len(self.calls) + 1 == CALLS:
            self.finish()
        return "ok"

    def score(self, reply):
        time.sleep(SCORE * self.scale)
        return len(self.calls) / CALLS

    def close(self):
        time.sleep(TEARDOWN * self.scale)


class Observing(Slow):
    def observe(self):
        return "A room."


class SlowAsync(Slow):
    async def reset(self, task):
        await asyncio.sleep(RESET * self.scale)

    async def work(self) -> str:
        """Do some work."""
        await asyncio.sleep(CALL * self.scale)
        return self.worked()

    async def score(self, reply):
        await asyncio.sleep(SCORE * self.scale)
        return len(self.calls) / CALLS

    async def close(self):
        await asyncio.sleep(TEARDOWN * self.scale)


class Uneven(Slow):
    """Only its calls take time. Each episode takes the next row of `delays`."""

    def __init__(self, delays):
        super().__init__(scale=0)
        self.delays = next(delays)

    def work(self) -> str:
        """Do some work."""
        time.sleep(self.delays[len(self.calls)])
        return self.worked()


class Plain:
    """The slow world as TRL's documentation would have it. TRL never closes one, so it tears down as it scores."""

    def reset(self, **row):
        time.sleep(RESET)

    def work(self) -> str:
        """Do some work."""
        time.sleep(CALL)
        return "ok"

    def get_reward(self):
        time.sleep(SCORE + TEARDOWN)
        return 1.0


def plain():
    rows = Dataset.from_list([{"prompt": task.messages} for task in TASKS])
    return SimpleNamespace(dataset=rows, factory=Plain, close=lambda: None)


def idle_seconds(make_env, trainer, rollouts):
    """The model's forward and backward passes are left out: worlds add nothing to them."""
    env = make_env()
    try:
        made = make_trainer(env, SCRIPT, trainer, rollouts=rollouts, template="qwen2_5", path="eager")
        rows = next(iter(made.get_train_dataloader()))
        made.model.train()
        started = time.perf_counter() - time.thread_time()
        made._generate_and_score_completions(rows)
        seconds = time.perf_counter() - time.thread_time() - started
    finally:
        env.close()
    assert made.run.rewards == [1] * rollouts
    return seconds


def added_seconds(world, trainer, rollouts, **world_kwargs):
    make_env = partial(AgentEnv.local, world, TASKS, world_kwargs=world_kwargs)
    return statistics.median(idle_seconds(make_env, trainer, rollouts) for _ in range(3))


def slow_world(case, world, trainer, rollouts, limit=1.25, **world_kwargs):
    seconds = added_seconds(world, trainer, rollouts, **world_kwargs)
    ratio = seconds / CRITICAL_PATH
    figure = f"{seconds:.2f} s = {ratio:.2f} x the critical path"
    return report(f"{case}, {rollouts} rollouts, {trainer}", figure, f"<= {limit} x", ratio <= limit)


def uneven_world(trainer, rollouts):
    rng = random.Random(0)
    delays = [[rng.expovariate(1 / CALL) for _ in range(CALLS)] for _ in range(rollouts)]
    seconds = added_seconds(Uneven, trainer, rollouts, delays=itertools.cycle(delays))
    # TRL's trainer plays in lockstep, so it cannot beat the sum of each turn's slowest call.
    floors = {"ours": (max(map(sum, delays)), 1.15), "trl": (sum(map(max, zip(*delays, strict=True))), 1.25)}
    floor, limit = floors[trainer]
    figure = f"{seconds:.2f} s = {seconds / floor:.2f} x {floor:.2f} s"
    return report(f"uneven calls, {rollouts} rollouts, {trainer}", figure, f"<= {limit} x", seconds <= limit * floor)


def tokens_after_the_win(trainer):
    with AgentEnv.local("wordle") as env:
        made = make_trainer(env, [call("guess", word=env.tasks["train-0"].config["secret"])], trainer, rollouts=2)
        made.train()
    rollout = made.run.rollouts[0]
    return sum(rollout.loss_mask[rollout.loss_mask.index(0) :])


def main(plain_rollouts=32):
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    warnings.simplefilter("ignore", FutureWarning)
    met = []
    for rollouts in (32, 256):
        for trainer in ("trl", "ours"):
            met += [slow_world("slow world", Slow, trainer, rollouts), uneven_world(trainer, rollouts)]
        met.append(slow_world("slow world with observe()", Observing, "ours", rollouts))
        met.append(slow_world("slow world left unfinished", Slow, "ours", rollouts, finishes=False))
    met.append(slow_world("slow world, async", SlowAsync, "ours", 1024, limit=1.5))
    ours, theirs = tokens_after_the_win("ours"), tokens_after_the_win("trl")
    met.append(report("tokens generated after Wordle is won", f"{ours} (GRPOTrainer: {theirs})", "0", ours == 0))
    if plain_rollouts:
        seconds = idle_seconds(plain, "trl", plain_rollouts)
        print(f"the slow world as a plain TRL class, {plain_rollouts} rollouts: {seconds:.1f} s")
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain-rollouts", type=int, default=32, help="3.8 s each; 0 skips the plain class")
    raise SystemExit(not main(parser.parse_args().plain_rollouts))
