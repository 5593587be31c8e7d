"""Plays many remote games through cut connections, stalls, garbage frames and a killed server.

    python -m benchmarks.remote_faults [--games 2000] [--batch 200] [--kinds served plain]

Each game that was hit must be unscored, or crash if its step stalls while the server answers pings. Every other must
have its exact reward, no step may reach the server twice, and threads, sockets and the server's sessions must return to
where they began. It runs against a world served by this package, and against a plain server made with `openenv`.
Linux only: it counts sockets in /proc.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import random
import socket
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from agentenv_trl import AgentEnv, Outcome, Task, World, tool
from agentenv_trl.core import runtime
from agentenv_trl.core.threads import retire_idle_threads
from benchmarks.figures import report
from benchmarks.remote_servers import ServerProcess, plain_app, run

KINDS = ("served", "plain")
MOVES = 3
BLOWS = ("cut", "half_frame", "stall", "not_json", "not_a_frame", "wrong_type")
TASKS = [Task(id=str(number), prompt="Add three numbers.", config={"start": number}) for number in range(50)]
_steps: Counter[str] = Counter()

Game = tuple[Task, list[int], list[str]]  # the task, the amounts to add, and each step's note


class Adder(World):
    """Its reward tells the task, and which amounts were added in which order. It echoes each step's note."""

    async def reset(self, task: Task) -> None:
        self.total, self.moves = task.config["start"], 0

    @tool
    async def add(self, amount: int, note: str) -> str:
        """Add a digit."""
        _steps[note] += 1
        self.total, self.moves = 10 * self.total + amount, self.moves + 1
        if self.moves == MOVES:
            self.finish()
        return note

    async def score(self, reply: str) -> float:
        return float(self.total)


def serve_adder(kind: str, port: int) -> None:
    from openenv.core.env_server.types import Action

    from agentenv_trl.serve import build_app

    class Add(Action):
        amount: int
        note: str

    class PlainAdder:
        def reset(self, start: int) -> None:
            self.total, self.moves = start, 0

        def step(self, action: Add) -> tuple[str, float, bool]:
            _steps[action.note] += 1
            self.total, self.moves = 10 * self.total + action.amount, self.moves + 1
            return action.note, self.total, self.moves == MOVES

    app = build_app(AgentEnv.local(Adder, TASKS)) if kind == "served" else plain_app(PlainAdder, Add)

    @app.get("/usage")
    async def held() -> dict[str, int]:
        retire_idle_threads()  # as they would be after a minute. A thread that is stuck stays, and is counted.
        repeated = sum(count > 1 for count in _steps.values())
        return {**usage(), "sessions": app.state.server.active_sessions, "steps sent twice": repeated}

    run(app, port)


def usage() -> dict[str, int]:
    sockets = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets += os.readlink(descriptor).startswith("socket:")
    return {"threads": threading.active_count(), "sockets": sockets}


async def _strike(blow: str, chunk: bytes, client: asyncio.StreamWriter) -> None:
    def frame(text: bytes) -> bytes:
        return bytes([0x81, len(text)]) + text

    garbage = {"not_json": frame(b"<html>"), "wrong_type": frame(b"[1]"), "not_a_frame": b"\xff" * 64}
    if blow in garbage:
        client.write(garbage[blow] + chunk)
    elif blow == "half_frame":
        client.write(chunk[: len(chunk) // 2])
        client.close()
    elif blow == "cut":
        client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.transport.abort()


@contextlib.contextmanager
def saboteur(port: int) -> Iterator[str]:
    """A TCP proxy. A reply that echoes `<cut>`, `<stall>` and so on meets that fate, after its step has been taken."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, strikes: bool) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while chunk := await reader.read(2**16):
                if blow := next((blow for blow in BLOWS if strikes and f"<{blow}>".encode() in chunk), None):
                    await _strike(blow, chunk, writer)
                else:
                    writer.write(chunk)

    async def join(client_reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(client):
            server_reader, server = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(client_reader, server, False), copy(server_reader, client, True))

    loop = asyncio.new_event_loop()
    proxy = loop.run_until_complete(asyncio.start_server(join, "127.0.0.1", 0, backlog=2048))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        proxy.close()
        loop.close()


def deal(number: int, rng: random.Random, blows: Sequence[str]) -> Game:
    notes = [f"{number}.{move}" for move in range(MOVES)]
    if blows and number % 5 == 0:
        notes[rng.randrange(MOVES)] += f"<{blows[number // 5 % len(blows)]}>"
    return rng.choice(TASKS), [rng.randrange(10) for _ in notes], notes


def play(env: AgentEnv, games: list[Game], server: ServerProcess | None = None) -> list[Outcome]:
    """A batch in lockstep, as a trainer plays it. `server` is killed after the first move, and started again."""
    suite = env.suites[0]
    episodes = [suite.start(env.tasks[task.id]) for task, _, _ in games]
    name = next(iter(episodes[0].tools))
    for move in range(MOVES):
        arguments = [{"amount": amounts[move], "note": notes[move]} for _, amounts, notes in games]
        for call in [episode.call(name, its) for episode, its in zip(episodes, arguments, strict=True)]:
            call.result()
        if server is not None and move == 0:
            server.restart()
    outcomes = [end.result() for end in [episode.end() for episode in episodes]]
    for episode in episodes:
        episode.closed.result()
    return outcomes


def is_right(game: Game, outcome: Outcome, killed: bool) -> bool:
    task, amounts, notes = game
    if "<stall>" in "".join(notes):
        return outcome.reward == 0 and outcome.crash is not None
    if killed or "<" in "".join(notes):
        return outcome.reward is None and outcome.fault is not None
    exact = float(f"{task.config['start']}{''.join(map(str, amounts))}")
    return outcome.reward == exact and [call.result for call in outcome.calls] == notes


def settled(server: ServerProcess, start: dict[str, int]) -> dict[str, int]:
    """What both sides hold, once it is back to `start` or after a wait: another process's clean-up sends no event."""
    deadline = time.monotonic() + 30
    while True:
        theirs = httpx.get(f"http://127.0.0.1:{server.port}/usage", trust_env=False).json()
        now = {**{f"client {k}": v for k, v in usage().items()}, **{f"server {k}": v for k, v in theirs.items()}}
        if all(now[name] <= start[name] for name in start) or time.monotonic() > deadline:
            return now
        time.sleep(0.1)


def endure(kind: str, games: int, batch: int, deadline: float) -> bool:
    rng, causes, wrong = random.Random(0), Counter[str](), 0
    with ServerProcess("benchmarks.remote_faults", "--serve", kind) as server, saboteur(server.port) as url:
        runtime.run(asyncio.sleep(0))  # the event loop stays, with its thread and its two sockets
        sockets = usage()["sockets"]
        options: dict[str, Any] = {"tool_timeout": deadline, "wake_timeout": 120, "tasks": TASKS, "reward": "last"}
        with AgentEnv(url, **options) as env:
            play(env, [deal(-1, rng, ())])  # and so does the server's
        start = settled(server, {"server sessions": 0, "client sockets": sockets})
        with AgentEnv(url, **options) as env:
            for index, first in enumerate(range(0, games, batch)):
                blows = [blow for blow in BLOWS if blow != "stall" or index % 3 == 2]  # a stall costs a whole deadline
                dealt = [deal(number, rng, blows) for number in range(first, min(first + batch, games))]
                killed = index == 1
                for game, outcome in zip(dealt, play(env, dealt, server if killed else None), strict=True):
                    causes[outcome.failure.cause if outcome.failure else "scored"] += 1
                    wrong += not is_right(game, outcome, killed)
        end = settled(server, start)
    print(f"{kind} server, {games} games: {dict(causes.most_common())}")
    rows = [("wrong outcomes", wrong, 0), *((name, end[name], start[name]) for name in start)]
    met = [report(f"{kind}: {name}", figure, f"<= {target}", figure <= target) for name, figure, target in rows]
    return all(met)


def main(games: int = 2000, batch: int = 200, kinds: Sequence[str] = KINDS, deadline: float = 5) -> bool:
    logger = logging.getLogger("agentenv_trl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        met = [endure(kind, games, batch, deadline) for kind in kinds]
    finally:
        logger.setLevel(level)
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--games", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        serve_adder(flags.serve[0], int(flags.serve[1]))
    else:
        sys.exit(not main(flags.games, flags.batch, flags.kinds))
