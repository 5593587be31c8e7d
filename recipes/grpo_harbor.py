"""Teach a model to work in a terminal, on small repair and shell tasks in Harbor's format.

    accelerate launch recipes/grpo_harbor.py [--model NAME] [--teacher NAME] [any flag of GRPOConfig]

It needs bubblewrap, and Podman, Buildah or Docker to build ten small images once. harbor_tasks.py writes the tasks.
The warm start learns from their solutions, or else from the teacher. With `-o agent=mini-swe-agent`, that program plays
instead of the tool `bash`.

The held-out tasks come from the same ten families as the training tasks, with the same wording, commands and images.
Only the file that they name is new. So a gain shows that the model applies these ten commands, and no wider skill.
Expect SmolLM2-135M to go from 0 to over 0.95 with a teacher, at the sizes in benchmarks/taught_smollm.py. Its own
defaults on a CPU only try the path.
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Options, Run, parse_command_line

SIZES = {"eval_games": 80, "base_games": 20}


@dataclass
class TaskOptions(Options):
    variants: int = field(default=8, metadata={"help": "Tasks in each of the ten families, from 4 to 24."})
    base_image: str = field(default="", metadata={"help": "The image that the tasks start from, in place of bash:5.2."})


def main() -> None:
    options, config = parse_command_line("harbor", TaskOptions, scratch=SIZES, pretrained=SIZES)
    settings = options.env_keywords(tool_timeout=10, trace_dir=f"{config.output_dir}/traces")
    with tempfile.TemporaryDirectory() as folder:
        script = [sys.executable, str(Path(__file__).with_name("harbor_tasks.py")), folder]
        base = ["--base", options.base_image] if options.base_image else []
        subprocess.run([*script, "--variants", str(options.variants), *base], check=True)
        with AgentEnv.harbor(folder, **settings) as env:
            # A task has one solution, so more games than tasks would teach nothing more.
            options.warm_start_games = min(options.warm_start_games, len(env.dataset))
            with Run(env, options, config) as run:
                run.all_steps()


if __name__ == "__main__":
    main()
