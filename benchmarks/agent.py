"""The tiny policy learns Wordle from one warm start twice: in the built-in world, and through an `openai` client.

The same pair then takes one step with a pretrained model.
"""

import shutil
import tempfile
import time
from pathlib import Path

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Run, configure
from agentenv_trl.worlds.wordle import Wordle, reduced_tasks
from benchmarks.figures import report
from benchmarks.smollm import GROUP, ROLLOUTS, wordle_trainer
from recipes.grpo_wordle_agent import play_wordle


def learn(env, teacher, folder, warm_start=None):
    """The solve rates before and after GRPO, and the seconds of a step."""
    options, config = configure("wordle", model_name_or_path="scratch", output_dir=str(folder))
    with Run(env, options, config, teacher) as run:
        if warm_start is not None:
            shutil.copytree(warm_start, folder / "warm_start")
        run.warm_start()
        before, started = run.evaluate("before"), time.perf_counter()
        run.train()
        step = (time.perf_counter() - started) / config.max_steps
        return before["solve_rate"], run.evaluate("after")["solve_rate"], step


def pretrained_step(env):
    sizes = {"rollouts": GROUP, "gradient_accumulation_steps": ROLLOUTS // GROUP, "max_tool_calling_iterations": None}
    with env:
        trainer, started = wordle_trainer(env, "ours", **sizes), time.perf_counter()
        trainer.train()
    print(f"{trainer.run.log['completions/mean_length']:.0f} tokens a rollout")
    return time.perf_counter() - started


def compare(case, ours, theirs):
    return report(case, f"{ours:.2f} s to {theirs:.2f} s: {ours / theirs:.2f} times", "<= 1.25", ours <= 1.25 * theirs)


def main():
    world = AgentEnv.local("wordle", reduced_tasks(), world_kwargs={"expert_lapses": 0.5})
    with world, AgentEnv.agent(play_wordle, reduced_tasks()) as agent, tempfile.TemporaryDirectory() as folder:
        runs = {"world": learn(world, world, Path(folder, "world"))}
        runs["agent"] = learn(agent, world, Path(folder, "agent"), Path(folder, "world", "warm_start"))
    met = [
        report(f"solve rate, {name}", f"{before:.3f} -> {after:.3f}", ">= +0.10", after - before >= 0.1)
        for name, (before, after, _) in runs.items()
    ]
    met.append(compare("a step of the tiny policy, agent to world", runs["agent"][2], runs["world"][2]))
    envs = AgentEnv.agent(play_wordle, Wordle.default_tasks()), AgentEnv.local(Wordle)
    return all([*met, compare("a step of SmolLM2-135M, agent to world", *map(pretrained_step, envs))])


if __name__ == "__main__":
    raise SystemExit(not main())
