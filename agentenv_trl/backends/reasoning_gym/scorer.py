"""Runs reasoning-gym's scorers in one process of their own, which ends with the program.

Some scorers run the model's answer as Python. In the trainer's process, `99**98**97` would hold the interpreter for
ever, and `exit()` would leave the rollout unscored.
"""

import atexit
import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

from agentenv_trl.core.errors import WorldError

BATCH = 200
SECONDS = 10
_one_at_a_time = threading.Lock()


@functools.lru_cache(16)
def batch_of(dataset: bytes, number: int) -> Any:
    """`dataset` is a name and a config, pickled. Some datasets make all their puzzles at once, so each is small."""
    from reasoning_gym.factory import create_dataset

    name, config = pickle.loads(dataset)
    return create_dataset(name, **config | {"seed": (config.get("seed") or 0) + number * BATCH, "size": BATCH})


def score_apart(dataset: bytes, answer: str, row: dict[str, Any]) -> float:
    request, has_begun = pickle.dumps((dataset, answer, row, SECONDS)), False
    with _one_at_a_time:
        process = _process()
        try:
            process.stdin.write(request)
            process.stdin.flush()
            has_begun = bool(process.stdout.readline())
            return float(process.stdout.readline())
        except (OSError, ValueError) as error:
            _process.cache_clear()
            _end(process)
            if has_begun:  # The answer took too long, or ended the process.
                return 0.0
            raise WorldError("the process for reasoning-gym's scorers has ended", "score_error") from error


@functools.cache
def _process() -> Any:
    # In a session of its own, it does not get the Ctrl-C that is meant for a notebook's cell.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
    atexit.register(_end, process)
    return process


def _end(process: Any) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def serve() -> None:
    requests, results = open(os.dup(0), "rb"), open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    for stream in (0, 1):  # A scorer's `input` and `print` must not get at the pipes.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    while requests.peek(1):
        dataset, answer, row, seconds = pickle.load(requests)
        scorer = batch_of(dataset, 0).score_answer
        print("begun", file=results)
        signal.alarm(seconds)  # With no handler, the alarm ends the process even in the middle of C code.
        try:
            reward = float(scorer(answer, row))
        except BaseException:  # Some scorers crash on an answer of the wrong form, and that is the model's doing.
            reward = 0.0
        signal.alarm(0)
        print(reward if 0 <= reward <= 1 else float(reward > 1), file=results)
