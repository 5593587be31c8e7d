"""Rollouts until a tiny policy reaches a held-out reward, where half the tasks are trivial or hopeless."""

import contextlib
import io
import math
import random
import statistics
import tempfile
from typing import Literal

from transformers import TrainerCallback

from agentenv_trl import AgentEnv, Task, World, tool
from agentenv_trl.recipe import Run, configure
from agentenv_trl.worlds.wordle import secret_words
from benchmarks.figures import report

GOALS, SEEDS, BATCH = (0.8, 0.95), (1, 2, 3), 64
DOORS = ("north", "east", "south", "west")
WAYS = {"uniform": {}, "adaptive": {"adaptive_sampling": True}, "both": {"adaptive_sampling": True, "refill": 1}}


class Doors(World):
    """The last word of the prompt decides which door is right. Held-out tasks have other words before it."""

    reward = 0.0

    @tool
    async def open(self, door: Literal["north", "east", "south", "west"]) -> str:
        """Open a door."""
        self.reward = float(door == self.task.config["door"])
        self.finish()
        return "Open."

    async def score(self, reply):
        return {"trivial": 1.0, "hopeless": 0.0}.get(self.task.config["kind"], self.reward)

    def expert(self, rng):
        # From a teacher that only guesses, this tiny policy stays at chance for hundreds of steps.
        yield "open", {"door": self.task.config["door"] if rng.random() < 0.3 else rng.choice(DOORS)}


def tasks(count, split, kinds):
    rng, words = random.Random(f"{split} {count}"), random.Random(0).sample(secret_words(), 48)
    for number in range(count):
        cue, kind = number // len(kinds) % 16, kinds[number % len(kinds)]
        prompt = " ".join([*rng.sample(words[16:], 2), words[cue]])
        yield Task(id=f"{split}-{number}", split=split, prompt=prompt, config={"door": DOORS[cue % 4], "kind": kind})


class UntilTheGoals(TrainerCallback):
    def __init__(self):
        self.rollouts, self.extra = {}, 0

    def on_log(self, args, state, control, logs, **parts):
        self.extra += logs.get("refill_rollouts", 0)
        for goal in GOALS:
            if logs.get("eval_reward", 0) >= goal:
                self.rollouts.setdefault(goal, state.global_step * BATCH + self.extra)
        control.should_training_stop |= len(self.rollouts) == len(GOALS)


def rollouts_needed(seed, folder, **way):
    schedule = {"max_steps": 200, "lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 2}
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "allow_changes": True}
    sizes = {"warm_start_steps": 400, "eval_games": 256, "per_device_eval_batch_size": 256, "max_completion_length": 24}
    options, config = configure(
        "doors", model_name_or_path="scratch", output_dir=folder, seed=seed, **schedule | quiet | sizes | way
    )
    mixed = [*tasks(64, "train", ["real", "trivial", "real", "hopeless"]), *tasks(256, "eval", ["real"])]
    with (
        AgentEnv.local(Doors, mixed) as env,
        AgentEnv.local(Doors, tasks(8000, "train", ["real"])) as teacher,
        Run(env, options, config, teacher) as run,
    ):
        run.warm_start()
        run.trainer.add_callback(watch := UntilTheGoals())
        run.trainer.train()
        return [watch.rollouts.get(goal, math.inf) for goal in GOALS]


def main():
    runs, met = [], []
    for seed in SEEDS:
        # The ways share a folder, and so the same warm start.
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            runs.append({name: rollouts_needed(seed, folder, **way) for name, way in WAYS.items()})
        print(f"seed {seed}, rollouts until {GOALS}: {runs[-1]}", flush=True)
    for at, goal in enumerate(GOALS):
        ratio = {name: statistics.median(run[name][at] / run["uniform"][at] for run in runs) for name in WAYS}
        figure = f"{ratio['adaptive']:.2f} (with refill: {ratio['both']:.2f})"
        met.append(report(f"rollouts until {goal}, adaptive to uniform", figure, "<= 0.6", ratio["adaptive"] <= 0.6))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
