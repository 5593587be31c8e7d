"""What spawned processes import. It loads no torch, so that they start quickly."""

import asyncio
import uuid
from pathlib import Path

from agentenv_trl import World, WorldError, tool

CRASH = 13


class Marks:
    """Each open episode has a file in `folder`, which its teardown renames."""

    def __init__(self, folder):
        self.mark = Path(folder, f"{uuid.uuid4().hex}.open")

    def _begin(self):
        self.mark.touch()
        self.count = 0

    def _add(self, amount):
        if amount == CRASH:
            raise WorldError("the simulator is gone")
        self.count += amount
        return f"count = {self.count}"

    def close(self):
        self.mark.rename(self.mark.with_suffix(".closed"))


class Adder(Marks, World):
    def reset(self, task):
        self._begin()

    @tool
    def add(self, amount: int) -> str:
        """Add to the counter."""
        return self._add(amount)

    @tool
    def peek(self) -> int:
        """See the counter."""
        return self.count

    def score(self, reply):
        return self.count * self.task.config["worth"]


class PlainAdder(Marks):
    def reset(self, worth, **row):
        self._begin()
        self.worth = worth

    def add(self, amount: int) -> str:
        """Add to the counter.

        Args:
            amount: How much.
        """
        return self._add(amount)

    def get_reward(self):
        return self.count * self.worth


def play(factories_and_rows):
    """Play each row as a trainer would, and leave one more episode of it open."""
    rewards = []
    for factory, row in factories_and_rows:
        rollout = (factory[row.pop("environment")] if isinstance(factory, dict) else factory)()
        for _ in range(2):
            rollout.reset(**row)
            asyncio.run(rollout.add(amount=2))
        rewards.append(rollout.get_reward())
        rollout.reset(**row)
        asyncio.run(rollout.add(amount=2))
    return rewards
