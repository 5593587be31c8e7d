"""A report of 100,000 episodes must stay usable: python -m benchmarks.report_size"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from agentenv_trl import Call, Ending, Fault, Outcome, Task
from agentenv_trl.inspect.reports import report as write_report
from agentenv_trl.rollout.results import EpisodeRecord
from agentenv_trl.runs.trace_writer import TraceWriter
from agentenv_trl.worlds import wordle
from benchmarks.figures import report
from tests.inspect.browsers import find_browser, launch

EPISODES, GROUP, BATCH = 100_000, 8, 128


def made_up_episode(rng: random.Random, task: Task, skill: float) -> tuple[Outcome, list[dict]]:
    """A game of Wordle with some reasoning in random words, which compresses worse than a model's."""
    words, secret, solved = wordle.secret_words(), task.config["secret"], rng.random() < skill
    guesses = [*rng.sample(words, rng.randint(1, 5)), secret] if solved else rng.sample(words, 6)
    calls = tuple(
        Call("guess", {"word": word}, f"{word}: {wordle.feedback(word, secret)}.", seconds=rng.expovariate(50))
        for word in guesses
    )
    seconds = {"queue": 0, "reset": rng.expovariate(20), "tools": sum(call.seconds for call in calls), "score": 0.01}
    if rng.random() < 0.004:
        fault = Fault("tool_timeout", "no answer within 60 s", "guess")
        outcome = Outcome(task, Ending.FAULT, None, fault=fault, calls=calls, seconds=seconds)
    else:
        ending = Ending.FINISHED if solved or rng.random() < 0.7 else Ending.TOKEN_BUDGET
        reward = 1.0 if solved else round(rng.random() * 0.4, 2)
        outcome = Outcome(task, ending, reward, solved, {"guesses": len(calls)}, calls=calls, seconds=seconds)
    messages = outcome.completion
    for message in messages[::2]:
        message["reasoning_content"] = " ".join(rng.choices(words, k=12))
    return outcome, messages


def made_up_records(episodes: int, batch: int = BATCH) -> Iterator[EpisodeRecord]:
    rng, tasks = random.Random(0), list(wordle.Wordle.default_tasks())
    for number in range(episodes):
        task = tasks[number // GROUP % len(tasks)]
        outcome, messages = made_up_episode(rng, task, 0.15 + 0.7 * (number / episodes) ** 0.6)
        yield EpisodeRecord(
            outcome, "Wordle", task.id, "train", number // batch, str(number // GROUP), None, messages, 0.002
        )


def write_run(folder: Path, episodes: int) -> float:
    """Returns the seconds spent in the writer."""
    writer, spent = TraceWriter(folder / "traces"), 0.0
    for played in made_up_records(episodes):
        started = time.perf_counter()
        writer(played)
        spent += time.perf_counter() - started
    return spent


def browser_seconds(path: Path) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    seconds = {}
    with sync_playwright() as playwright:
        page = launch(playwright, "chromium").new_page(offline=True)
        for name, action in {
            "open": lambda: page.goto(path.as_uri()),
            "filter": lambda: page.select_option("#result", "unscored"),
            "search all text": lambda: page.fill("#text", "crane"),
        }.items():
            started = time.perf_counter()
            action()
            page.locator("#transcripts[aria-busy=false]").wait_for(timeout=120_000)
            seconds[name] = time.perf_counter() - started
    return seconds


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        each = write_run(Path(folder), EPISODES) / EPISODES * 1000
        met = [report("writing one trace", f"{each:.2f} ms", "< 1 ms", each < 1)]
        started = time.perf_counter()
        path = write_report(folder)
        seconds, megabytes = time.perf_counter() - started, path.stat().st_size / 1e6
        met.append(report(f"report of {EPISODES:,} episodes: build", f"{seconds:.1f} s", "< 60 s", seconds < 60))
        met.append(report("report: size", f"{megabytes:.1f} MB", "< 25 MB", megabytes < 25))
        if find_browser("chromium") is None:
            return report("report in a browser", "not run: no chromium on PATH", "", False)
        targets = {"open": 5, "filter": 1, "search all text": 10}
        for name, seconds in browser_seconds(path).items():
            met.append(report(f"report: {name}", f"{seconds:.2f} s", f"< {targets[name]} s", seconds < targets[name]))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
