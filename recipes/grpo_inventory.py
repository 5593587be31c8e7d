"""Teach a pretrained model to look things up, on two CPU cores: SmolLM2-135M-Instruct with LoRA.

    OMP_NUM_THREADS=2 accelerate launch recipes/grpo_inventory.py [--model NAME] [any flag of GRPOConfig]

The warm start teaches the look-ups, from an expert that often gives the wrong number. GRPO teaches which number to
give. The evaluations ask about machines that no training task has. Expect a solve rate of about 0.17 before GRPO, and
0.34 after it. On a CPU that has instructions for it, add --bf16.
"""

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Options, Run, parse_command_line

SIZES = {
    "base_games": 128,
    "warm_start_steps": 40,
    "warm_start_batch_size": 4,
    "eval_games": 256,
    "per_device_eval_batch_size": 64,
    "num_generations": 8,
    "per_device_train_batch_size": 32,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 192,
    "learning_rate": 2e-4,
    "max_steps": 20,
    "logging_steps": 5,
}


def main() -> None:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options, config = parse_command_line("inventory", Options, pretrained=SIZES, model=model)
    settings = options.env_keywords(
        world_kwargs={"expert_lapses": 0.75},
        offer_end_turn=False,  # A plain reply takes far fewer tokens than a call.
        trace_dir=f"{config.output_dir}/traces",
    )
    with AgentEnv.local("inventory", **settings) as env, Run(env, options, config) as run:
        run.all_steps()


if __name__ == "__main__":
    main()
