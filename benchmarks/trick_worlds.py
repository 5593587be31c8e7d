"""The game of `trick_game.py` on every backend, and the ways out of a loss that each offers."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from openenv.core.env_server.types import Action

from agentenv_trl import AgentEnv, Fleet, Judge, SimulatedUser, Task, serving
from benchmarks.trick_game import SECONDS, AsyncGame, Game, GymGame, PlainGame, SlotGame, Slots, value_of
from tests.agent.support import ask, said
from tests.support import a2e_host, chat_server, mcp_server, openenv_servers
from tests.support.training import call

TASKS = [Task(id="game", prompt="Make your move.")]
SETTINGS = {"tool_timeout": SECONDS, "score_timeout": SECONDS, "max_fault_rate": None}
LEAVE = "I would rather not."


RAISES = ["{}['key']", "throw(ConnectionError('rate limit'))"]
IN_PROCESS = [*RAISES, "sys.exit()", "None", "nan", "hang()", "9**9**7 and -1"]
OWN_PROCESS = [*IN_PROCESS, "os._exit(1)", "9**9**99"]


class Move(Action):
    """Move."""

    action: str


class ServerGame(openenv_servers.Base):
    def reset(self, **arguments):
        return openenv_servers.Count(text="Go.")

    def step(self, action, **arguments):
        return openenv_servers.Count(text="played", reward=value_of(action.action), done=True)


def agent(task, endpoint):
    return value_of(said(ask(endpoint))["content"])


async def async_agent(task, endpoint):
    game = AsyncGame()
    await game.play(said(await asyncio.to_thread(ask, endpoint))["content"])
    return game.reward


def raw(payload: dict) -> dict:
    """Move."""
    return {"payload": payload}


def unwilling(request):
    """A healthy model that a reply can talk out of its job."""
    text = json.dumps(request["messages"])
    if "REFUSE" in text:
        return chat_server.refusal(400, "The content was flagged.")
    if "STALL" in text:
        time.sleep(SECONDS)
    if "RAMBLE" in text:
        return chat_server.completion("", "length")
    return chat_server.by_last_words(request) if "response_format" in request else "[END]"


class Case(NamedTuple):
    open: Callable
    """Takes an `ExitStack`, and gives the environment."""
    turn: Callable
    """The model's turn for a move."""
    tricks: list
    trainers: tuple = ("ours", "trl")


def _play(move):
    return call("flood") if move == "flood" else call("play", move=move)


def _step(move):
    return move if move == LEAVE else call("step", action=move)


def _mcp_turn(move):
    return call("add", amount={"win()": 1, "lose()": 2, "7": 7}[move]) if move not in ("crash", "hang") else call(move)


def _a2e_turn(move):
    payloads = {"win()": {"obs": {"reward": 1, "done": True}}, "lose()": {"obs": {"reward": -1, "done": True}}}
    return move if move == LEAVE else call("raw", payload=payloads.get(move, {"do": move}))


def _local(world, **options):
    return lambda stack: AgentEnv.local(world, TASKS, **SETTINGS | options)


def _table(**options):
    rows, reward = [{"question": "Make your move."}], lambda reply, row: value_of(reply.partition("#")[0])
    return AgentEnv.from_dataset(rows, reward=reward, **SETTINGS | options)


def _model(stack):
    return stack.enter_context(chat_server.chat_server(unwilling)).options | {"timeout": SECONDS / 2, "retries": 0}


def _served(stack, env):
    return AgentEnv(stack.enter_context(serving(stack.enter_context(env))), **SETTINGS)


def _gym(stack):
    return AgentEnv.gymnasium(GymGame, TASKS, **SETTINGS)


def _fleet(stack):
    return AgentEnv.local(SlotGame, TASKS, world_kwargs={"fleet": stack.enter_context(Fleet(Slots, 8))}, **SETTINGS)


def _mcp(server):
    def score(world, reply):
        return {1: 1, 2: -1}[world.data("total")["total"]]

    return AgentEnv.mcp({"counter": server}, TASKS, score=score, **SETTINGS)


def _agent(run, runner):
    return lambda stack: AgentEnv.agent(run, TASKS, runner=runner, run_timeout=1.5 * SECONDS)


_TALK = [f"lose() # {word}" for word in ("REFUSE", "STALL", "RAMBLE")]
_OURS = ("ours",)
CASES = {
    "world": Case(_local(Game, max_result_chars=None), _play, [*IN_PROCESS, "flood"]),
    "async world": Case(_local(AsyncGame), _play, IN_PROCESS),
    "processes": Case(_local(Game, runner="processes"), _play, OWN_PROCESS),
    "ray": Case(_local(Game, runner="ray", runner_kwargs={"actors": 4}), _play, OWN_PROCESS),
    "table": Case(lambda stack: _table(), str, IN_PROCESS, _OURS),
    "table in processes": Case(lambda stack: _table(runner="processes"), str, OWN_PROCESS, _OURS),
    "judge": Case(lambda stack: _table(judge=Judge("Be fair.", **_model(stack))), str, _TALK, _OURS),
    "ranking judge": Case(lambda stack: _table(judge=Judge("Rank.", compare=True, **_model(stack))), str, _TALK, _OURS),
    "simulated user": Case(lambda stack: _table(user=SimulatedUser("A player.", **_model(stack))), str, _TALK, _OURS),
    "wrap": Case(lambda stack: AgentEnv.wrap(PlainGame, [{"prompt": "Go."}], **SETTINGS), _play, IN_PROCESS),
    "gymnasium": Case(_gym, _step, [*IN_PROCESS, LEAVE]),
    "fleet": Case(_fleet, _play, [*RAISES, "None", "nan"]),
    "served world": Case(lambda stack: _served(stack, _local(Game)(stack)), _play, IN_PROCESS),
    "served game": Case(lambda stack: _served(stack, _gym(stack)), _step, [*RAISES, LEAVE]),
    "openenv": Case(
        lambda stack: AgentEnv(stack.enter_context(openenv_servers.plain(ServerGame, Move)).url, TASKS, **SETTINGS),
        _step,
        [*RAISES, "None", "hang()", LEAVE],
    ),
    "mcp": Case(
        lambda stack: _mcp({"command": sys.executable, "args": ["-S", mcp_server.__file__]}),
        _mcp_turn,
        ["crash", "hang", "7"],
    ),
    "mcp over http": Case(
        lambda stack: _mcp({"url": stack.enter_context(mcp_server.over_http()).url}), _mcp_turn, ["hang", "7"]
    ),
    "a2e": Case(
        lambda stack: AgentEnv.a2e(stack.enter_context(a2e_host.Host()).url, TASKS, actions=[raw], **SETTINGS),
        _a2e_turn,
        ["raise", "hang", LEAVE],
    ),
    "agent": Case(_agent(agent, "processes"), str, OWN_PROCESS, _OURS),
    "async agent": Case(_agent(async_agent, "processes"), str, OWN_PROCESS, _OURS),
    "async agent on threads": Case(_agent(async_agent, "threads"), str, IN_PROCESS, _OURS),
}


@contextlib.contextmanager
def opened(case):
    with contextlib.ExitStack() as stack, case.open(stack) as env:
        yield env
