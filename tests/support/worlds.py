"""Small worlds for tests. They live in a module of their own, so that other processes can import them."""

import asyncio
import threading

from agentenv_trl import AgentEnv, Score, Task, ToolError, World, WorldError, tool

WAIT = 30
"""Seconds after which a test gives up on an event. Nothing should come near it."""


class Counter(World):
    def reset(self, task):
        self.count, self.target = 0, task.config["target"]

    @tool
    def add(self, amount: int) -> str:
        """Add to the counter.

        Args:
            amount: How much
                to add.
        """
        if amount < 1:
            raise ToolError("amount must be positive")
        self.count += amount
        if self.count >= self.target:
            self.finish()
        return f"count = {self.count}"

    def score(self, reply):
        return float(self.count == self.target)


def counter_tasks(count=8, **fields):
    return [Task(id=f"to-{n}", prompt=f"Count to {n}.", config={"target": n}, **fields) for n in range(3, 3 + count)]


class Probe(World):
    """Does what it is told, and writes down what happens to it. Its reward is 0.1 for each `echo`."""

    def __init__(self, events):
        self.events, self.release = events, threading.Event()

    def reset(self, task):
        self.echoes, self.reward = 0, None
        if task.config.get("broken"):
            raise OSError("the disk is gone")

    @tool
    def echo(self, text: str) -> str:
        """Say it back."""
        self.echoes += 1
        self.events.append(("echo", text))
        return text

    @tool
    def win(self) -> str:
        """Finish."""
        self.reward = 1.0
        self.finish()
        return "won"

    @tool
    def refuse(self) -> str:
        """A mistake."""
        raise ToolError("try the other door")

    @tool(mistakes=(KeyError,))
    def look_up(self, key: str) -> str:
        """A declared mistake."""
        return {}[key]

    @tool
    def crash(self) -> str:
        """A crash."""
        raise RuntimeError("secret internals")

    @tool(timeout=0.05)
    def hang(self) -> str:
        """A missed deadline."""
        self.release.wait(WAIT)
        return "late"

    @tool
    def disconnect(self) -> str:
        """A lost connection."""
        raise WorldError("peer went away", "connection_lost")

    @tool
    def spoil(self, value: str) -> str:
        """Spoil the score."""
        self.reward = float(value)
        return "spoiled"

    def score(self, reply):
        self.events.append(("score", reply))
        return Score(self.echoes / 10 if self.reward is None else self.reward, metrics={"echoes": self.echoes})

    def close(self):
        self.events.append(("close", self.task.id))
        self.release.set()


def probe_env(tasks=None, world=Probe, **settings):
    """The environment has the list `events`."""
    events = []
    tasks = tasks or [Task(id=f"task-{n}", prompt=f"Task {n}.") for n in range(16)]
    env = AgentEnv.local(world, tasks, world_kwargs={"events": events}, **settings)
    env.events = events
    return env


def happened(env, kind):
    return [detail for event, detail in env.events if event == kind]


ONE_TASK = [Task(id="only", prompt="Go.")]


def play_in_this_process(factory):
    rollout = factory()
    rollout.reset(task_id="to-3")
    return asyncio.run(rollout.add(amount=3)), rollout.get_reward()


class Office(World):
    @tool
    def read(self) -> str:
        """Read."""
        return "ran"

    @tool
    def sell(self) -> str:
        """Sell."""
        return "ran"

    @tool
    def write(self) -> str:
        """Write."""
        return "ran"

    def score(self, reply):
        return 0


def rule(role, action, *tools):
    return {"role": role, "action": action, "tools": tools}
