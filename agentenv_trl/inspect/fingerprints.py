"""Digests of code, values, files and weights, which are equal in every process while the content is.

Code is read as bytecode. That is what really runs, even if its file has been edited since the import. It also exists
for a notebook's cell, and it holds no comments, docstrings or file names.
"""

import bisect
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
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from agentenv_trl.backends.fleet import Fleet
from agentenv_trl.kit.judge import Judge
from agentenv_trl.kit.user import SimulatedUser
from agentenv_trl.runs.stats import grouped

CREDENTIAL = re.compile(r"(?i)(.*_)?(api_?key|password|headers)|.*_token")
UNSURE = "~"
"""Starts the digest of a value that may differ although the world is the same, such as a log, a time or an address."""
_OUR_WORLDS = ("agentenv_trl.worlds.", "agentenv_trl.textarena", "agentenv_trl.workers.imports.")
_MUTATING = {*dir(list), *dir(dict), *dir(set), "popleft"} - {*dir(tuple), *dir(frozenset), *dir(Mapping)}
_WRITES = re.compile(r"(STORE|DELETE)_(GLOBAL|DEREF|ATTR|SUBSCR|SLICE)")
_LEAST_TIMESTAMP = 1e9
_MAX_DEPTH = 9
_OBJECT_DEPTH = 3  # Objects often point at each other, so each counts as several levels.
_WEIGHT_SAMPLES = 256


def digest(content: object) -> str:
    return "#" + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def files_digest(path: str | os.PathLike[str]) -> str:
    """The content of a file, or the names and content of those in a folder."""
    top = Path(path)
    if top.is_dir():
        files = sorted(file for file in top.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        return digest([(file.relative_to(top).as_posix(), files_digest(file)) for file in files])
    try:
        with top.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # the episode that needs the file will say what is wrong with it
        return ""


def weights_digest(model: Any) -> str | None:
    """For a loaded model or a model's folder. A name on the Hub or on a server gives `None`."""
    if isinstance(model, str | os.PathLike):
        files = sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("*_model*.bin")])
        return digest([files_digest(file) for file in files]) if files else None
    tensors = [weight.detach().flatten() for weight in model.parameters() if not weight.is_meta]
    return digest([tensor[:: max(1, len(tensor) // _WEIGHT_SAMPLES)].float().tolist() for tensor in tensors])


def fingerprint(values: Mapping[str, Any], package: str) -> tuple[dict[str, str], dict[str, str]]:
    """A digest of each value, and of each of the author's functions, classes and constants that the values lead to.

    An installed library is not the author's, unless it is `package`.
    """
    # Variables that the code writes to are state, and do not count. We read once to find them, and again without them.
    state: set[str] = set()
    _Reader(package, state).read(values)
    return _Reader(package, state).read(values)


class _Reader:
    def __init__(self, package: str, state: set[str]) -> None:
        self._package, self._state = package, state
        self._parts: defaultdict[str, set[str]] = defaultdict(set)
        self._code: list[type | FunctionType] = []

    def read(self, values: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
        digests = {name: self._digest(value) for name, value in values.items()}
        for code in self._code:  # the list grows as more is found
            if isinstance(code, type):
                self._read_class(code)
            else:
                self._read_function(code)
        for_sure = {name: not any(part.startswith(UNSURE) for part in parts) for name, parts in self._parts.items()}
        found = {name: UNSURE * (not for_sure[name]) + digest(sorted(parts)) for name, parts in self._parts.items()}
        return digests, dict(sorted(found.items()))

    def _digest(self, value: Any) -> str:
        is_number = isinstance(value, int | float) and -_LEAST_TIMESTAMP < value < _LEAST_TIMESTAMP
        is_code = isinstance(value, type | FunctionType | property) or hasattr(type(value), "__get__")
        return UNSURE * (not (is_number or is_code or value is None)) + digest(self._plain(value))

    def _is_authors(self, module: str | None) -> bool:
        top = (module or "").partition(".")[0]
        if top == "agentenv_trl":
            return str(module).startswith(_OUR_WORLDS)
        folders = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "").parts
        installed = "site-packages" in folders or "dist-packages" in folders
        return top not in sys.stdlib_module_names and (top == self._package or not installed)

    def _plain(self, value: Any, depth: int = 0) -> Any:
        """The value in JSON's types. Of a library's object, such as a lock or a client, only the class counts."""
        inner = functools.partial(self._plain, depth=depth + 1)
        if isinstance(value, enum.Enum):
            return inner(value.value)
        if value is None or isinstance(value, str | bytes | numbers.Number | range | datetime.date):
            return repr(value)
        if depth > _MAX_DEPTH:
            return "..."
        if isinstance(value, list | tuple):
            return [inner(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(inner, value), key=str)
        if isinstance(value, dict):
            pairs = [pair for pair in value.items() if not (isinstance(pair[0], str) and CREDENTIAL.fullmatch(pair[0]))]
            return sorted(map(inner, pairs), key=str)
        if isinstance(value, type | FunctionType):
            return self._name_code(value)
        if (parts := _parts_of(value)) is not None:
            return inner(parts)
        if isinstance(value, SimpleNamespace) or self._is_authors(type(value).__module__):
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            fixed = {
                name: getattr(value, name, None)
                for name in names
                if self._state.isdisjoint((f".{name}", f"self.{name}"))
                and not isinstance(getattr(type(value), name, None), functools.cached_property)
            }
            return [self._name_code(type(value)), self._plain(fixed, depth + _OBJECT_DEPTH)]
        return type(value).__name__

    def _name_code(self, code: type | FunctionType) -> str:
        """Its name. If it is the author's, it is also put in line to be read."""
        module = code.__module__ if isinstance(code, type) else code.__globals__.get("__name__")
        if self._is_authors(module) and code not in self._code:
            self._code.append(code)
        if isinstance(code, FunctionType) and hasattr(code, "__wrapped__"):
            self._plain(code.__wrapped__)
        return _name(code)

    def _read_class(self, cls: type) -> None:
        self._parts[_name(cls)].add(digest(self._plain(cls.__bases__)))
        for name, value in vars(cls).items():
            # The tasks have a digest of their own. Python and its libraries keep their notes under underscored names.
            if name != "default_tasks" and (isinstance(value, FunctionType) or not name[0] == name[-1] == "_"):
                self._add(f"{_name(cls)}.{name}", value)

    def _read_function(self, function: FunctionType) -> None:
        codes = list(_nested(function.__code__))
        given = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        # A default that can be changed is a cache.
        defaults = self._plain([value for value in given if not isinstance(value, dict | list | set)])
        self._parts[_name(function)].add(digest([defaults, *map(self._instructions, codes)]))
        written = {name for code in codes for name in _written(code)}
        sets_up = function.__name__ in ("__init__", "__post_init__")
        self._state.update(name for name in written if not (sets_up and "." in name))
        names = sorted({name for code in codes for name in code.co_names})
        for name, value in _outer_variables(function, codes):
            if not isinstance(value, ModuleType):
                self._add(name, value)
            elif self._is_authors(value.__name__):
                self._read_module(value, names)

    def _read_module(self, module: ModuleType, names: list[str]) -> None:
        for name in names:
            value = vars(module).get(name)
            if isinstance(value, ModuleType):
                if value.__name__.startswith(f"{module.__name__}."):
                    self._read_module(value, names)
            elif value is not None and f".{name}" not in self._state:
                self._add(name, value)

    def _add(self, label: str, value: Any) -> None:
        """Count a named value, unless it is state, a credential, or the place of a file."""
        name = label.rpartition(".")[2]
        is_place = isinstance(value, str | PurePath) and os.path.isabs(value) and _looks_like_a_path(value)
        is_state = (f".{name}" if "." in label else name) in self._state
        is_constant = not (is_state or CREDENTIAL.fullmatch(name) or is_place or name.startswith("__"))
        if is_constant or (callable(value) and not (is_state and "." not in label)):
            self._parts[label].add(self._digest(value))

    def _instructions(self, code: CodeType) -> list[Any]:
        # A `NOP` only marks a line, and a docstring moves the constants. So jumps and constants are looked up.
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
        offsets = [step.offset for step in steps]

        def argument(step: dis.Instruction) -> Any:
            if step.opcode in dis.hasconst:
                return self._plain(code.co_consts[step.arg or 0])
            if step.opcode in dis.hasjrel:
                return bisect.bisect_left(offsets, step.argval)
            return step.argval if step.opcode in dis.hasname else step.arg

        return [(step.opname, argument(step)) for step in steps]


def _name(code: type | FunctionType) -> str:
    return code.__qualname__.rpartition("<locals>.")[2]


def _looks_like_a_path(value: str | PurePath) -> bool:
    """A game's command, such as `/quit`, also starts with a slash, and must count."""
    return isinstance(value, PurePath) or os.path.exists(value) or value.count("/") > 1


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
        case re.Pattern():
            return [value.pattern, value.flags]
        case PurePath():
            return [value.as_posix()]
        case Fleet():
            return [value.simulator]
        case Judge() | SimulatedUser():
            return [value.definition()]
    if type(value).__name__ == "ndarray":
        return [value.shape, value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()]
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _outer_variables(function: FunctionType, codes: Iterable[CodeType]) -> Iterator[tuple[str, Any]]:
    loaded = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    yield from ((name, function.__globals__[name]) for name in sorted(loaded & function.__globals__.keys()))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents


def _written(code: CodeType) -> Iterator[str]:
    """The names in targets such as `CACHE[key] = ...` and `log.append(...)`, or `self.name` for `self.name = ...`.

    The name of an attribute starts with a dot. All the instructions of a target start at one place in the source.
    """
    placed = (step for step in dis.get_instructions(code) if step.positions)
    for steps in grouped(placed, lambda step: step.positions and step.positions[::2]).values():
        named = [step for step in steps if step.opcode in dis.hasname or step.opname.endswith("_DEREF")]
        names = {"." * step.opname.endswith(("_ATTR", "_METHOD")) + step.argval for step in named}
        writes = {step.opname for step in steps if _WRITES.fullmatch(step.opname)}
        if writes == {"STORE_ATTR"} and len(names - {"self"}) == 1 and any(step.argval == "self" for step in steps):
            yield from (f"self{name}" for name in names)
        elif writes or any(name[1:] in _MUTATING for name in names):
            yield from names
