"""Teach a support agent to follow a policy, in conversations with a scripted customer.

    accelerate launch recipes/grpo_support.py [--model NAME] [any flag of GRPOConfig]

Without a GPU, a tiny policy learns from scratch. The expert often ignores the policy, and GRPO teaches it when to
refuse. The evaluations use orders that no training task has. Expect it to solve about 0.55 of them before GRPO, and
0.73 to 0.83 after it.
"""

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Options, Run, parse_command_line


def main() -> None:
    options, config = parse_command_line("support", Options)
    settings = options.env_keywords(
        world_kwargs={"expert_lapses": 0.75 if options.from_scratch else 0.0},
        offer_end_turn=False,  # The agent talks in plain text, as it would once it is served.
        trace_dir=f"{config.output_dir}/traces",
    )
    with AgentEnv.local("support", **settings) as env, Run(env, options, config) as run:
        run.all_steps()


if __name__ == "__main__":
    main()
