"""What a call in an open sandbox costs beside a new Python, and what many sandboxes leave behind."""

import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import psutil

from agentenv_trl import AgentEnv, Sandbox, SandboxWorld, Task
from benchmarks.figures import report

AT_ONCE, EPISODES = 64, 2000
CODES = [
    "import subprocess; subprocess.Popen(['sleep', '999'], start_new_session=True)",
    "open('file', 'w').write('x' * 1000)",
    "import os; os._exit(1)",
    "import os; os.makedirs('a/b'); os.chmod('a', 0)",
]


class Shell(SandboxWorld):
    def score(self, reply):
        return 1


def call_time():
    # The fresh Python is the base installation's, which starts faster than one with this project's packages.
    command = [sys._base_executable, "-c", "print(1 + 1)"]
    with tempfile.TemporaryDirectory() as folder, Sandbox(folder) as sandbox:
        assert sandbox.python("print(1 + 1)") == "2"
        ways = (
            lambda: sandbox.python("print(1 + 1)"),
            lambda: subprocess.run(command, capture_output=True, check=True),
        )
        ours, fresh = (statistics.median(timeit.repeat(way, number=1, repeat=100)) for way in ways)
    figure = f"{ours * 1000:.2f} ms, and a fresh Python {fresh * 1000:.1f} ms: {ours / fresh:.3f} times"
    return report("a python call", figure, "<= 0.2", ours / fresh <= 0.2)


def play(env, count):
    episodes = [env.suites[0].start(env.tasks["t"]) for _ in range(count)]
    for result in [episode.call("python", {"code": CODES[at % len(CODES)]}) for at, episode in enumerate(episodes)]:
        result.result()
    assert [outcome.result().reward for outcome in [episode.end() for episode in episodes]] == [1] * count
    for episode in episodes:
        episode.closed.result()


def held():
    strays = sum(each.info["name"] in ("bwrap", "sleep") for each in psutil.process_iter(["name"]))
    process = psutil.Process()
    return (
        len(process.children(recursive=True)) + strays,
        process.num_fds(),
        len(list(Path(tempfile.tempdir).iterdir())),
    )


def leftovers():
    with tempfile.TemporaryDirectory() as tempfile.tempdir, AgentEnv.local(Shell, [Task(id="t", prompt="Go.")]) as env:
        play(env, 1)
        before = held()
        for count in [AT_ONCE] * (1 + EPISODES // AT_ONCE) + [EPISODES % AT_ONCE]:
            play(env, count)
        left = [now - then for now, then in zip(held(), before, strict=True)]
    figure = "{} processes, {} descriptors, {} folders".format(*left)
    return report(f"left by {AT_ONCE} at once, then {EPISODES:,} episodes", figure, "none", not any(left))


def main():
    return all([call_time(), leftovers()])


if __name__ == "__main__":
    raise SystemExit(not main())
