"""How long `import agentenv_trl` takes in a new process: the median of seven."""

import statistics
import subprocess
import sys

from benchmarks.figures import report

CODE = "import time; started = time.perf_counter(); import agentenv_trl; print(time.perf_counter() - started)"


def main():
    seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", CODE])) for _ in range(7))
    return report("import agentenv_trl", f"{seconds:.2f} s", "< 0.5 s", seconds < 0.5)


if __name__ == "__main__":
    raise SystemExit(not main())
