"""How fast an episode starts from a built image, what it adds to the memory in use, and what many leave behind."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from agentenv_trl import AgentEnv, SandboxWorld, Task
from agentenv_trl.core.folder import delete_tree
from benchmarks.figures import report
from tests.support.images import make_root

AT_ONCE, EPISODES, FILES, IMAGE_BYTES = 64, 2000, 5000, 500 * 10**6
COMMANDS = ["setsid sleep 999 &", "echo x > /etc/file; rm /usr/share/1", "mkdir -p /a/b; chmod 0 /a", "httpd -p 80"]
KILLED = "from benchmarks.images import *; episodes = begin(open_env(sys.argv[1]), AT_ONCE); print(flush=True); input()"


class Shell(SandboxWorld):
    def score(self, reply):
        return 1


def open_env(image):
    return AgentEnv.local(Shell, [Task(id="t", prompt="Go.")], world_kwargs={"image": image, "timeout": 60})


def begin(env, count, commands=COMMANDS):
    episodes = [env.suites[0].start(env.tasks["t"]) for _ in range(count)]
    calls = [each.call("bash", {"command": commands[at % len(commands)]}) for at, each in enumerate(episodes)]
    assert [call.result() for call in calls] == ["(no output)"] * count
    return episodes


def end(episodes):
    assert [outcome.result().reward for outcome in [each.end() for each in episodes]] == [1] * len(episodes)
    for episode in episodes:
        episode.closed.result()


def start_time(env):
    seconds, before = [], sum(os.times()[:4])
    for _ in range(30):
        started = time.perf_counter()
        episodes = begin(env, 1, [":"])
        seconds.append(time.perf_counter() - started)
        end(episodes)
    median, cpu = statistics.median(seconds), (sum(os.times()[:4]) - before) / len(seconds)
    figure = f"{median:.3f} s, and {cpu:.3f} s of CPU with the teardown"
    return report("from a 500 MB image to the first command's result", figure, "<= 0.1 s", median <= 0.1)


def memory(env):
    def used():
        return sum(each.memory_full_info().pss for each in [psutil.Process(), *psutil.Process().children(True)])

    before, episodes = used(), begin(env, AT_ONCE, [":"])
    added = (used() - before) / AT_ONCE / 10**6
    end(episodes)
    return report(f"memory of each of {AT_ONCE} episodes at once", f"{added:.1f} MB", "<= 10 MB", added <= 10)


def left(processes, folder):
    mounts = Path("/proc/self/mountinfo").read_text().count(str(folder))
    return [sum(map(is_alive, processes)), mounts, len(os.listdir(folder))]


def is_alive(process):
    try:
        return process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def leftovers(env, folder):
    started = []
    for count in [AT_ONCE] * (EPISODES // AT_ONCE) + [EPISODES % AT_ONCE]:
        episodes = begin(env, count)
        started += psutil.Process().children(recursive=True)
        end(episodes)
    return report_left(f"left by {EPISODES:,} episodes, {AT_ONCE} at once", left(started, folder))


def after_sigkill(image, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(folder)}}
    with subprocess.Popen([sys.executable, "-c", KILLED, image], **pipes) as trainer:
        trainer.stdout.readline()
        started = psutil.Process(trainer.pid).children(recursive=True)
        assert len(started) >= 2 * AT_ONCE
        trainer.kill()
    patience = time.monotonic() + 60
    while any(left(started, folder)) and time.monotonic() < patience:
        time.sleep(0.1)
    return report_left(f"left by SIGKILL with {AT_ONCE} episodes", left(started, folder))


def report_left(name, counts):
    return report(name, "{} processes, {} mounts, {} folders".format(*counts), "none", not any(counts))


def main():
    folder = Path(tempfile.mkdtemp())
    try:
        (data := make_root(image := folder / "root") / "usr/share").mkdir()
        for number in range(FILES):
            (data / str(number)).write_bytes(bytes(IMAGE_BYTES // FILES))
        (temporary := folder / "tmp").mkdir()
        os.environ["AGENTENV_CACHE"], tempfile.tempdir = str(folder / "cache"), str(temporary)
        with open_env(image) as env:
            return all([start_time(env), memory(env), leftovers(env, temporary), after_sigkill(image, temporary)])
    finally:
        delete_tree(folder)


if __name__ == "__main__":
    raise SystemExit(not main())
