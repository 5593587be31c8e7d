"""The time that a server adds to a training step, beside one `.sync()` OpenEnv client for each game.

    python -m benchmarks.remote [--games 64] [--sync-games 64]

Both play the slow world of `benchmarks.waiting` on the same server, which is another process on loopback. A figure is
the time that the trainer's thread spends idle while one step generates and scores its batch.
"""

import argparse
import os
import statistics
import threading
import warnings
from types import SimpleNamespace

from agentenv_trl import AgentEnv
from benchmarks import waiting
from benchmarks.figures import report
from benchmarks.remote_servers import ServerProcess, run

SPEED_UP = 20
SPARE_THREADS = 4
"""This package's loop, TRL's, and a look-up of the host's name, however many games there are."""


def sync_clients(url):
    """The environment as TRL's examples write it."""
    from openenv.core.generic_client import GenericEnvClient

    clients = []

    class SyncClient:
        def reset(self, **row):
            self.client, self.reward = GenericEnvClient(base_url=url).sync(), None
            clients.append(self.client)
            self.client.connect()
            self.client.reset(index=0)

        def work(self) -> str:
            """Do some work."""
            step = self.client.step({"type": "call_tool", "tool_name": "work", "arguments": {}})
            self.reward = step.reward
            return step.observation["result"]["data"]

        def get_reward(self):
            return self.reward

    def close():  # after the timing, which favours this side
        for client in clients:
            client.close()

    return SimpleNamespace(dataset=waiting.plain().dataset, factory=SyncClient, close=close)


def measure(make_env, trainer, games, repeats):
    """The seconds that the worlds add, and the most threads that they add."""
    counts, stop = [], threading.Event()

    def watch():
        while not stop.wait(0.02):
            counts.append(threading.active_count())

    def step():
        before = threading.active_count()
        counts.clear()
        return waiting.idle_seconds(make_env, trainer, games), max(counts) - before

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, threads = zip(*[step() for _ in range(repeats)], strict=True)
    finally:
        stop.set()
        watcher.join()
    return statistics.median(seconds), max(threads)


def main(games=64, sync_games=None):
    """With fewer `sync_games` than `games`, that side's wait is scaled up: it plays them one after another."""
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    warnings.simplefilter("ignore", FutureWarning)
    sync_games, met = sync_games or games, []
    with ServerProcess("benchmarks.remote", "--serve") as server:
        url = f"http://127.0.0.1:{server.port}"
        seconds, threads = measure(lambda: sync_clients(url), "trl", sync_games, repeats=1)
        print(f".sync() clients, {sync_games} games: {seconds:.1f} s, {threads} threads", flush=True)
        theirs, scaled = seconds * games / sync_games, "" if sync_games == games else " (scaled)"
        for trainer in ("trl", "ours"):
            seconds, threads = measure(lambda: AgentEnv(url), trainer, games, repeats=3)
            case, ratio = f"remote, {games} games, {trainer}", theirs / seconds
            figure = f"{seconds:.2f} s = {ratio:.1f} x less wait{scaled}"
            met.append(report(case, figure, f">= {SPEED_UP} x", ratio >= SPEED_UP))
            met.append(report(case, f"{threads} threads", f"<= {SPARE_THREADS}", threads <= SPARE_THREADS))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--games", type=int, default=64)
    parser.add_argument("--sync-games", type=int, help="about 2 s each; as many as --games by default")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve is None:
        raise SystemExit(not main(flags.games, flags.sync_games))
    from agentenv_trl.serve import build_app

    run(build_app(AgentEnv.local(waiting.Slow, waiting.TASKS)), flags.serve)
