"""Train one model on several worlds at once: Wordle, Sudoku, the grid's three toolsets, and Catch.

    accelerate launch recipes/grpo_multi_env.py [--env_url URL ...] [--model NAME] [any flag of GRPOConfig]

The worlds' tools differ, so `env.factory` is a dict of classes, and each row's `environment` names its own.
Without a GPU, a tiny policy learns small versions of the games from scratch, as a demonstration. Expect its solve
rate to go from about 0.6 to 0.7.
"""

from dataclasses import dataclass, field

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Options, Run, parse_command_line
from agentenv_trl.worlds.grid import grid_tasks
from agentenv_trl.worlds.sudoku import sudoku_tasks
from agentenv_trl.worlds.wordle import reduced_tasks

FOR_SERVERS = {"token", "headers", "ca_file", "wake_timeout", "full_timeout", "max_connection_age"}
FOR_SERVERS |= {"reward", "observe", "probe_each_task", "mistakes"}


@dataclass
class MixOptions(Options):
    env_url: list[str] | None = field(default=None, metadata={"help": "OpenEnv servers to add to the mix."})


def built_in_worlds(small: bool, keywords: dict) -> dict[str, AgentEnv]:
    lapses = {"expert_lapses": 0.5 if small else 0}  # An imperfect expert leaves GRPO something to learn.
    worlds = {
        "wordle": {"tasks": reduced_tasks() if small else None, "world_kwargs": lapses},
        "sudoku": {"tasks": sudoku_tasks(4, blanks=1) if small else sudoku_tasks(6, train=1000)},
        "grid": {"tasks": grid_tasks(4, capacity=1, power=1, fee=0) if small else grid_tasks(12)},
        "catch": {"world_kwargs": lapses},
    }
    shared = {name: value for name, value in keywords.items() if name not in FOR_SERVERS}
    return {name: AgentEnv.local(name, **own | shared) for name, own in worlds.items()}


def main() -> None:
    options, config = parse_command_line(
        "multi_env",
        MixOptions,
        scratch={"warm_start_steps": 1000, "max_steps": 200, "eval_games": 512},
        pretrained={"max_completion_length": 1536},
    )
    keywords = options.env_keywords()  # `-o NAME=VALUE` goes to every world that takes it
    trace_dir = keywords.pop("trace_dir", f"{config.output_dir}/traces")
    worlds = built_in_worlds(options.from_scratch, keywords)
    worlds |= {f"remote{number}": AgentEnv(url, **keywords) for number, url in enumerate(options.env_url or [], 1)}
    equal_shares = dict.fromkeys(worlds, 1)
    with AgentEnv.mix(worlds, equal_shares, trace_dir=trace_dir) as env, Run(env, options, config) as run:
        # The reduced Wordle holds no secret back, and a server that ignores seeds gets a warning of its own.
        skip = ["splits"] * options.from_scratch + ["determinism"] * bool(options.env_url)
        run.all_steps(skip)


if __name__ == "__main__":
    main()
