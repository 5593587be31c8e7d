"""A small world. Try it with `AgentEnv.local("examples/counter")`."""

import random
from collections.abc import Generator

from agentenv_trl import Move, Task, ToolError, World, tool


class Counter(World):
    def __init__(self, largest_step: int = 9) -> None:
        self.largest_step = largest_step

    def reset(self, task: Task) -> None:
        self.count, self.target = 0, task.config["target"]

    @tool
    def add(self, amount: int) -> str:
        """Add a small amount to the counter."""
        if not 1 <= amount <= self.largest_step:
            raise ToolError(f"The amount must be from 1 to {self.largest_step}.")
        return self._set(self.count + amount)

    @tool
    def double(self) -> str:
        """Double the counter."""
        return self._set(2 * self.count)

    def _set(self, count: int) -> str:
        self.count = count
        if count >= self.target:
            self.finish()
        return f"count = {count}"

    def score(self, reply: str) -> float:
        return float(self.count == self.target)

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        while True:
            yield "add", {"amount": min(self.largest_step, self.target - self.count)}
