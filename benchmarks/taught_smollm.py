"""SmolLM2-135M with a teacher, in one command: on the inventory, a table with a search tool, and Harbor tasks.

Each teacher is SmolLM2-135M with an adapter that was fitted to an expert's games on the training tasks. It is made
once, and its time is given apart. The student's time is that of its whole command, with the teacher's games and the
evaluations. Both use bf16 where the CPU has instructions for it.

    python -m benchmarks.taught_smollm [inventory] [table] [harbor]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Run, configure
from agentenv_trl.runs.stats import Estimate
from agentenv_trl.worlds.inventory import Inventory
from benchmarks import directory
from benchmarks.figures import report
from benchmarks.learning_step import apart
from benchmarks.smollm import FOLDER, HAS_BF16, MODEL
from tests.support import images

ROOT = Path(__file__).parents[1]
INVENTORY_FLAGS = "--teacher_games 256 --warm_start_steps 80 --max_steps 10 --base_games 0"
TABLE_FLAGS = (
    "-o tools=benchmarks/directory.py:search -o reward=exact --teacher_games 96 --warm_start_batch_size 4 "
    "--warm_start_steps 24 --base_games 100 --eval_games 100 --per_device_eval_batch_size 50 --max_completion_length 96"
)
HARBOR_FLAGS = (
    "--teacher_games 180 --warm_start_batch_size 4 --warm_start_steps 60 --base_games 60 --eval_games 120 "
    "--per_device_eval_batch_size 60 --max_completion_length 128 --per_device_train_batch_size 32 "
    "--gradient_accumulation_steps 1 --num_generations 8 --learning_rate 2e-4 --max_steps 10"
)


def fit_teacher(open_env, folder, steps):
    settings = {"warm_start_steps": steps, "warm_start_batch_size": 4, "bf16": HAS_BF16}
    options, config = configure("teacher", model_name_or_path=MODEL, output_dir=str(folder), **settings)
    with open_env() as env, Run(env, options, config) as run:
        run.warm_start()


def teacher_for(name, open_env, steps):
    folder = FOLDER.with_name(f"{name}_teacher_{steps}")
    if not (folder / "warm_start").exists():
        started = time.perf_counter()
        apart(fit_teacher, open_env, folder, steps)
        print(
            f"The teacher was fitted in {steps} steps of 4 games, in {time.perf_counter() - started:.0f} s.", flush=True
        )
    return folder / "warm_start"


def train(command, teacher, folder):
    """The seconds that the command takes, and its summary."""
    flags = ["--model", MODEL, "--teacher", teacher, "--bf16", str(HAS_BF16), "--output_dir", folder]
    started = time.perf_counter()
    subprocess.run([sys.executable, *command, *flags], cwd=ROOT, check=True)
    return time.perf_counter() - started, json.loads((folder / "summary.json").read_text())


def solve_rate(evaluation):
    return Estimate(evaluation["solve_rate"], *evaluation["intervals"]["solve_rate"])


def gains(name, seconds, summary):
    """If the two intervals are apart, that of their difference excludes 0."""
    base, after = solve_rate(summary["base"]), solve_rate(summary["after"])
    return report(f"{name}: after {seconds:.0f} s", f"{after:.2f}", f"above {base.high:.2f}", after.low > base.high)


def inventory(folder):
    command = ["recipes/grpo_inventory.py", *INVENTORY_FLAGS.split()]
    teacher = teacher_for("inventory", partial(AgentEnv.local, Inventory, offer_end_turn=False), 170)
    seconds, summary = train(command, teacher, folder)
    overall, harder = (summary["after"][name] for name in ("solve_rate", "world/solved_with_two_look_ups"))
    return [
        report("inventory: the whole command", f"{seconds:.0f} s", "<= 3600 s", seconds <= 3600),
        report("inventory: held-out solve rate", f"{overall:.3f}", ">= 0.8", overall >= 0.8),
        report("inventory: the same, with two look-ups", f"{harder:.3f}", ">= 0.7", harder >= 0.7),
    ]


def table(folder):
    (path := folder.with_suffix(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in directory.ROWS))
    command = ["-m", "agentenv_trl", "train", path, *TABLE_FLAGS.split()]
    teacher = teacher_for("directory", partial(AgentEnv.local, directory.Directory, offer_end_turn=False), 30)
    seconds, summary = train(command, teacher, folder)
    base = solve_rate(summary["base"])
    return [
        report("table: the model as it comes", f"{base:.2f}", "0", not base.value),
        gains("table", seconds, summary),
    ]


def harbor(folder):
    """The tasks start from an image that is made here, so no registry is needed."""
    os.environ.update(images.make_store(folder.with_name("images"))[1])
    tasks, sizes = folder.with_name("tasks"), ["--variants", "24"]
    subprocess.run([sys.executable, ROOT / "recipes/harbor_tasks.py", tasks, *sizes, "--base", images.BASE], check=True)
    command = ["recipes/grpo_harbor.py", *sizes, "--base_image", images.BASE, *HARBOR_FLAGS.split()]
    return [gains("harbor", *train(command, teacher_for("harbor", partial(AgentEnv.harbor, tasks), 90), folder))]


def main(*names):
    print(f"{torch.get_num_threads()} threads, {'bf16' if HAS_BF16 else 'float32'}", flush=True)
    parts = [part for part in (inventory, table, harbor) if not names or part.__name__ in names]
    with tempfile.TemporaryDirectory() as scratch:
        met = [all(part(Path(scratch, part.__name__))) for part in parts]
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main(*sys.argv[1:]))
