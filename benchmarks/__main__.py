"""python -m benchmarks [NAME ...]: each benchmark in a process of its own. Exits with 1 if a target is missed."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("[a-z]*.py") if "\ndef main(" in path.read_text(encoding="utf-8"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
missed = []
for name in names:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=FOLDER.parent).returncode:
        missed.append(name)
sys.exit(f"\nMissed or failed: {', '.join(missed)}" if missed else 0)
