"""How long a batch of 64 waits for its judge, beside one call. The server is a mock, in a process of its own."""

import multiprocessing
import statistics
import time

from agentenv_trl import AgentEnv, Judge
from benchmarks.figures import report
from tests.support.chat_server import by_last_words, chat_server

LATENCY, BATCH, REPEATS = 1.0, 64, 5


def serve(pipe):
    with chat_server(lambda request: time.sleep(LATENCY) or by_last_words(request)) as server:
        pipe.send(server.options)
        pipe.recv()


def seconds_for(env, count):
    started = time.perf_counter()
    episodes = [env.suites[0].start(task) for task in list(env.tasks.values())[:count]]
    for episode in episodes:
        episode.reply("Go! " + "word " * 500)
    assert [episode.outcome.result().reward for episode in episodes] == [0.1] * count
    return time.perf_counter() - started


def main():
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    rows = [{"question": f"Cheer for team {number}."} for number in range(BATCH)]
    with AgentEnv.from_dataset(rows, judge=Judge("Be loud.", **ours.recv())) as env:
        one, batch = (statistics.median(seconds_for(env, count) for _ in range(REPEATS)) for count in (1, BATCH))
    ours.send("stop")
    figure = f"{batch:.2f} s, and one {one:.2f} s: {batch / one:.2f} times"
    return report(f"judging {BATCH} episodes", figure, "<= 1.5", batch / one <= 1.5)


if __name__ == "__main__":
    raise SystemExit(not main())
