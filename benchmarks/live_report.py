"""What the live report costs a run whose steps take half a second: python -m benchmarks.live_report

The figure is the writer's CPU time over the steps' time, between two of its pages. That is the most that it could take
from a trainer on the same core. Here a step only writes its traces and sleeps, so the writer gets all that it asks for.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import psutil

from agentenv_trl import AgentEnv
from agentenv_trl.recipe.live_report import LiveReport
from agentenv_trl.worlds.wordle import Wordle
from benchmarks.figures import report
from benchmarks.report_size import made_up_records

STEP_SECONDS, BATCH, LEAST_SECONDS = 0.5, 32, 45


def writers_seconds() -> float:
    (writer,) = psutil.Process().children()
    return sum(writer.cpu_times()[:2])


def measure(folder: Path, earlier_episodes: int) -> tuple[float, float]:
    """The writer's share of the time, and the seconds from one page to the next."""
    with AgentEnv.local(Wordle, trace_dir=folder / "traces") as env:
        records, write = made_up_records(10**6, BATCH), env.suites[0].recorder
        for record in itertools.islice(records, earlier_episodes):
            write(record)
        live = LiveReport(env, folder)
        page = live.start()

        def train_until_the_next_page():
            written = page.stat().st_mtime_ns
            while page.stat().st_mtime_ns == written:
                started = time.perf_counter()
                for record in itertools.islice(records, BATCH):
                    write(record)
                time.sleep(max(0, started + STEP_SECONDS - time.perf_counter()))

        try:
            train_until_the_next_page()  # The writer starts, and reads the earlier episodes, once in a run.
            started, spent, pages = time.perf_counter(), writers_seconds(), 0
            while time.perf_counter() - started < LEAST_SECONDS:
                train_until_the_next_page()
                pages += 1
            seconds = time.perf_counter() - started
            return (writers_seconds() - spent) / seconds, seconds / pages
        finally:
            live.close()


def main() -> bool:
    met = []
    for episodes in (0, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            share, seconds = measure(Path(folder), episodes)
        figure = f"{share:.2%} of a step, a page every {seconds:.0f} s"
        met.append(report(f"live report, after {episodes:,} episodes", figure, "< 2%", share < 0.02))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
