"""Writes the made-up shop that the `sql` world asks about: python scripts/make_sql_data.py agentenv_trl/worlds/data"""

import contextlib
import random
import sqlite3
import sys
from pathlib import Path

CITIES = ("Accra", "Bergen", "Cusco", "Dakar", "Hanoi", "Kyoto", "Porto", "Quito")
PRODUCTS = {
    "garden": ("hose", "rake", "spade", "trowel"),
    "kitchen": ("kettle", "ladle", "pan", "whisk"),
    "office": ("binder", "lamp", "pen", "stapler"),
    "sport": ("ball", "helmet", "racket", "rope"),
}
SCHEMA = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, city TEXT, joined INTEGER);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, category TEXT, price INTEGER);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER, product_id INTEGER, quantity INTEGER, month INTEGER);
"""


def write(folder: Path) -> None:
    rng = random.Random(0)

    def draw(low: int, high: int) -> int:
        return low + int(rng.random() * (high - low + 1))  # only `random()` is the same in every Python

    names = [(name, category) for category, names in PRODUCTS.items() for name in names]
    products = [(number, *name, draw(2, 90)) for number, name in enumerate(names, 1)]
    customers = [(number, CITIES[draw(0, 7)], draw(2018, 2024)) for number in range(1, 121)]
    orders = [(number, draw(1, 120), draw(1, 16), draw(1, 9), draw(1, 12)) for number in range(1, 901)]
    (folder / "sql_shop.db").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(folder / "sql_shop.db")) as database, database:
        database.executescript(SCHEMA)
        database.executemany("INSERT INTO customers VALUES (?, ?, ?)", customers)
        database.executemany("INSERT INTO products VALUES (?, ?, ?, ?)", products)
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", orders)
    reasons = ("broken", "late", "unwanted")
    returns = [f"{order[0]},{reasons[draw(0, 2)]}\n" for order in orders if rng.random() < 0.25]
    (folder / "sql_returns.csv").write_text("".join(["order_id,reason\n", *returns]))
    stock = [f"{product[0]},{city},{draw(0, 200)}\n" for product in products for city in CITIES]
    (folder / "sql_stock.csv").write_text("".join(["product_id,city,units\n", *stock]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
