"""Grid: trade a battery against a day's electricity prices, scored against the best possible schedule."""

import itertools
import math
import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentenv_trl import Move, Score, SetupError, Task, ToolError, World, tool

RULES = (
    "Trade a battery for the most profit. It starts empty. Make at most one trade an hour, and `submit` the schedule."
)
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "blind": {"access": [{"role": "default", "action": "disable", "tools": ["simulate"]}]},
    "operator": {
        "role": "operator",
        "access": [
            {"role": "operator", "action": "disable", "tools": ["*"]},
            {"role": "operator", "action": "enable", "tools": ["submit"]},
        ],
    },
}
MAX_HOURS = 96
_MAX_CALLS = 8
_MAX_REPEATS = 1000


class Trade(BaseModel):
    model_config = ConfigDict(extra="forbid")

    hour: int
    action: Literal["buy", "sell"]
    kwh: Annotated[int, Field(ge=0)]


class Day(BaseModel):
    """A task's config, all of which the model is shown. Whole kWh make the optimum exact."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    prices: Annotated[tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...], Field(min_length=2, max_length=MAX_HOURS)]
    capacity: Annotated[int, Field(ge=1, le=100)] = 4
    power: Annotated[int, Field(ge=1, le=100)] = 2
    fee: Annotated[float, Field(ge=0, le=1e6)] = 0

    def earnings(self, hour: int, bought: int) -> float:
        """A negative `bought` is a sale."""
        return -bought * (self.prices[hour] - (self.fee if bought < 0 else 0))

    def profit(self, schedule: Sequence[Trade]) -> float:
        """What a schedule earns, or a `ToolError` for the first trade that cannot be made."""
        charge, profit, last = 0, 0.0, None
        for trade in sorted(schedule, key=lambda trade: trade.hour):
            hour, bought = trade.hour, trade.kwh if trade.action == "buy" else -trade.kwh
            if not 0 <= hour < len(self.prices):
                raise ToolError(f"Hours run from 0 to {len(self.prices) - 1}.")
            if hour == last:
                raise ToolError(f"Hour {hour} has two trades.")
            if trade.kwh > self.power:
                raise ToolError(f"Hour {hour}: the limit is {self.power} kWh an hour.")
            if not 0 <= charge + bought <= self.capacity:
                raise ToolError(
                    f"Hour {hour}: cannot {trade.action} {trade.kwh} kWh with {charge} of {self.capacity} stored."
                )
            charge, profit, last = charge + bought, profit + self.earnings(hour, bought), hour
        return profit

    def best_schedule(self) -> list[Trade]:
        """By dynamic programming over the charge, from the last hour back. Of equals, the one with fewest trades."""
        # From each charge: the profit still to come, minus the number of trades, and those trades.
        best: list[tuple[float, int, tuple[tuple[int, int], ...]]] = [(0.0, 0, ())] * (self.capacity + 1)
        for hour in reversed(range(len(self.prices))):
            later, best = best, []
            for charge in range(self.capacity + 1):
                choice = later[charge]
                for after in range(max(0, charge - self.power), min(self.capacity, charge + self.power) + 1):
                    profit, brevity, trades = later[after]
                    value = round(profit + self.earnings(hour, after - charge), 9), brevity - 1
                    if value > choice[:2]:
                        choice = *value, ((hour, after - charge), *trades)
                best.append(choice)
        return [Trade(hour=hour, action="buy" if kwh > 0 else "sell", kwh=abs(kwh)) for hour, kwh in best[0][2]]


def grid_tasks(
    hours: int = 24,
    *,
    capacity: int = 4,
    power: int = 2,
    fee: int = 2,
    variants: Sequence[str] = tuple(VARIANTS),
    train: int = 900,
    eval: int = 225,
) -> list[Task]:
    """Distinct days, each with a profit to make. `grid_tasks(4, capacity=1, power=1, fee=0)` is a very small game."""
    if not variants or not set(variants) <= set(VARIANTS):
        raise SetupError(f"`variants` takes a list of some of {list(VARIANTS)}, not {variants!r}.")
    battery = {"capacity": capacity, "power": power, "fee": fee}
    _checked_day({"prices": [0] * hours, **battery}, "grid_tasks")
    days = _days(hours, fee)
    return [
        Task(
            id=f"{split}-{hours}h-{variant}-{index}",
            split=split,
            prompt=RULES,
            config={"prices": next(days), **battery},
            max_calls=_MAX_CALLS,
            **VARIANTS[variant],
        )
        # Eval comes first, so that it stays the same whatever the size of train.
        for split, total in (("eval", eval), ("train", train))
        for index, variant in zip(range(total), itertools.cycle(variants))
    ]


def _days(hours: int, fee: int) -> Iterator[list[int]]:
    """Prices with two peaks a day, at times that vary, and noise."""
    rng, seen, repeats = random.Random(hours), set(), 0
    while repeats < _MAX_REPEATS:
        level, swing, shift = rng.uniform(20, 40), rng.uniform(5, 20), rng.uniform(0, math.tau)
        waves = [math.sin(2 * math.tau * hour / hours + shift) for hour in range(hours)]
        prices = [max(1, round(level + swing * wave + rng.uniform(-8, 8))) for wave in waves]
        spread = max(price - low for price, low in zip(prices, itertools.accumulate(prices, min), strict=True))
        repeats += 1
        if spread > fee and tuple(prices) not in seen:
            seen.add(tuple(prices))
            repeats = 0
            yield prices
    raise SetupError(f"Only {len(seen)} days of {hours} hours have a profit. Ask for fewer, or lower the fee.")


def _checked_day(config: dict[str, Any], owner: str) -> Day:
    try:
        return Day.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{owner}: config.{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


class Grid(World):
    """A task's config has `prices`, and may have `capacity`, `power` and `fee`.

    The reward is the submitted profit as a share of the best possible. A loss, or no schedule, earns 0.
    """

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        return grid_tasks()

    def reset(self, task: Task) -> None:
        self.day = _checked_day(task.config, f"Task {task.id!r}")
        self.submitted: float | None = None

    def observe(self) -> str:
        day = self.day
        fee = f" Selling costs {day.fee:.12g} per kWh." if day.fee else ""
        prices = " ".join(f"{hour}:{price:.12g}" for hour, price in enumerate(day.prices))
        return f"It holds {day.capacity} kWh and moves {day.power} kWh an hour.{fee}\nPrice per kWh by hour: {prices}"

    @tool
    def rank_hours(self) -> str:
        """List the hours from cheapest to dearest."""
        return " ".join(map(str, sorted(range(len(self.day.prices)), key=self.day.prices.__getitem__)))

    @tool
    def simulate(self, schedule: list[Trade]) -> str:
        """Get a schedule's profit without submitting it."""
        return f"Profit: {self.day.profit(schedule):.12g}."

    @tool
    def submit(self, schedule: list[Trade]) -> str:
        """Submit the final schedule."""
        self.submitted = self.day.profit(schedule)
        self.finish()
        return f"Submitted. Profit: {self.submitted:.12g}."

    def score(self, reply: str) -> Score:
        if self.submitted is None:
            return Score(0, False, {"submitted": 0})
        best = self.day.profit(self.day.best_schedule())
        solved = self.submitted >= best - 1e-6
        reward = 1 if solved else max(0, self.submitted) / best if best > 0 else 0
        return Score(reward, solved, {"submitted": 1, "profit": self.submitted, "regret": best - self.submitted})

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        """Needs only what the prompt shows and `submit`, which every variant has."""
        yield "submit", {"schedule": [trade.model_dump() for trade in self.day.best_schedule()]}
