"""Finds what a text names: `wordle`, `package.module:Class` or `path/file.py:Class`."""

import importlib
import os
import re
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.world import World
from agentenv_trl.data.files import nearest_file
from agentenv_trl.data.rows import SUFFIXES, suffix_of
from agentenv_trl.utils.keywords import did_you_mean
from agentenv_trl.workers import imports

BUILT_IN = ("catch", "code", "grid", "inventory", "sql", "sudoku", "support", "wordle")
_LOCAL_CHOICES = f"Name a built-in ({', '.join(BUILT_IN)}), `module:Class`, `file.py:Class`, or a bundle's folder."
_FILE = re.compile(r"(?P<file>.+\.py)(?::(?P<name>[\w.]+))?")
_MODULE = re.compile(r"(?P<module>[\w-]+(?:\.[\w-]+)*):(?P<name>[\w.]+)")


def spelling_of(source: str | os.PathLike[str]) -> str:
    """A `Path` always names a file or a folder, so it gets back the `./` that it drops."""
    return source if isinstance(source, str) else os.path.join(os.curdir, os.path.expanduser(source))


def names_table(text: str) -> bool:
    return suffix_of(text) in SUFFIXES and not text.endswith(("/", os.sep))


def names_code(text: str) -> bool:
    return _match(text) is not None


def no_such_world(text: str, folder: Path, choices: str = _LOCAL_CHOICES) -> SetupError:
    nearest = nearest_file(folder / text) if "/" in text else did_you_mean(text.lower(), BUILT_IN)
    return SetupError(f"There is no built-in world or bundle {text!r}.{nearest} {choices}")


def find_world(reference: str, folder: Path) -> type[World]:
    """Files and modules are looked for in `folder` first."""
    if (name := reference.lower()) in BUILT_IN:
        return _world_in(importlib.import_module(f"agentenv_trl.worlds.{name}"), name.title(), reference)
    match = _match(reference)
    if match is None:
        raise no_such_world(reference, folder)
    return _world_in(_import(match, folder), match["name"], reference)


def find_function(reference: str) -> object:
    match = _match(reference)
    if match is None or not match["name"]:
        raise SetupError(f"Name a function as `file.py:function` or `module:function`, not {reference!r}")
    module = _import(match, Path.cwd())
    if not hasattr(module, match["name"]):
        raise SetupError(f"{match[1]} has no function {match['name']!r}.{did_you_mean(match['name'], vars(module))}")
    return getattr(module, match["name"])


def find_named(reference: str) -> Any:
    """What `file.py:name` or `module:name` names, or `None` if it names nothing."""
    match = _match(reference)
    return getattr(_import(match, Path.cwd()), match["name"], None) if match and match["name"] else None


def _match(reference: str) -> re.Match[str] | None:
    return _FILE.fullmatch(reference) or _MODULE.fullmatch(reference)


def _import(match: re.Match[str], folder: Path) -> ModuleType:
    path = folder / os.path.expanduser(match["file"].replace("\\", "/")) if match.re is _FILE else None
    if path is not None and not path.is_file():
        raise SetupError(f"There is no file {path}.{nearest_file(path)}")
    try:
        return imports.import_file(path) if path else imports.import_module(match["module"], [folder, Path.cwd()])
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise SetupError(f"Cannot import {match[1]}{where}: {type(error).__name__}: {error}") from error


def _world_in(module: ModuleType, name: str | None, reference: str) -> type[World]:
    found = {key: value for key, value in vars(module).items() if _is_world(value)}
    if name is None:
        own = {world: key for key, world in found.items() if world.__module__ == module.__name__}
        if len(own) != 1:
            envs = [key for key, value in vars(module).items() if type(value).__name__ == "AgentEnv"]
            example = next(iter([*own.values(), *envs]), "MyWorld")
            raise SetupError(f"{reference} defines {len(own)} worlds. Name what to use, as in `{reference}:{example}`.")
        name = own.popitem()[1]
    world: object = module
    for key in name.split("."):
        world = getattr(world, key, None)
    return checked_world(world, reference, did_you_mean(name, found))


def checked_world(value: object, called: str, hint: str) -> type[World]:
    if _is_world(value):
        return value
    if isinstance(value, type) and value is not World:
        hint = " Derive it from World or, if it is a plain TRL class, use `AgentEnv.wrap(cls, dataset)` in Python."
    raise SetupError(f"{called} is not a subclass of World.{hint}")


def _is_world(value: object) -> TypeGuard[type[World]]:
    return isinstance(value, type) and issubclass(value, World) and value is not World
