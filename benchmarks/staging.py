"""Staging a 2 GB file, with its checksum, must add under 50 MB of memory: python benchmarks/staging.py"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from agentenv_trl import AgentEnv, Task, Workspace, World

FILE_BYTES = 2 << 30
TARGET_MB = 50


class Weigh(World):
    def score(self, reply: str) -> float:
        return float(sum(artifact.size for artifact in Workspace(self.workspace).collect(content=True)))


def peak_mb() -> float:
    # On Linux, `ru_maxrss` starts from the parent's peak, which would hide a rise.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def stage(path: Path, checksum: str) -> tuple[float, float]:
    """Runs in a fresh process, whose peak so far is only its imports."""
    task = Task(id="big", prompt="", files=[{"src": path, "checksum": checksum}])
    with AgentEnv.local(Weigh, [task]) as env:
        before, started = peak_mb(), time.perf_counter()
        outcome = env.episode("big").result()
        if outcome.reward != FILE_BYTES:
            raise RuntimeError(f"The file was not staged: {outcome}")
        return peak_mb() - before, time.perf_counter() - started


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path, block = Path(folder) / "big.bin", os.urandom(1 << 20)
        with path.open("wb") as file:
            file.writelines(block for _ in range(FILE_BYTES // len(block)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            added, seconds = pool.submit(stage, path, Workspace.checksum(path)).result()
    met = added < TARGET_MB
    print(
        f"Staging {FILE_BYTES >> 30} GiB added {added:.1f} MB of peak memory, in {seconds:.1f} s "
        f"(target: under {TARGET_MB} MB): {'met' if met else 'missed'}"
    )
    return met


if __name__ == "__main__":
    sys.exit(not main())
