"""Write small repair and terminal tasks in Harbor's format, for grpo_harbor.py or for Harbor itself.

    python recipes/harbor_tasks.py FOLDER [--variants 8] [--base IMAGE]

There are ten families, and every fourth variant of each is held out. A family's variants share their wording, the form
of their solution and their image, which holds the files of them all. They differ in the file that they name, and in
its content. So a gain on the held-out tasks shows ten commands learned and applied to new files, and no wider skill.
The verdict runs in a fresh sandbox and only reads what the model left in /app, so none of the model's code runs in it.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

BASE = "docker.io/library/bash:5.2"
"""Any image with a POSIX shell and the usual tools will do."""
NAMES = [
    "mail", "shop", "chat", "news", "auth", "cart", "blog", "maps", "cache", "video", "search", "orders",
    "photo", "music", "forum", "wiki", "stock", "games", "notes", "queue", "users", "sales", "books", "radio",
]  # fmt: skip
HOLD_OUT_EVERY = 4

CONFIG = """\
schema_version = "1.4"
artifacts = ["/app"]

[metadata]
category = "{family}"

[environment]
network_mode = "no-network"
memory_mb = 1024
storage_mb = 256

[agent]
timeout_sec = 300

[verifier]
timeout_sec = 30
environment_mode = "separate"
"""
TEST = """\
#!/bin/sh
# Each file under expected/ must be in /app with that text. This covers the files that the task does not name.
cd /app && reward=1 || reward=0
for file in $(cd /tests/expected && find . -type f); do
    [ -f "$file" ] && [ "$(cat "$file")" = "$(cat "/tests/expected/$file")" ] || {{ echo "$file is wrong"; reward=0; }}
done
{condition} || {{ echo 'This does not hold: {condition}'; reward=0; }}
echo $reward > /logs/verifier/reward.txt
"""


class Problem(NamedTuple):
    instruction: str
    solution: str
    files: dict[str, list[str]]
    """The lines of each file at the start."""
    changes: dict[str, list[str] | None]
    """What differs at the end. `None` is for a file that must be gone."""
    condition: str = "true"


def count(name: str, rng: random.Random) -> Problem:
    lines = rng.sample(NAMES, rng.randint(3, 20))
    return Problem(
        f"Count the lines of {name}.txt. Write only the number to count.out.",
        f"wc -l < {name}.txt > count.out",
        {f"{name}.txt": lines},
        {"count.out": [str(len(lines))]},
    )


def errors(name: str, rng: random.Random) -> Problem:
    lines = [f"{level} job {rng.randrange(100)}" for level in rng.sample(["INFO", "WARN", "ERROR"] * 2, 6)]
    return Problem(
        f"Copy the lines of {name}.log that contain ERROR to errors.out.",
        f"grep ERROR {name}.log > errors.out",
        {f"{name}.log": lines},
        {"errors.out": [line for line in lines if "ERROR" in line]},
    )


def order(name: str, rng: random.Random) -> Problem:
    lines = ["zone", *rng.sample(NAMES, 5)]
    return Problem(
        f"Sort the lines of {name}.txt, and write them to sorted.out.",
        f"sort {name}.txt > sorted.out",
        {f"{name}.txt": lines},
        {"sorted.out": sorted(lines)},
    )


def column(name: str, rng: random.Random) -> Problem:
    rows, number = [rng.sample(NAMES, 3) for _ in range(4)], rng.randint(1, 3)
    return Problem(
        f"Write column {number} of {name}.csv to column.out.",
        f"cut -d, -f{number} {name}.csv > column.out",
        {f"{name}.csv": [",".join(row) for row in rows]},
        {"column.out": [row[number - 1] for row in rows]},
    )


def rename(name: str, rng: random.Random) -> Problem:
    lines = [f"workers: {rng.randint(1, 64)}"]
    return Problem(
        f"The service cannot find its settings. Rename {name}.yml to {name}.yaml.",
        f"mv {name}.yml {name}.yaml",
        {f"{name}.yml": lines},
        {f"{name}.yml": None, f"{name}.yaml": lines},
    )


def unlock(name: str, rng: random.Random) -> Problem:
    return Problem(
        f"A stale lock blocks a job. Delete {name}.lock, and keep the other locks.",
        f"rm {name}.lock",
        {f"{name}.lock": [str(rng.randrange(100, 9999))]},
        {f"{name}.lock": None},
    )


def permission(name: str, rng: random.Random) -> Problem:
    return Problem(
        f"./{name}.sh fails with `Permission denied`. Repair it, and change no other file.",
        f"chmod +x {name}.sh",
        {f"{name}.sh": ["#!/bin/sh", f"echo {name} {rng.randrange(100)}"]},
        {},
        f'[ "$(find . -type f -perm -100)" = ./{name}.sh ]',
    )


def port(name: str, rng: random.Random) -> Problem:
    old, new = rng.sample(range(3000, 9000), 2)
    return Problem(
        f"{name}.conf has the wrong port. Change {old} to {new}.",
        f"sed -i s/{old}/{new}/ {name}.conf",
        {f"{name}.conf": [f"name={name}", f"port={old}"]},
        {f"{name}.conf": [f"name={name}", f"port={new}"]},
    )


def typo(name: str, rng: random.Random) -> Problem:
    wrong = rng.choice(["ehco", "ecoh", "echp", "eho"])
    return Problem(
        f"{name}.sh fails with `{wrong}: not found`. Change that word to `echo`.",
        f"sed -i s/{wrong}/echo/ {name}.sh",
        {f"{name}.sh": ["#!/bin/sh", f"{wrong} {name}"]},
        {f"{name}.sh": ["#!/bin/sh", f"echo {name}"]},
    )


def restore(name: str, rng: random.Random) -> Problem:
    lines = [f"[{name}]", f"limit={rng.randrange(1000)}"]
    return Problem(
        f"{name}.ini is corrupt. Restore it from backup/{name}.ini, and keep the backup.",
        f"cp backup/{name}.ini {name}.ini",
        {f"{name}.ini": ["???"], f"backup/{name}.ini": lines},
        {f"{name}.ini": lines},
    )


FAMILIES = (count, errors, order, column, rename, unlock, permission, port, typo, restore)


def write_family(folder: Path, family: Callable[[str, random.Random], Problem], variants: int, base: str) -> None:
    rng = random.Random(family.__name__)
    problems = {name: family(name, rng) for name in rng.sample(NAMES, len(NAMES))[:variants]}
    start = {path: lines for problem in problems.values() for path, lines in problem.files.items()}
    for number, (name, problem) in enumerate(problems.items(), 1):
        end = start | problem.changes
        conditions = [f"[ ! -e {path} ]" for path, lines in end.items() if lines is None] or [problem.condition]
        texts = {
            "instruction.md": problem.instruction + "\n",
            "task.toml": CONFIG.format(family=family.__name__),
            "environment/Dockerfile": f"FROM {base}\nCOPY app /app\nWORKDIR /app\n",
            "solution/solve.sh": f"#!/bin/sh\n{problem.solution}\n",
            "tests/test.sh": TEST.format(condition=" && ".join(conditions)),
        }
        for parent, files in (("environment/app", start), ("tests/expected", end)):
            texts |= {f"{parent}/{path}": "\n".join(lines) + "\n" for path, lines in files.items() if lines}
        task = folder / ("train" if number % HOLD_OUT_EVERY else "eval") / f"{family.__name__}-{name}"
        for path, text in texts.items():
            (task / path).parent.mkdir(parents=True, exist_ok=True)
            (task / path).write_text(text, encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--variants", type=int, default=8, help=f"tasks in each family, from 4 to {len(NAMES)}")
    parser.add_argument("--base", default=BASE, help="the image that each Dockerfile starts from")
    arguments = parser.parse_args()
    if not HOLD_OUT_EVERY <= arguments.variants <= len(NAMES):
        parser.error(f"--variants takes a number from {HOLD_OUT_EVERY} to {len(NAMES)}")
    if arguments.folder.exists() and not (arguments.folder.is_dir() and not any(arguments.folder.iterdir())):
        parser.error(f"{arguments.folder} is in use. Name a new folder.")
    for family in FAMILIES:
        write_family(arguments.folder, family, arguments.variants, arguments.base)


if __name__ == "__main__":
    main()
