"""The built-in worlds. Each is written against the public API alone."""

import importlib

from agentenv_trl.core.errors import SetupError, did_you_mean
from agentenv_trl.core.world import World

BUILT_IN = {"catch": "Catch", "grid": "Grid", "sql": "Sql", "sudoku": "Sudoku", "wordle": "Wordle"}


def load(name: str) -> type[World]:
    if name not in BUILT_IN:
        raise SetupError(f"There is no built-in world {name!r}.{did_you_mean(name, BUILT_IN)}")
    world: type[World] = getattr(importlib.import_module(f"{__name__}.{name}"), BUILT_IN[name])
    return world
