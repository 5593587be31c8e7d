"""The `sql` world's own tasks: questions about a made-up shop, each with a query that answers it."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from string import Formatter

from agentenv_trl import Task, Workspace

RULES = "Answer with SQLite. See `tables`, try a `query`, then call `write_result` with a query for just the answer."
_DATA = Path(__file__).parent / "data"
_FILES = ("shop.db", "returns.csv", "stock.csv")
_EVAL_EVERY = 4
_VALUES: dict[str, tuple[object, ...]] = {
    "city": ("Accra", "Bergen", "Cusco", "Dakar", "Hanoi", "Kyoto", "Porto", "Quito"),
    "category": ("garden", "kitchen", "office", "sport"),
    "reason": ("broken", "late", "unwanted"),
    "month": tuple(range(1, 13)),
    "year": (2020, 2021, 2022),
}
_SOLD = "orders o JOIN products p ON p.id = o.product_id"
_QUESTIONS = {
    "List the ids of the customers in {city} who joined before {year}.": (
        "SELECT id FROM customers WHERE city = '{city}' AND joined < {year}"
    ),
    "What was the revenue (price times quantity) from {category} products in month {month}, returns included?": (
        f"SELECT sum(price * quantity) FROM {_SOLD} WHERE category = '{{category}}' AND month = {{month}}"
    ),
    "What total quantity of {category} products did customers in {city} order?": (
        f"SELECT sum(quantity) FROM {_SOLD} JOIN customers c ON c.id = o.customer_id "
        "WHERE category = '{category}' AND city = '{city}'"
    ),
    "List the ids of the orders of month {month} that were returned as {reason}.": (
        "SELECT id FROM orders JOIN returns ON order_id = id WHERE month = {month} AND reason = '{reason}'"
    ),
    "For each {category} product, give its name and its units in stock in {city}.": (
        "SELECT name, units FROM products JOIN stock ON product_id = id "
        "WHERE category = '{category}' AND city = '{city}'"
    ),
    "For each category ordered in month {month}, give the category and its number of orders not returned.": (
        f"SELECT category, count(*) FROM {_SOLD} "
        "WHERE month = {month} AND o.id NOT IN (SELECT order_id FROM returns) GROUP BY category"
    ),
}


def _questions() -> Iterator[tuple[str, str]]:
    for question, query in _QUESTIONS.items():
        names = [name for _, name, _, _ in Formatter().parse(question) if name]
        for values in itertools.product(*(_VALUES[name] for name in names)):
            filled = dict(zip(names, values, strict=True))
            yield question.format(**filled), query.format(**filled)


def shop_tasks() -> Iterator[Task]:
    sources = {name: _DATA / f"sql_{name}" for name in _FILES}
    files = [{"src": src, "dest": dest, "checksum": Workspace.checksum(src)} for dest, src in sources.items()]
    numbers: Counter[str] = Counter()
    for index, (question, query) in enumerate(sorted(_questions(), key=lambda pair: random.Random(pair[0]).random())):
        split = "train" if index % _EVAL_EVERY else "eval"
        fields = {"prompt": f"{RULES}\n\n{question}", "config": {"query": query}, "files": files, "max_calls": 10}
        yield Task.model_validate({"id": f"{split}-{numbers[split]}", "split": split, **fields})
        numbers[split] += 1
