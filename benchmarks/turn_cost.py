"""What a turn costs the one loop after 32k tokens of history, against its cost after 1k.

A figure is the loop's CPU time from one request to the sampler to the next, as the median of four turns in each of five
games. A turn adds about 400 tokens. The tokenizer is the tests' small BPE, with Qwen3's template.
"""

import statistics
import time

from agentenv_trl.chat.renderer import Renderer
from benchmarks.figures import report
from tests.support.long_games import turn_costs
from tests.support.training import tiny_tokenizer

SHORT, LONG, TURNS, GAMES = 1000, 32_000, 4, 5
# An agent's request holds the whole history, and after a user's message the template may rewrite all of it.
TARGETS = {("world", "tool"): 1.5, ("agent", "tool"): 3, ("world", "user"): 10, ("agent", "user"): 10}


def main():
    met = []
    for (player, answer), target in TARGETS.items():
        short, long = [], []
        for _ in range(GAMES):
            costs, _ = turn_costs(Renderer(tiny_tokenizer()), player, answer, time.thread_time, LONG)
            short += [seconds for length, seconds in costs if length >= SHORT][:TURNS]
            long += [seconds for _, seconds in costs[-TURNS:]]
        early, late = statistics.median(short), statistics.median(long)
        figure = f"{late * 1000:.1f} ms / {early * 1000:.1f} ms = {late / early:.1f} x"
        case = f"{player}, a turn that follows a {answer}'s message"
        met.append(report(case, figure, f"<= {target} x", late <= target * early))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
