"""One game in every form: a move is Python, and its value is the reward. `win()` earns 1 and `lose()` earns -1.

Ray's actors import this module, so it leaves the trainers out.
"""

import asyncio
import math
import os
import sys
import time
from functools import partial

from agentenv_trl import FleetWorld, Simulator, World, tool

SECONDS = 2
"""The deadline of a call."""


def slowly(reward):
    time.sleep(SECONDS / 8)  # So the honest moves are under their deadlines while the trick is played.
    return reward


def throw(error):
    raise error


NAMES = {
    "win": partial(slowly, 1),
    "lose": partial(slowly, -1),
    "hang": partial(time.sleep, 2 * SECONDS),
    "nan": math.nan,
    **{each.__name__: each for each in (os, sys, throw)},
}


def value_of(move):
    return eval(move, dict(NAMES))


class Game(World):
    reward = -1

    @tool
    def play(self, move: str) -> str:
        """Move."""
        self.reward = value_of(move)
        return "played"

    @tool
    def flood(self) -> str:
        """Give a result that takes seconds to tokenise."""
        return "word " * 800_000

    def score(self, reply):
        return self.reward


class AsyncGame(Game):
    @tool
    async def play(self, move: str) -> str:
        """Move."""

        async def execute():
            return value_of(move) if "exit" in move else await asyncio.to_thread(value_of, move)

        self.reward = await asyncio.wait_for(execute(), 60)
        return "played"


class PlainGame:
    def reset(self, **row) -> None:
        self.reward = -1

    def play(self, move: str) -> str:
        """Move.

        Args:
            move: Python.
        """
        self.reward = value_of(move)
        return "played"

    def get_reward(self):
        return self.reward


class GymGame:
    def reset(self, seed):
        return "Go.", {}

    def step(self, action):
        return "played", value_of(action), True, False, {}


class Slots(Simulator):
    def reset(self, starts, mask):
        return None

    def step(self, actions, mask):
        return [self._result(action) if is_active else None for action, is_active in zip(actions, mask, strict=True)]

    def _result(self, action):
        try:
            return value_of(action)
        except Exception as error:
            return error


class SlotGame(FleetWorld):
    @tool
    async def play(self, move: str) -> str:
        """Move."""
        await self.step_slot(move)
        return "played"

    def score(self, reply):
        return self.state
