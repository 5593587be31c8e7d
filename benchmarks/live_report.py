"""What the live report costs a run as fast as the CPU demonstration: python -m benchmarks.live_report

A step writes the traces of real games of the demonstration's Wordle, and sleeps. The start is the CPU time of the
trainer's own first page, and of the writer up to its first. The share is all the writer's CPU time from there on, over
whole rounds of a page and the rest that follows it.
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from agentenv_trl import AgentEnv, evaluate
from agentenv_trl.inspect.reports.live import TARGET
from agentenv_trl.recipe.live_report import LiveReport
from agentenv_trl.runs.trace_reader import trace_files
from agentenv_trl.worlds.wordle import Wordle, reduced_tasks
from benchmarks.figures import report

EPISODES_A_SECOND, BATCH, GROUP, MALFORMED_EVERY = 200, 64, 8, 40
EPISODES, LONGEST_WAIT = 20_000, 30


class Page(NamedTuple):
    time: float
    cpu_seconds: float
    episodes: int


def real_games(folder: Path) -> list[dict]:
    with AgentEnv.local(Wordle, reduced_tasks(), world_kwargs={"expert_lapses": 0.5}) as env:
        evaluate(env, policy="expert", split="train", rollouts=4 * GROUP, output=folder, progress=False)
    rows = [json.loads(line) for path in trace_files(folder) for line in path.read_bytes().splitlines()]
    return sorted(rows, key=lambda row: row["task_id"])


def steps_of(games: list[dict]) -> Iterator[str]:
    """The lines of each training step. About as many games are marked malformed as in the demonstration."""
    numbered = enumerate(itertools.cycle(games))
    for step in itertools.count():
        lines = []
        for number, game in itertools.islice(numbered, BATCH):
            ending = game["ending"] if number % MALFORMED_EVERY else "malformed"
            place = {"phase": "train", "step": step, "group": str(number // GROUP), "attempt": "first"}
            lines.append(json.dumps(game | place | {"ending": ending}) + "\n")
        yield "".join(lines)


def pages_of(folder: Path, games: list[dict], earlier_episodes: int, until: int) -> tuple[float, list[Page]]:
    """The CPU time of the start, and the writer's pages up to the first that has `until` episodes."""
    steps, pages = steps_of(games), list[Page]()
    (folder / "traces").mkdir(parents=True)
    with (
        AgentEnv.local(Wordle, trace_dir=folder / "traces") as env,
        (folder / "traces/episodes-rank0.jsonl").open("a", encoding="utf-8") as traces,
    ):
        traces.writelines(itertools.islice(steps, earlier_episodes // BATCH))
        traces.flush()
        live, before = LiveReport(env, folder), time.process_time()
        path = live.start()
        in_trainer, started, written = time.process_time() - before, time.perf_counter(), path.stat().st_mtime_ns
        try:
            for done, step in enumerate(steps, 1):
                traces.write(step)
                traces.flush()
                time.sleep(max(0, started + done * BATCH / EPISODES_A_SECOND - time.perf_counter()))
                if written != (written := path.stat().st_mtime_ns):
                    (writer,) = psutil.Process().children()
                    pages.append(Page(written / 1e9, sum(writer.cpu_times()[:2]), earlier_episodes + done * BATCH))
                    if pages[-1].episodes >= until:
                        break
        finally:
            live.close()
    return in_trainer + pages[0].cpu_seconds, pages


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        games = real_games(folder / "games")
        start, pages = pages_of(folder / "new", games, 0, until=EPISODES)
        restart, _ = pages_of(folder / "resumed", games, EPISODES, until=0)
    for earlier, page in itertools.pairwise(pages):
        cost, wait = page.cpu_seconds - earlier.cpu_seconds, page.time - earlier.time
        print(f"{page.episodes:>7,} episodes: after {wait:4.1f} s, a page for {cost:.2f} s of CPU")
    print(f"The start takes {start:.1f} s of CPU, and {restart:.1f} s on resuming with {EPISODES:,} episodes.")
    # The last page only marks the end of the rest before it.
    share = (pages[-2].cpu_seconds - pages[0].cpu_seconds) / (pages[-1].time - pages[0].time)
    wait = max(page.time - earlier.time for earlier, page in itertools.pairwise(pages))
    case = f"live report, up to {EPISODES:,} episodes"
    met = [
        report(f"{case}: share of a core", f"{share:.2%}", f"< {TARGET:.0%}", share < TARGET),
        report(f"{case}: longest wait", f"{wait:.0f} s", f"< {LONGEST_WAIT} s", wait < LONGEST_WAIT),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
