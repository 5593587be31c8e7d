"""How long a steady step waits for 32 fresh stdio servers that were started ahead, beside starting them on demand.

The server is `mcp-server-sqlite`. A step's other work is a pause, since a GPU leaves the cores free to start servers.
"""

import statistics
import time
from pathlib import Path

from agentenv_trl import AgentEnv, Task
from benchmarks.figures import report

SERVER = Path(__file__).parents[1] / ".venv-mcp-servers/bin/mcp-server-sqlite"
BATCH, STEPS, STEP_SECONDS = 32, 3, 30


def waits(start_ahead):
    servers = {"sqlite": {"command": str(SERVER), "args": ["--db-path", "shop.db"]}}
    with AgentEnv.mcp(
        servers, [Task(id="t", prompt="Go.")], score=lambda world, reply: 1, start_ahead=start_ahead
    ) as env:
        for _ in range(1 + STEPS):
            started = time.perf_counter()
            episodes = [env.suites[0].start(env.tasks["t"]) for _ in range(BATCH)]
            results = [episode.call("list_tables", {}) for episode in episodes]
            assert {result.result() for result in results} == {"[]"}
            yield time.perf_counter() - started
            for episode in episodes:
                episode.end()
            time.sleep(STEP_SECONDS if start_ahead else 0)
            for episode in episodes:
                episode.closed.result()


def main():
    ahead, on_demand = (statistics.median(list(waits(each))[1:]) for each in (True, False))
    figure = f"{ahead:.2f} s, and on demand {on_demand:.1f} s: {ahead / on_demand:.3f} times"
    return report(f"waiting for {BATCH} servers", figure, "<= 0.2", ahead / on_demand <= 0.2)


if __name__ == "__main__":
    raise SystemExit(not main())
