"""The learning step beside TRL's `GRPOTrainer`, on the same rollouts: SmolLM2-135M, two groups of 8 Wordle games.

Each measurement has a process of its own, so that it has its own peak of memory. It uses a GPU if there is one.
"""

import itertools
import multiprocessing
import os
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from transformers import TrainerCallback

from agentenv_trl import AgentEnv
from agentenv_trl.worlds.wordle import Wordle
from benchmarks.figures import report
from benchmarks.smollm import GROUP, ROLLOUTS, generate_batch, taught_model, wordle_trainer
from tests.support.replay import record, replay

CUDA = torch.cuda.is_available()
ON_A_GPU = {"bf16": torch.cuda.is_bf16_supported(), "pad_to_multiple_of": "auto"} if CUDA else {}
STEPS = 2 if CUDA else 1  # A GPU's first step pays for compiling kernels, so only the last step counts.


class Graded(Wordle):
    """The first `equal` tasks of each step give every rollout 0, and the others never give two the same."""

    marks = itertools.count()

    def __init__(self, equal):
        super().__init__()
        self.equal = equal

    async def score(self, reply):
        is_equal = int(self.task.id.removeprefix("train-")) % (ROLLOUTS // GROUP) < self.equal
        return 0 if is_equal else next(self.marks) / 1000


class Step(NamedTuple):
    learning: float
    whole: float
    tokens: int
    generated: int
    """The tokens that went through the model in generation."""
    gigabytes: float
    batches: list


class Clock(TrainerCallback):
    def __init__(self):
        self.times, self.tokens = {}, Counter()

    def mark(self, name):
        if CUDA:
            torch.cuda.synchronize()
        self.times[name] = time.perf_counter()

    def on_step_begin(self, *args, **parts):
        self.tokens.clear()
        self.mark("begun")

    def on_pre_optimizer_step(self, *args, **parts):
        self.mark("learned")

    def on_step_end(self, *args, **parts):
        self.mark("ended")


@contextmanager
def wordle_step(kind, equal=0):
    with AgentEnv.local(Graded, world_kwargs={"equal": equal}) as env:
        sizes = {"rollouts": GROUP, "gradient_accumulation_steps": ROLLOUTS // GROUP, "steps": STEPS}
        yield wordle_trainer(env, kind, **sizes, **ON_A_GPU)


def step(open_trainer, batches=None):
    """The trainer plays its rollouts, or is given the `batches` that another has played."""
    with open_trainer() as trainer:
        clock = Clock()
        if batches is None:
            batches = record(trainer)
            # This makes the checks at start-up, which are no part of a step.
            assert not trainer.fast_learning or trainer._scorer.shares_prefixes
            assert trainer.script or not trainer._needs_lockstep()
        else:
            replay(trainer, batches)
        score = trainer._generate_and_score_completions

        def scoring(inputs):
            batch = score(inputs)
            clock.mark("scored")
            return batch

        def count(module, ids):
            clock.tokens["learned" if torch.is_grad_enabled() else "generated"] += ids[0].numel()

        trainer._generate_and_score_completions = scoring
        trainer.model.get_input_embeddings().register_forward_pre_hook(count)
        trainer.add_callback(clock)
        trainer.train()
    peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = clock.times["learned"] - clock.times["scored"], clock.times["ended"] - clock.times["begun"]
    return Step(*seconds, clock.tokens["learned"], clock.tokens["generated"], peak / 1e9, batches)


def generation_of_trl():
    with AgentEnv.local("wordle") as env:
        trainer = wordle_trainer(env, "trl", **ON_A_GPU)
        return [generate_batch(trainer)[0] for _ in range(STEPS)][-1]


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def faster(case, ours, theirs, target):
    return report(
        case, f"{ours:.1f} s beside {theirs:.1f} s = {theirs / ours:.2f} x", f">= {target} x", theirs / ours >= target
    )


def compare_learning(case, ours, theirs, target):
    print(f"{case}: {ours.tokens:,} tokens beside {theirs.tokens:,} = {theirs.tokens / ours.tokens:.2f} x fewer")
    memory = f"{ours.gigabytes:.2f} GB beside {theirs.gigabytes:.2f} GB"
    return [
        faster(f"{case}: forward and backward", ours.learning, theirs.learning, target),
        report(f"{case}: peak memory", memory, "no more", ours.gigabytes <= theirs.gigabytes),
    ]


def main():
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    print(torch.cuda.get_device_name() if CUDA else f"CPU, {torch.get_num_threads()} threads")
    apart(taught_model)
    met, generation = [], apart(generation_of_trl)
    for case, equal, target in (("no equal groups", 0, 1.8), ("half the groups equal", 1, 3.3)):
        ours = apart(step, partial(wordle_step, "ours", equal))
        theirs = apart(step, partial(wordle_step, "trl", equal), ours.batches)
        met += compare_learning(case, ours, theirs, target)
        met.append(faster(f"{case}: whole step", ours.whole, generation + theirs.whole, 3))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
