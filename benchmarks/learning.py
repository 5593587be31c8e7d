"""The bare Wordle recipe without a GPU, on three seeds: it must end within 8 minutes, and GRPO must add 0.10."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import report

RECIPE = Path(__file__).parents[1] / "recipes/grpo_wordle.py"


def run(seed, folder):
    command = [sys.executable, "-m", "accelerate.commands.launch", RECIPE, "--seed", str(seed), "--output_dir", folder]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(done.stderr)
    summary = json.loads((folder / "summary.json").read_text())
    before, after = (summary[name]["solve_rate"] for name in ("before", "after"))
    case = f"Wordle demonstration, seed {seed}"
    quick = report(case, f"{seconds:.0f} s", "<= 480 s", seconds <= 480)
    return report(case, f"solve rate {before:.3f} to {after:.3f}", ">= +0.10", after - before >= 0.1) and quick


def main(keep_in=None):
    with tempfile.TemporaryDirectory() as scratch:
        met = [run(seed, Path(keep_in or scratch, f"seed-{seed}")) for seed in (1, 2, 3)]
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main(*sys.argv[1:2]))
