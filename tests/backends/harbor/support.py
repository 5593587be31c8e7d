"""Writes tasks in Harbor's format. Unless one has a Dockerfile, it uses the base image, and needs no build."""

import subprocess
import sys

from agentenv_trl import check
from agentenv_trl.inspect.checks import NAMES
from tests.support.images import BASE
from tests.support.recipes import ROOT

TEST = '#!/bin/sh\n[ "$(cat /app/out)" = secret ] && r=1 || r=0\necho $r > /logs/verifier/reward.txt\n'
FILES = {
    "instruction.md": "Write the word to out.\n",
    "tests/test.sh": TEST,
    "solution/solve.sh": "#!/bin/bash\necho secret > out\n",
}


def write_task(folder, config="", files=None, environment=f'docker_image = "{BASE}"\nworkdir = "/app"\n'):
    """`config` is the rest of task.toml, and begins inside [environment]. A file of `None` is left out."""
    top, _, rest = config.rpartition("# [environment]\n")
    for name, content in ({"task.toml": f"{top}[environment]\n{environment}{rest}"} | FILES | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def write_our_tasks(folder, variants):
    script = ROOT / "recipes/harbor_tasks.py"
    subprocess.run([sys.executable, script, folder, "--variants", str(variants), "--base", BASE], check=True)
    return folder


def play(env, *commands, task_id=None):
    """The outcome of an episode with these calls."""
    episode = env.episode(task_id or next(iter(env.tasks)))
    for command in commands:
        episode.call("bash", command=command)
    return episode.result()


def only_check(env, name):
    return check(env, skip=set(NAMES) - {name})[name]
