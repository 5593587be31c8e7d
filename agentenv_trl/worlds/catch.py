"""Catch: move a paddle under a falling ball. All rollouts share one simulator, vectorised with NumPy."""

import itertools
import random
from collections import Counter
from collections.abc import Generator, Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from agentenv_trl import Fleet, FleetWorld, Move, Score, SetupError, Simulator, Task, tool

WIDTH = 7
HEIGHTS = (2, 3, 4)
MAX_HEIGHT = 1000
SLOTS = 4096
RULES = "Catch the ball: `move` the paddle to its column before it lands. Left is -1, right is +1."
_SHIFTS = {"left": -1, "stay": 0, "right": 1}
_SPARE_CALLS = 3
_EVAL_EVERY = 4
_CELL = 32  # pixels
_PADDLE, _HEIGHT = 1, 2


class CatchSimulator(Simulator):
    """A slot's start, and its state, is (ball, paddle, height). An action is -1, 0 or 1."""

    thread_bound = False

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self.states = np.zeros((slots, 3), dtype=np.int64)

    def reset(self, starts: list[Any], mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        self.states[mask] = [starts[slot] for slot in np.flatnonzero(mask)]
        return self.states

    def step(self, actions: list[Any], mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        falling = np.flatnonzero(mask & (self.states[:, _HEIGHT] > 0))
        shifts = np.array([actions[slot] for slot in falling], dtype=np.int64)
        self.states[falling, _PADDLE] = np.clip(self.states[falling, _PADDLE] + shifts, 0, WIDTH - 1)
        self.states[falling, _HEIGHT] -= 1
        return self.states


def _starts() -> list[tuple[int, int, int]]:
    """Every start from which the ball can be caught, but not by standing still."""
    starts = itertools.product(range(WIDTH), range(WIDTH), HEIGHTS)
    return [(ball, paddle, height) for ball, paddle, height in starts if 0 < abs(ball - paddle) <= height]


class Catch(FleetWorld):
    """A task's config has `ball`, `paddle` and `height`. Without any of them, the start is drawn from its seed.

    A catch earns 1, a miss at most 0.25, the more the nearer, and a ball left in the air 0.
    """

    fleet = Fleet(CatchSimulator, SLOTS)

    def __init__(self, fleet: Fleet | None = None, expert_lapses: float = 0.0, pictures: bool = False) -> None:
        """`expert_lapses` is how often the expert moves at random, which leaves GRPO something to learn.

        With `pictures`, the model is shown an image of the game in place of its numbers.
        """
        super().__init__(fleet)
        self.expert_lapses, self.pictures = expert_lapses, pictures

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        numbers: Counter[str] = Counter()
        shuffled = sorted(_starts(), key=lambda start: random.Random(str(start)).random())
        for index, (ball, paddle, height) in enumerate(shuffled):
            split = "train" if index % _EVAL_EVERY else "eval"
            config = {"ball": ball, "paddle": paddle, "height": height}
            name = f"{split}-{numbers[split]}"
            yield Task(id=name, split=split, prompt=RULES, config=config, max_calls=height + _SPARE_CALLS)
            numbers[split] += 1

    async def reset(self, task: Task) -> None:
        ranges = {"ball": range(WIDTH), "paddle": range(WIDTH), "height": range(1, MAX_HEIGHT + 1)}
        if not ranges.keys() & task.config.keys():
            await self.reset_slot(self.rng.choice(_starts()))
        elif all(type(task.config.get(name)) is int and task.config[name] in ranges[name] for name in ranges):
            await self.reset_slot([task.config[name] for name in ranges])
        else:
            raise SetupError(
                f"Task {task.id!r} needs config.ball and config.paddle from 0 to {WIDTH - 1}, and config.height "
                f"from 1 to {MAX_HEIGHT}, or none of the three."
            )

    async def observe(self) -> Any:
        return self._view()

    @tool
    async def move(self, direction: Literal["left", "stay", "right"]) -> Any:
        """Move the paddle, while the ball falls one row."""
        ball, paddle, height = await self.step_slot(_SHIFTS[direction])
        if height:
            return self._view()
        self.finish()
        return "Caught." if ball == paddle else "Missed."

    async def score(self, reply: str) -> Score:
        ball, paddle, height = map(int, self.state)
        distance = abs(ball - paddle)
        caught = not height and not distance
        reward = 0 if height else 1 if caught else 0.3 * (1 - distance / (WIDTH - 1))
        return Score(reward, caught, {"distance": distance})

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        while True:
            ball, paddle, _ = self.state
            toward = "left" if ball < paddle else "right" if ball > paddle else "stay"
            yield "move", {"direction": rng.choice(list(_SHIFTS)) if rng.random() < self.expert_lapses else toward}

    def _view(self) -> Any:
        ball, paddle, height = self.state
        return _picture(ball, paddle, height) if self.pictures else f"ball {ball}, paddle {paddle}, height {height}"


def _picture(ball: int, paddle: int, height: int) -> Image.Image:
    """A red ball above a blue paddle. A ball that is too high for the picture is drawn in its top row."""
    image = Image.new("RGB", (WIDTH * _CELL, WIDTH * _CELL), "white")
    draw, floor = ImageDraw.Draw(image), WIDTH - 1
    draw.circle(((ball + 0.5) * _CELL, (max(0, floor - height) + 0.5) * _CELL), _CELL / 2.5, "red")
    draw.rectangle((paddle * _CELL, (floor + 0.5) * _CELL, (paddle + 1) * _CELL - 1, WIDTH * _CELL), "blue")
    return image
