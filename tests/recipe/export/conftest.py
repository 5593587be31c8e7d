import shutil

import pytest
import torch
from transformers import GenerationConfig

from agentenv_trl import AgentEnv, Task, World, tool
from agentenv_trl.recipe import Run, configure
from tests.support.hub import hub  # noqa: F401
from tests.support.recipes import SMALL
from tests.support.training import tiny_model, tiny_tokenizer

SYSTEM = "You count for Zoë.\nBe brief."
TASKS = [
    Task(id=str(goal), prompt=[{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Count to {goal}."}])
    for goal in range(4)
]


class Tally(World):
    @tool
    def add(self, amount: int) -> str:
        """Add to the count."""
        return "Added."

    def score(self, reply):
        return len(reply) % 5 / 4  # Rewards differ, so every step changes the weights.

    def expert(self, rng):
        yield "add", {"amount": 1}
        yield "Done."


def train(folder, model, world=Tally, tasks=TASKS, split="train", **settings):
    """Returns the run's folder."""
    small = SMALL | {"warm_start_steps": 1, "warm_start_batch_size": 1, "base_games": 0, "eval_games": 4, "lora_r": 2}
    small |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_completion_length": 8}
    small |= {"save_steps": 1, "learning_rate": 0.05, "warm_start_learning_rate": 0.05}
    options, config = configure("test", model_name_or_path=str(model), output_dir=str(folder), **small | settings)
    with (
        AgentEnv.local(world, tasks, split=split, trace_dir=folder / "traces") as env,
        Run(env, options, config) as run,
    ):
        run.warm_start()
        run.evaluate("before")
        run.train()
        run.evaluate("after")
    return folder


@pytest.fixture(scope="package")
def finished(tmp_path_factory):
    """A warm start and two steps of LoRA, on a base in bfloat16 that has defaults of its own for sampling."""
    project = tmp_path_factory.mktemp("project")
    model = tiny_model(tokenizer := tiny_tokenizer()).to(torch.bfloat16)
    own = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": tokenizer.pad_token_id}
    model.generation_config = GenerationConfig(**own)
    model.save_pretrained(project / "base")
    tokenizer.save_pretrained(project / "base")
    return train(project / "run", project / "base", temperature=0.9)


@pytest.fixture
def run(finished, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(finished, tmp_path / "run")
