"""How long 100,000 tasks take to load in each format, what a table of a million rows costs, and how long the
generated worlds take to open."""

import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import yaml
from datasets import Dataset

from agentenv_trl import AgentEnv
from benchmarks.figures import report

TASKS = 100_000
LOAD_SECONDS = 10
OPEN_SECONDS = 1
TABLE_SECONDS = 20
TABLE_GIGABYTES = 1.5


def make_rows(count):
    rules = [{"role": "default", "action": "disable", "tools": ["simulate"]}]
    return [
        {
            "id": f"day-{n}",
            "prompt": f"Trade the battery on day {n}, for the most profit.",
            "config": {"prices": [n % 50, 20, 61], "capacity": 1 + n % 4},
            "access": rules if n % 4 == 0 else None,
        }
        for n in range(count)
    ]


def write_files(rows, folder):
    paths = {kind: folder / f"tasks.{kind}" for kind in ("jsonl", "json", "yaml", "csv", "parquet")}
    texts = [json.dumps({name: value for name, value in row.items() if value}) for row in rows]
    paths["jsonl"].write_text("\n".join(texts))
    paths["json"].write_text("[" + ",\n".join(texts) + "]")
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    paths["yaml"].write_text(yaml.dump(json.loads(paths["json"].read_text()), Dumper=dumper))
    with paths["csv"].open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "prompt", "config.prices", "config.capacity", "access"])
        for row in rows:
            writer.writerow(
                [row["id"], row["prompt"], *row["config"].values(), row["access"] and json.dumps(row["access"])]
            )
    Dataset.from_list(rows).to_parquet(paths["parquet"])
    return paths


def timed(label, make, target):
    started = time.perf_counter()
    with make() as env:
        seconds, count = time.perf_counter() - started, len(env.tasks)
    print(f"{label}: {count:,} tasks in {seconds:.2f} s (target {target} s): {'met' if seconds < target else 'missed'}")
    return seconds < target


def open_table(path):
    """The CPU seconds from the file to `env.dataset`, and the peak memory of the whole process in GB."""
    started = time.process_time()
    with AgentEnv.from_dataset(path, reward="numeric") as env:
        assert len(env.dataset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - started, peak / 1e9


def large_table(count, folder):
    with (path := folder / "questions.jsonl").open("w") as file:
        for n in range(count):
            question = f"Ann has {n} pens and buys {n % 97} more. How many has she?"
            print(json.dumps({"question": question, "answer": str(n + n % 97)}), file=file)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds, gigabytes = pool.apply(open_table, [path])
    case = f"A table of {count:,} rows"
    return [
        report(f"{case}: CPU time", f"{seconds:.1f} s", f"{TABLE_SECONDS} s", seconds < TABLE_SECONDS),
        report(f"{case}: peak memory", f"{gigabytes:.2f} GB", f"{TABLE_GIGABYTES} GB", gigabytes < TABLE_GIGABYTES),
    ]


def main(count=TASKS):
    met = [timed(name, partial(AgentEnv.local, name), OPEN_SECONDS) for name in ("sudoku", "grid")]
    with tempfile.TemporaryDirectory() as folder:
        met += large_table(10 * count, Path(folder))  # This comes first, since a child inherits its parent's peak.
        rows = make_rows(count)
        inputs = {**write_files(rows, Path(folder)), "dicts": rows, "Dataset": Dataset.from_list(rows)}
        met += [timed(kind, partial(AgentEnv.local, "grid", tasks), LOAD_SECONDS) for kind, tasks in inputs.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
