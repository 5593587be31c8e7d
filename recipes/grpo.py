"""Train on your own world: evaluate, warm start if it has an expert, GRPO, evaluate.

    accelerate launch recipes/grpo.py SOURCE [--tasks FILE] [--model NAME] [any flag of GRPOConfig]

SOURCE is a built-in's name, a bundle's folder, `file.py:NAME`, a server's URL, or any other that --help-all lists.
`agentenv-trl train SOURCE` takes the same steps with no clone. Copy this file to change them.
"""

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Run, SourceOptions, parse_command_line


def main() -> None:
    options, config = parse_command_line("grpo", SourceOptions)
    if not options.source:
        raise SystemExit("Name what to train on, such as `wordle`. --help-all lists the kinds of source.")
    keywords = options.env_keywords(tasks=options.tasks, trace_dir=f"{config.output_dir}/traces")
    with AgentEnv.open(options.source, **keywords) as env, Run(env, options, config) as run:
        run.all_steps()


if __name__ == "__main__":
    main()
