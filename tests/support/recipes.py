import runpy
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
SMALL = {
    "use_cpu": True,
    "warm_start_steps": 3,
    "warm_start_batch_size": 4,
    "eval_games": 8,
    "base_games": 4,
    "max_steps": 2,
    "per_device_train_batch_size": 8,
    "num_generations": 2,
    "max_completion_length": 24,
    "logging_steps": 1,
    "disable_tqdm": True,
}


def run_recipe(name, *words, **flags):
    """Run a recipe's file as a script, in this process, at small sizes."""
    path = str(ROOT / "recipes" / f"{name}.py")
    argv = [
        path,
        *map(str, words),
        *(part for key, value in (SMALL | flags).items() for part in (f"--{key}", str(value))),
    ]
    with mock.patch.object(sys, "argv", argv):
        runpy.run_path(path, run_name="__main__")
