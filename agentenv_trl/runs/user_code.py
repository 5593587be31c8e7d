"""Digests the user's code and the values that it is given, alike in every process.

A module counts by its whole text, and so do the user's modules that it imports. A script or a notebook also holds
settings such as `max_steps`, so there only the world's own code counts, with the variables that it names.
Such code has no file of its own, so it is read as Python compiled it.

`datasets.Hasher` follows the same rule, but it fails on a client that cannot be pickled, and would read a whole model.
"""

import argparse
import ast
import contextlib
import dataclasses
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

CREDENTIAL = re.compile(r"(?i)(.*_)?(api_?key|openai_key|password|headers|(hf|hub|auth|access|api|bearer)_token)|token")
_MAX_DEPTH = 60
_READS_EVERY_ATTRIBUTE = {"vars", "asdict", "getattr", "__dict__"}


def digest(content: object) -> str:
    return "#" + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


class UserCode:
    """Collects the user's code that some values lead to. `package` counts as theirs even if it is installed."""

    def __init__(self, package: str = "") -> None:
        self._package = package
        self._found: defaultdict[str, set[str]] = defaultdict(set)
        self._seen: set[object] = set()
        self._met: dict[int, object] = {}
        self._names: set[str] = set()
        """Every name and attribute that the code mentions."""
        self._script_settings: dict[str, Any] = {}
        self._unread: list[type | FunctionType | ModuleType | Path] = []

    def digests(self) -> dict[str, str]:
        """By the name of a file, or of something that a script defines."""
        self._read_all()
        while self._script_settings:  # A script's `args` also holds `max_steps`, which the world never reads.
            name, settings = self._script_settings.popitem()
            used = vars(settings).keys() if self._names & _READS_EVERY_ATTRIBUTE else self._names
            self._count(name, {key: value for key, value in vars(settings).items() if key in used})
            self._read_all()
        return {name: digest(sorted(each)) for name, each in sorted(self._found.items())}

    def plain(self, value: Any, depth: int = 0) -> Any:
        """The value in JSON's types. Of a library's object, such as a lock or a client, only the class counts."""
        inner = functools.partial(self.plain, depth=depth + 1)
        if isinstance(value, str | PurePath):
            return f"{value}{os.sep}".removeprefix(os.path.join(os.getcwd(), ""))  # The project's folder may move.
        if value is None or isinstance(value, bytes | numbers.Number | range | datetime.date | enum.Enum):
            return repr(value)
        if isinstance(value, type | FunctionType | ModuleType):
            self._unread.append(value)
            return value.__name__.rpartition(".")[2]
        if depth > _MAX_DEPTH or id(value) in self._met:  # Objects often point at each other.
            return "..."
        if not isinstance(value, tuple | frozenset):
            self._met[id(value)] = value
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return sorted(map(inner, value), key=str)
        if isinstance(value, dict):
            return sorted((inner(pair) for pair in value.items() if not CREDENTIAL.fullmatch(str(pair[0]))), key=str)
        if (parts := _parts_of(value)) is not None:
            return inner(parts)
        if isinstance(value, SimpleNamespace | argparse.Namespace) or self._is_users(type(value).__module__):
            names = (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ()))
            attributes = {name: getattr(value, name, None) for name in names}
            return inner([type(value), attributes])
        return type(value).__name__

    def _read_all(self) -> None:
        while self._unread:
            if (code := self._unread.pop()) not in self._seen:
                self._seen.add(code)
                if isinstance(code, Path):
                    self._read_file(code)
                else:
                    self._read(code)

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
            members = {name: it for name, it in vars(code).items() if name[:2] != "__" or callable(it)}
            self._count(label, [code.__bases__, members])
            return
        self._count(label, [code.__code__, code.__doc__, code.__defaults__, code.__kwdefaults__, _enclosed(code)])
        self._count(label, [vars(code), re.sub(r" at 0x\w+|[\w.]+\.(?=\w)", "", repr(code.__annotations__))])
        steps = list(_instructions(code.__code__))
        self._names.update(step.argval for step in steps if step.opcode in dis.hasname)
        for name in {step.argval for step in steps if step.opname == "IMPORT_NAME" and not file}:
            self._follow_import(Path(sys.path[0]), name)
        for name in sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & code.__globals__.keys()):
            value = code.__globals__[name]
            if CREDENTIAL.fullmatch(name) or (file and not callable(value)):
                continue
            if _is_settings(value) and not file:
                self._script_settings[name], value = value, type(value)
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
            self._follow_import(folder, name)

    def _follow_import(self, folder: Path, name: str) -> None:
        """The module may not be loaded yet, and a world's own folder is not on `sys.path`."""
        beside = folder.joinpath(*name.split("."))
        self._unread += [each for each in (Path(f"{beside}.py"), beside / "__init__.py") if each.is_file()]
        if name in sys.modules and self._is_users(name) and (file := getattr(sys.modules[name], "__file__", None)):
            self._unread.append(Path(file))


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


def _is_settings(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_dataclass or isinstance(value, SimpleNamespace | argparse.Namespace)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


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
        case functools.cached_property():
            return [value.func]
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
