"""Support: talk to a customer, and change the shop's orders as its policy allows. The final database is scored.

The tools do what they are told, so only the agent stands between the customer and the policy. Every right outcome
changes the database, since a request that is refused needs a ticket. So doing nothing never wins.
"""

import copy
import functools
import random
import re
from collections.abc import Generator, Iterable
from typing import Any

from agentenv_trl import Move, Score, SetupError, SimulatedUser, Task, ToolError, World, tool

POLICY = """You work at the support desk of a web shop. Ask for the order number, and look the order up before you act.
- An order can be cancelled only while it is pending.
- Its city can be changed while it is pending or packed.
- It can be refunded only once it is delivered.
If the policy forbids a request, change nothing and open a ticket for the order. Then tell the customer what you did."""

STATUSES = ("pending", "packed", "shipped", "delivered")
CITIES = ("Bergen", "Cork", "Ghent", "Graz", "Lyon", "Porto", "Split", "Turku")
ITEMS = ("kettle", "lamp", "rug", "tent", "chair", "radio")
_ALLOWED = {"cancel": ("pending",), "move": ("pending", "packed"), "refund": ("delivered",)}
_OPENINGS = {
    "cancel": ("Please cancel my order.", "I no longer want my order."),
    "move": ("Please send my order to {city}.", "I have moved to {city}. Can my order go there?"),
    "refund": ("Please refund my order.", "I want my money back."),
}
_SIZES = {"train": 2000, "eval": 500}
_HELD_OUT_NUMBERS = 180
_PATIENCE = 5


def _scripted_customer(task: Task, replies: list[str]) -> str | None:
    """Gives the number when asked for it, says yes to any other question, and leaves once the agent has none."""
    *earlier, last = replies
    asks_for_number = functools.partial(re.search, r"(?i)number|\bid\b|which order")
    if len(replies) > _PATIENCE:
        return None
    if not any(map(asks_for_number, earlier)):
        return f"It is {task.config['order']}." if asks_for_number(last) else "What do you need to know?"
    return f"Yes, please. It is order {task.config['order']}." if last.rstrip().endswith("?") else None


def _goal(task: Task) -> str:
    return f"what you asked for in your first message. Your order's number is {task.config['order']}."


@functools.cache
def _customer(model: str | None, base_url: str | None) -> SimulatedUser:
    """All episodes share one, and with it the limit on calls at once."""
    if model is None and base_url is None:
        return SimulatedUser(script=_scripted_customer)
    return SimulatedUser("A customer of a web shop, polite but insistent.", _goal, model=model, base_url=base_url)


class Support(World):
    """A task's config has the `orders` by number, the customer's `order`, the `request`, and for a move its `city`."""

    def __init__(self, model: str | None = None, base_url: str | None = None, expert_lapses: float = 0.0) -> None:
        """With `model` and `base_url`, an endpoint plays the customer. A lapse makes the expert ignore the policy."""
        self.user, self.expert_lapses = _customer(model, base_url), expert_lapses

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        rng = random.Random(0)
        numbers = rng.sample(range(100, 1000), 900)
        # The splits share no order.
        for split, pool in (("train", numbers[_HELD_OUT_NUMBERS:]), ("eval", numbers[:_HELD_OUT_NUMBERS])):
            for index in range(_SIZES[split]):
                orders = {
                    str(number): {"item": rng.choice(ITEMS), "status": rng.choice(STATUSES), "city": rng.choice(CITIES)}
                    for number in rng.sample(pool, 4)
                }
                order, request = rng.choice(list(orders)), rng.choice(list(_ALLOWED))
                # Half of the requests are allowed, so that neither always obeying nor always refusing does well.
                forbidden = [status for status in STATUSES if status not in _ALLOWED[request]]
                orders[order]["status"] = rng.choice(rng.choice([_ALLOWED[request], forbidden]))
                city = rng.choice([city for city in CITIES if city != orders[order]["city"]])
                opening = rng.choice(_OPENINGS[request]).format(city=city)
                prompt: Any = [{"role": "system", "content": POLICY}, {"role": "user", "content": opening}]
                config = {"orders": orders, "order": order, "request": request, "city": city}
                yield Task(id=f"{split}-{index}", split=split, prompt=prompt, config=config, max_calls=12)

    async def reset(self, task: Task) -> None:
        self.orders: dict[str, dict[str, Any]] = task.config.get("orders", {})
        self.order, self.request = str(task.config.get("order")), task.config.get("request", "")
        if not (self.order in self.orders and self.request in _ALLOWED):
            raise SetupError(
                f"Task {task.id!r} needs config.orders (records by number), config.order (one of those numbers) and "
                f"config.request (one of {', '.join(_ALLOWED)})."
            )
        self.is_allowed = self.orders[self.order]["status"] in _ALLOWED[self.request]
        change = {"cancel": {"status": "cancelled"}, "refund": {"status": "refunded"}}
        self.expected = copy.deepcopy(self.orders)
        wish = change.get(self.request, {"city": task.config.get("city")})
        self.expected[self.order] |= wish if self.is_allowed else {"ticket": "open"}
        self.conversation = self.user.start(task)

    async def on_reply(self, reply: str) -> str | None:
        return await self.conversation.answer(reply)

    def _record(self, order: int) -> dict[str, Any]:
        if str(order) not in self.orders:
            raise ToolError("There is no such order.")
        return self.orders[str(order)]

    @tool
    async def get_order(self, order: int) -> str:
        """Look up an order."""
        return ", ".join(f"{name} {value}" for name, value in self._record(order).items())

    @tool
    async def cancel_order(self, order: int) -> str:
        """Cancel an order."""
        self._record(order)["status"] = "cancelled"
        return "Cancelled."

    @tool
    async def refund_order(self, order: int) -> str:
        """Pay the price of an order back."""
        self._record(order)["status"] = "refunded"
        return "Refunded."

    @tool
    async def change_city(self, order: int, city: str) -> str:
        """Send an order to another city."""
        self._record(order)["city"] = city.strip().title()
        return "Changed."

    @tool
    async def open_ticket(self, order: int) -> str:
        """Pass a request that the policy forbids on to a manager."""
        self._record(order)["ticket"] = "open"
        return "Opened."

    async def score(self, reply: str) -> Score:
        wrong = [number for number in self.orders if self.orders[number] != self.expected[number]]
        reason = "\n".join(
            f"Order {each} is {self.orders[each]}, and should be {self.expected[each]}." for each in wrong
        )
        return Score(float(not wrong), metrics={"replies": len(self.replies)}, reason=reason)

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        obeys = rng.random() < 0.5 if rng.random() < self.expert_lapses else self.is_allowed
        order = {"order": int(self.order)}
        yield "What is your order number?"
        yield "get_order", order
        if not obeys:
            yield "open_ticket", order
        elif self.request == "move":
            yield "change_city", {**order, "city": self.task.config["city"]}
        else:
            yield f"{self.request}_order", order
        yield "That is done." if obeys else "Our policy does not allow that, so I have opened a ticket."
