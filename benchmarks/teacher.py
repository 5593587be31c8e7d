"""The Wordle demonstration with a teacher, beside GRPO alone: rollouts and seconds until a solve rate of 0.85.

Both start from the demonstration's warm start, and the teacher is its finished policy. On one seed, each tunes the
learning rate, then the size of a step, then the size of a group, among the same values. Its best setting then runs on
three other seeds. The teacher is tuned twice: beside the world's reward, as by default, and alone. The solve rate is
that of 512 games, played whenever the rollouts have grown by a quarter. Those games are not timed.
"""

import contextlib
import io
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from transformers import TrainerCallback

from agentenv_trl import AgentEnv, AgentGRPOTrainer
from agentenv_trl.recipe import Run, configure
from agentenv_trl.recipe.evaluations import evaluation_rows
from agentenv_trl.worlds.wordle import reduced_tasks
from benchmarks.figures import report

GOAL, GAMES, MOST_ROLLOUTS = 0.85, 512, 4800
TUNING_SEED, SEEDS = 0, (1, 2, 3)
CHOICES = {"learning_rate": (1e-3, 5e-4, 2e-3), "size": (64, 16, 128), "group": (8, 2, 16)}
"""Tuning starts from the first of each, which lies between the others."""
QUIET = {"model_name_or_path": "scratch", "disable_tqdm": True, "save_strategy": "no"}


class Cost(NamedTuple):
    rollouts: float
    seconds: float


class UntilTheGoal(TrainerCallback):
    def __init__(self, most_rollouts):
        self.cost, self._most, self._seconds, self._judged_at = Cost(math.inf, math.inf), most_rollouts, 0.0, 0

    def on_step_begin(self, *args, **parts):
        self._begun = time.perf_counter()

    def on_step_end(self, args, state, control, **parts):
        self._seconds += time.perf_counter() - self._begun
        rollouts = state.global_step * args.generation_batch_size
        if rollouts >= max(64, 1.25 * self._judged_at):
            control.should_evaluate, self._judged_at = True, rollouts
        control.should_training_stop |= rollouts >= self._most

    def on_log(self, args, state, control, logs, **parts):
        if logs.get("eval_solve_rate", 0) >= GOAL:
            self.cost, control.should_training_stop = Cost(self._judged_at, self._seconds), True


def cost_of(env, folder, teaching, setting, seed, most_rollouts=MOST_ROLLOUTS):
    learning_rate, size, group = setting
    schedule = {"learning_rate": learning_rate, "lr_scheduler_type": "constant", "max_steps": MOST_ROLLOUTS // size}
    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": 256, "num_generations": group}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        trainer = AgentGRPOTrainer(
            str(folder / "warm_start"),
            args=configure("teacher", output_dir=scratch, seed=seed, **QUIET, **schedule, **sizes)[1],
            train_dataset=env.dataset.repeat(8),
            eval_dataset=evaluation_rows(env, GAMES),
            environment_factory=env.factory,
            **teaching,
        )
        trainer.add_callback(watch := UntilTheGoal(most_rollouts))
        trainer.train()
    return watch.cost


def tuned_cost(name, env, folder, **teaching):
    tried, best = {}, tuple(values[0] for values in CHOICES.values())
    for place, values in enumerate(CHOICES.values()):
        for setting in ((*best[:place], value, *best[place + 1 :]) for value in values):
            if setting not in tried:  # It is given up once it has taken more rollouts than the best.
                most = min([MOST_ROLLOUTS, *(cost.rollouts for cost in tried.values())])
                tried[setting] = cost_of(env, folder, teaching, setting, TUNING_SEED, most)
                print(f"{name}, tuning {setting}: {tried[setting].rollouts} rollouts", flush=True)
        best = min(tried, key=tried.get)
    costs = [cost_of(env, folder, teaching, best, seed) for seed in SEEDS]
    print(f"{name}, {best}: " + ", ".join(f"{each.rollouts} in {each.seconds:.1f} s" for each in costs), flush=True)
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        AgentEnv.local("wordle", reduced_tasks(), world_kwargs={"expert_lapses": 0.5}) as env,
    ):
        folder = Path(name)
        with (
            contextlib.redirect_stdout(io.StringIO()),
            Run(env, *configure("teacher", output_dir=name, **QUIET)) as run,
        ):
            run.warm_start()
            before, started = run.evaluate("before")["solve_rate"], time.perf_counter()
            run.train()
            seconds, rollouts = time.perf_counter() - started, run.summary["steps"] * run.summary["rollouts_per_step"]
            after = run.evaluate("after")["solve_rate"]
        print(f"The student solves {before:.2f}.")
        print(f"The teacher solves {after:.2f}, and took {rollouts:,} rollouts and {seconds:.0f} s.")
        alone = tuned_cost("GRPO alone", env, folder)
        ways = {"distillation with GRPO": 1.0, "distillation alone": 0.0}
        costs = {way: tuned_cost(way, env, folder, teacher=name, world_weight=weight) for way, weight in ways.items()}
    met = []
    for way, cost in costs.items():
        for measure, mine, theirs, target in zip(Cost._fields, cost, alone, (0.2, 0.33), strict=True):
            figure = f"{mine:.4g} beside {theirs:.4g} = {mine / theirs:.2f}"
            met.append(report(f"{way}: {measure} until {GOAL}", figure, f"<= {target}", 0 < mine / theirs <= target))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
