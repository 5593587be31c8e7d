"""Teach a model Wordle: evaluate, warm start, GRPO, evaluate.

    accelerate launch recipes/grpo_wordle.py [--model NAME] [--config FILE] [any flag of GRPOConfig]

With a GPU: the full game, Qwen3-1.7B, LoRA and colocated vLLM (`--vllm_mode server` uses a vLLM server).
Without one: a demonstration, in which a tiny policy learns a reduced game from scratch. Expect its solve rate to
go from about 0.59 to 0.95.
"""

from dataclasses import dataclass, field

from agentenv_trl import AgentEnv
from agentenv_trl.env import demo
from agentenv_trl.recipe import Options, Run, parse_command_line
from agentenv_trl.textarena import connect_wordle
from agentenv_trl.worlds.wordle import reduced_tasks


@dataclass
class WordleOptions(Options):
    env_url: str | None = field(default=None, metadata={"help": "Play on this server: ours, or TextArena's."})


def main() -> None:
    options, config = parse_command_line("wordle", WordleOptions, scratch=demo.SETTINGS)
    settings = {"trace_dir": f"{config.output_dir}/traces"}
    if options.from_scratch and not options.env_url:
        # 16 words and 3 guesses. This expert often ignores the feedback, which leaves GRPO something to learn.
        settings |= {"tasks": reduced_tasks(), "world_kwargs": {"expert_lapses": 0.5}}
    settings = options.env_keywords(**settings)
    env = connect_wordle(options.env_url, **settings) if options.env_url else AgentEnv.local("wordle", **settings)
    with_expert = AgentEnv.local("wordle") if options.env_url else env  # A server has no expert.

    with env, with_expert, Run(env, options, config, with_expert) as run:
        # The reduced game holds no secret back, and TextArena ignores seeds, which gets a warning of its own.
        run.check(skip=["determinism"] if options.env_url else ["splits"] if options.from_scratch else [])
        run.evaluate_base()
        run.warm_start()
        run.evaluate("before")
        run.train()
        run.evaluate("after")
        run.report()


if __name__ == "__main__":
    main()
