"""Digests the user's code and the values that it is given, alike in every process.

A module counts by its whole text, and so do the user's modules that it imports. A script or a notebook also holds
settings such as `max_steps`, so there only the world's own code counts, with the variables that it names.

`datasets.Hasher` follows the same rule, but it fails on a client that cannot be pickled, and would read a whole model.
"""

import argparse
import ast
import contextlib
import datetime
import dis
import enum
import functools
import hashlib
import json
import numbers
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from agentenv_trl.backends.fleet import Fleet
from agentenv_trl.kit.judge import Judge
from agentenv_trl.kit.user import SimulatedUser

CREDENTIAL = re.compile(r"(?i)(.*_)?(api_?key|password|headers)|.*_token")
_MAX_DEPTH = 9
_OBJECT_DEPTH = 3  # Objects often point at each other, so each counts as several levels.


def digest(content: object) -> str:
    return "#" + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


class UserCode:
    """Collects the user's code that some values lead to. `package` counts as theirs even if it is installed."""

    def __init__(self, package: str = "") -> None:
        self._package = package
        self._found: defaultdict[str, set[str]] = defaultdict(set)
        self._seen: set[object] = set()
        self._unread: list[type | FunctionType | ModuleType | Path] = []

    def digests(self) -> dict[str, str]:
        """By the name of a file, or of something that a script defines."""
        while self._unread:
            if (code := self._unread.pop()) not in self._seen:
                self._seen.add(code)
                if isinstance(code, Path):
                    self._read_file(code)
                else:
                    self._read(code)
        return {name: digest(sorted(each)) for name, each in sorted(self._found.items())}

    def plain(self, value: Any, depth: int = 0) -> Any:
        """The value in JSON's types. Of a library's object, such as a lock or a client, only the class counts."""
        inner = functools.partial(self.plain, depth=depth + 1)
        if isinstance(value, str | PurePath):
            return os.fspath(value).removeprefix(os.path.join(os.getcwd(), ""))  # The project's folder may move.
        if value is None or isinstance(value, bytes | numbers.Number | range | datetime.date | enum.Enum):
            return repr(value)
        if isinstance(value, type | FunctionType | ModuleType):
            self._unread.append(value)
            return value.__name__.rpartition(".")[2]
        if depth > _MAX_DEPTH:
            return "..."
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return sorted(map(inner, value), key=str)
        if isinstance(value, dict):
            return sorted((inner(pair) for pair in value.items() if not CREDENTIAL.fullmatch(str(pair[0]))), key=str)
        if (parts := _parts_of(value)) is not None:
            return inner(parts)
        if isinstance(value, SimpleNamespace | argparse.Namespace) or self._is_users(type(value).__module__):
            names = (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
            attributes = {name: getattr(value, name, None) for name in names}
            return [inner(type(value)), self.plain(attributes, depth + _OBJECT_DEPTH)]
        return type(value).__name__

    def _is_users(self, module: str) -> bool:
        if (top := module.partition(".")[0]) == "agentenv_trl":
            return module.startswith("agentenv_trl.workers.imports.")
        path = getattr(sys.modules.get(module), "__file__", None) or ""
        is_installed = "site-packages" in path or "dist-packages" in path
        return top not in sys.stdlib_module_names and (top in ("__main__", self._package) or not is_installed)

    def _read(self, code: type | FunctionType | ModuleType) -> None:
        self.plain(vars(code).get("__wrapped__"))
        module = code.__name__ if isinstance(code, ModuleType) else code.__module__ or ""
        if not self._is_users(module):
            return
        file = None if module == "__main__" else getattr(sys.modules.get(module), "__file__", None)
        if isinstance(code, ModuleType):
            if file:
                self._unread.append(Path(file))
                # A constant may come from the environment, or the file may have been edited since it was imported.
                self._count(Path(file).name, {name: it for name, it in vars(code).items() if _is_constant(name, it)})
            return
        self.plain(sys.modules.get(module) if file else None)
        label = Path(file).name if file else code.__qualname__.partition(".")[0]
        if isinstance(code, type):
            members = {name: it for name, it in vars(code).items() if name[0] != "_" or isinstance(it, FunctionType)}
            self._count(label, [code.__bases__, members])
            return
        self._count(label, [code.__code__, code.__doc__, code.__defaults__, code.__kwdefaults__, _enclosed(code)])
        self._count(label, [vars(code), re.sub(r" at 0x\w+|[\w.]+\.(?=\w)", "", repr(code.__annotations__))])
        for name in _global_names(code.__code__) & code.__globals__.keys():
            value = code.__globals__[name]
            if not (CREDENTIAL.fullmatch(name) or (file and not callable(value))):
                self._count(label if file else name, value)

    def _count(self, label: str, value: Any) -> None:
        self._found[label].add(digest(self.plain(value)))

    def _read_file(self, path: Path) -> None:
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):  # It is compiled, or is being edited.
            return
        self._count(path.name, ast.unparse(tree))  # This leaves out comments and layout.
        for folder, name in _imports(tree, path):
            # A world's file can import those beside it, although their folder is not on `sys.path`.
            beside = folder.joinpath(*name.split("."))
            self._unread += [each for each in (beside.with_suffix(".py"), beside / "__init__.py") if each.is_file()]
            if name in sys.modules and self._is_users(name):
                self._unread.append(sys.modules[name])


def _imports(tree: ast.Module, path: Path) -> Iterator[tuple[Path, str]]:
    """Each name that may be a module, with the folder in which a relative import would look for it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((path.parent, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folder, package = path.parents[max(node.level - 1, 0)], f"{node.module}." if node.module else ""
            names = [package.rstrip("."), *(package + alias.name for alias in node.names)]
            yield from ((folder, name) for name in names if name)


def _is_constant(name: str, value: Any) -> bool:
    return name.isupper() and isinstance(value, str | numbers.Number)


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _enclosed(function: FunctionType) -> dict[str, Any]:
    """The variables that it took from the function around it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _parts_of(value: Any) -> list[Any] | None:
    """What matters of the library objects that hold code or data."""
    match value:
        case functools.partial() | functools.partialmethod():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget, value.fset]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod() | functools._lru_cache_wrapper():
            return [value.__wrapped__]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case re.Pattern():
            return [value.pattern, value.flags]
        case Fleet():
            return [value.simulator]
        case Judge() | SimulatedUser():
            return [value.definition()]
    if type(value).__name__ == "ndarray":
        return [value.shape, value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()]
    return None
