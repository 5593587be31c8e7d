"""Train on your own world: evaluate, warm start if it has an expert, GRPO, evaluate.

    accelerate launch recipes/grpo.py --source SOURCE [--tasks FILE] [--model NAME] [any flag of GRPOConfig]

SOURCE is a bundle's folder, `module:Class`, `file.py:Class`, a built-in's name or a server's URL.
`agentenv-trl train SOURCE` takes the same steps with no clone. Copy this file to change them.
"""

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Run, SourceOptions, parse_command_line


def main() -> None:
    options, config = parse_command_line("grpo", SourceOptions)
    if not options.source:
        raise SystemExit("Name a world with --source: a bundle's folder, module:Class, a built-in's name or a URL.")
    keywords = options.env_keywords(tasks=options.tasks, trace_dir=f"{config.output_dir}/traces")
    with AgentEnv.open(options.source, **keywords) as env, Run(env, options, config) as run:
        run.all_steps()


if __name__ == "__main__":
    main()
