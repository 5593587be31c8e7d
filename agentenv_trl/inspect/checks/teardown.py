"""A run plays a hundred thousand episodes, so each must give back what it took."""

import contextlib
import gc
import os
import tempfile
import threading
from collections.abc import Iterator

import psutil

from agentenv_trl.inspect.checks.probe import Probe, Verdict

_EPISODES = 4
_FIX = "Free it in `close`, which also runs after a failed `reset`. Files belong in `self.workspace`."


def teardown(probe: Probe) -> Verdict:
    # Where another check crashed a Ray actor, `close` never got to run.
    probe.log.failed_teardowns = [f for f in probe.log.failed_teardowns if not f.cause.startswith("actor_")]
    with _own_temporary_folder() as folder:
        # Collecting garbage is slow beside a loaded model, so it waits until something seems to leak.
        left = (
            not probe.log.failed_teardowns
            and _leaks(probe, folder, collect=False)
            and _leaks(probe, folder, collect=True)
        )
    if probe.log.failed_teardowns:
        return Verdict("failed", f"A teardown failed: {probe.log.failed_teardowns[0]}", "Mend `close`.")
    if left:
        return Verdict("failed", f"{2 * _EPISODES} episodes left {left} behind.", _FIX)
    unseen = "" if probe.world_class else " What the world takes in another process cannot be seen from here."
    return Verdict("passed", f"Episodes left no thread, process, connection or temporary file.{unseen}")


def _leaks(probe: Probe, folder: str, collect: bool) -> str:
    counts = []
    for _ in range(3):  # Pools and caches fill in the first round, and a leak grows in every one.
        for _ in range(_EPISODES):
            probe.replay(probe.scripts[-1])
        if collect:
            gc.collect()
        counts.append(_count_resources(folder))
    first, second, third = counts
    leaks = [kind for kind in first if min(second[kind] - first[kind], third[kind] - second[kind]) >= _EPISODES]
    return " and ".join(f"{third[kind] - first[kind]} {kind}" for kind in leaks)


def _count_resources(folder: str) -> dict[str, int]:
    process = psutil.Process()
    return {
        "threads": sum(not thread.name.startswith("agentenv-") for thread in threading.enumerate()),
        "processes": len(process.children(recursive=True)),
        "open files or connections": process.num_fds() if hasattr(process, "num_fds") else process.num_handles(),
        f"temporary files (in {folder})": len(os.listdir(folder)),
    }


@contextlib.contextmanager
def _own_temporary_folder() -> Iterator[str]:
    """Other programs fill the shared one. What a world leaves here stays, since the world may still use it."""
    folder = tempfile.mkdtemp(prefix="check-")
    before, tempfile.tempdir = tempfile.tempdir, folder
    try:
        yield folder
    finally:
        tempfile.tempdir = before
        with contextlib.suppress(OSError):
            os.rmdir(folder)
