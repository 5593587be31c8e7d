"""Train on your own world: evaluate, warm start if it has an expert, GRPO, evaluate.

    accelerate launch recipes/grpo.py --source SOURCE [--tasks FILE] [--model NAME] [any flag of GRPOConfig]

SOURCE is a bundle's folder, `module:Class`, `file.py:Class`, a built-in's name or a server's URL.
"""

from dataclasses import dataclass, field

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Options, Run, parse_command_line


@dataclass
class SourceOptions(Options):
    source: str = field(default="", metadata={"help": "A bundle, module:Class, a built-in's name or a URL."})
    tasks: str | None = field(default=None, metadata={"help": "A file of tasks, in place of the source's own."})


def main() -> None:
    options, config = parse_command_line("grpo", SourceOptions)
    if not options.source:
        raise SystemExit("Name a world with --source: a bundle's folder, module:Class, a built-in's name or a URL.")
    with AgentEnv.open(options.source, options.tasks, trace_dir=f"{config.output_dir}/traces") as env:
        Run(env, options, config).all_steps()


if __name__ == "__main__":
    main()
