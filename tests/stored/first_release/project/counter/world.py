import random

from agentenv_trl import Task, ToolError, World, tool

from . import helpers

BROKEN = 13


class Counter(World):
    def __init__(self, largest_step: int = 9) -> None:
        self.largest_step = largest_step

    def reset(self, task: Task) -> None:
        self.count, self.target = 0, task.config["target"]

    @tool
    def add(self, amount: int) -> str:
        """Add to the counter."""
        if not 1 <= amount <= self.largest_step:
            raise ToolError(f"From 1 to {self.largest_step}.")
        self.count += amount
        if self.count >= self.target:
            self.finish()
        return f"count = {self.count}"

    def score(self, reply: str) -> float:
        if self.target == BROKEN:
            raise RuntimeError("The scorer is broken.")
        return 1.0 if self.count == self.target else helpers.consolation(reply, self.target)

    def expert(self, rng: random.Random):
        while True:
            yield "add", {"amount": min(self.largest_step, self.target - self.count)}
