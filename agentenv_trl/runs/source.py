"""Finds the source text that decides how a world plays.

A function or class of the user's counts, and so do the top-level statements that define each name that it uses, and
theirs in turn. Comments, layout, file names and installed libraries do not count. A notebook is read like a file, in
which the last cell that defined a name has the say.
"""

import argparse
import ast
import contextlib
import datetime
import dis
import enum
import functools
import hashlib
import importlib.util
import json
import numbers
import os
import re
import symtable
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
_CHANGES_IT = (
    r"(\[.*\]|\.[.\w]+(\[.*\])?) [-+*/|]?= |(\[.*\])?\.(append\w*|extend|insert|add|update|setdefault|pop\w*|clear)\("
)
"""After a variable's name, this is the text of a statement that changes its content."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAX_DEPTH = 9
_OBJECT_DEPTH = 3  # Objects often point at each other, so each counts as several levels.

Namespace = dict[str, Any]


def digest(content: object) -> str:
    return "#" + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


class Source:
    """Collects the user's code that some values lead to. `package` counts as theirs even if it is installed."""

    def __init__(self, package: str = "") -> None:
        self._package = package
        self._texts: defaultdict[str, set[str]] = defaultdict(set)
        self._seen: set[object] = set()
        self._unread: list[tuple[str, Namespace]] = []

    def digests(self) -> dict[str, str]:
        """By the name of the function, class or variable."""
        while self._unread:
            text, namespace = self._unread.pop()
            self._add_names(_globals_in(_scope(text)), set(re.findall(r"\.(\w+)", text)), namespace)
        return {name: digest(sorted(texts)) for name, texts in sorted(self._texts.items())}

    def plain(self, value: Any, depth: int = 0) -> Any:
        """The value in JSON's types. Of a library's object, such as a lock or a client, only the class counts."""
        inner = functools.partial(self.plain, depth=depth + 1)
        if isinstance(value, str | PurePath):
            return os.fspath(value).removeprefix(os.path.join(os.getcwd(), ""))  # The project's folder may move.
        if value is None or isinstance(value, bytes | numbers.Number | range | datetime.date | enum.Enum):
            return repr(value)
        if isinstance(value, type | FunctionType):
            self._add_code(value)
            return value.__name__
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
            return [inner(type(value)), self.plain(self._attributes(value), depth + _OBJECT_DEPTH)]
        return type(value).__name__

    def _is_users(self, module: str | None) -> bool:
        top = (module or "").partition(".")[0]
        if top == "agentenv_trl":
            return str(module).startswith("agentenv_trl.workers.imports.")
        path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        is_installed = "site-packages" in path or "dist-packages" in path
        return top not in sys.stdlib_module_names and (top == self._package or not is_installed)

    def _attributes(self, value: Any) -> Namespace:
        """An object's attributes, less the state that its own methods keep there."""
        classes = [cls for cls in type(value).__mro__ if self._is_users(cls.__module__)]
        members = [each for cls in classes for node in _nodes(*_place(cls)) for each in node.body]
        methods = [each for each in members if getattr(each, "name", "") not in ("__init__", "__post_init__")]
        text = "\n".join(map(ast.unparse, methods))
        return {
            name: getattr(value, name, None)
            for name in (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
            if not re.search(rf"self\.{re.escape(name)}( [-+*]?= |{_CHANGES_IT})|def {re.escape(name)}\(", text)
        }

    def _add_code(self, code: type | FunctionType) -> None:
        if code in self._seen:
            return
        self._seen.add(code)
        self.plain(vars(code).get("__wrapped__"))
        namespace, path = _place(code)
        if not self._is_users(namespace.get("__name__")):
            return
        label = ".".join(path).rpartition("<locals>.")[2].partition(".")[0]
        text = "\n".join(map(ast.unparse, _nodes(namespace, path)))
        self._add_text(label, text, namespace)
        if isinstance(code, type):
            members = [each for each in vars(code).values() if isinstance(each, FunctionType) or _parts_of(each)]
            self.plain([code.__bases__, members])
            values = {} if len(path) == 1 and text else {name: it for name, it in vars(code).items() if name[0] != "_"}
        else:
            # A lambda has no text of its own, and a file may have been edited since it was imported.
            if not text or code.__code__ not in _compiled(_file_text(namespace)):
                self._texts[label].add(digest([self.plain(code.__code__), "" if text else code.__doc__]))
            if not text:
                steps = [step for each in _nested(code.__code__) for step in dis.get_instructions(each)]
                names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
                self._add_names(names, {step.argval for step in steps if step.opcode in dis.hasname}, namespace)
            values = _enclosed(code) if "<locals>" in path or not text else {}
        for name, value in values.items():  # What a function handed to the code that it made is in no text.
            made = "\n".join(map(ast.unparse, _nodes(namespace, path[:3]) or _nodes(namespace, path[:1])))
            self._add_value(name, value, made.replace("self.", "") if isinstance(code, type) else made)

    def _add_text(self, label: str, text: str, namespace: Namespace) -> None:
        if text and (text, id(namespace)) not in self._seen:
            self._seen.add((text, id(namespace)))
            self._unread.append((text, namespace))
        self._texts[label].add(text)

    def _add_value(self, name: str, value: Any, text: str) -> None:
        """Count the value, unless it is a key, or state that `text` changes."""
        changes_it = rf"(?<![.\w]){name}({_CHANGES_IT})|(?<!self)\.{name} [-+]= |\b(global|nonlocal) .*\b{name}\b"
        if not (CREDENTIAL.fullmatch(name) or re.search(changes_it, text)):
            self._texts[name].add(digest(self.plain(value)))

    def _add_names(self, names: set[str], attributes: set[str], namespace: Namespace) -> None:
        for name in sorted(namespace.keys() & names):
            value = namespace[name]
            if (key := (id(namespace), name, isinstance(value, ModuleType) and frozenset(attributes))) in self._seen:
                continue
            self._seen.add(key)
            if isinstance(value, type | FunctionType):
                self.plain(value)
            if isinstance(value, ModuleType):
                self._add_names(attributes, attributes, vars(value) if self._is_users(value.__name__) else {})
            elif not (CREDENTIAL.fullmatch(name) or name.startswith("__")):
                self._add_variable(name, value, namespace)

    def _add_variable(self, name: str, value: Any, namespace: Namespace) -> None:
        statements = _statements(namespace, name)
        # A number may come from the command line, and a literal's file may have been edited since it was imported.
        is_literal = any(isinstance(getattr(each, "value", None), ast.Constant) for each in statements[:1])
        if isinstance(value, numbers.Number) or (is_literal and isinstance(value, str)) or not statements:
            self._add_value(name, value, "\n".join(_cells(namespace)))
        for statement in statements:
            if not isinstance(statement, ast.ImportFrom):
                self._add_text(name, ast.unparse(statement), namespace)
            for node in (each for each in ast.walk(statement) if isinstance(each, ast.ImportFrom)):
                originals = {alias.name for alias in node.names if (alias.asname or alias.name) == name}
                for path, module in list(sys.modules.items()):
                    if module is not None and f".{path}".endswith(f".{node.module}") and self._is_users(path):
                        self._add_names(originals, set(), vars(module))


def _place(code: type | FunctionType) -> tuple[Namespace, list[str]]:
    """Its globals and its qualified name. A decorator may copy a function's names, but not those of its code."""
    if isinstance(code, type):
        return getattr(sys.modules.get(code.__module__), "__dict__", {}), code.__qualname__.split(".")
    return code.__globals__, code.__code__.co_qualname.split(".")


def _nodes(namespace: Namespace, path: list[str]) -> list[Any]:
    """The `def` or `class` with this qualified name."""
    nodes = (node for statement in _statements(namespace, path[0]) for node in ast.walk(statement))
    return [node for node in nodes if isinstance(node, _DEFINITIONS) and node.name == path[-1]]


def _enclosed(function: FunctionType) -> Namespace:
    """Its default arguments, and the variables that it took from the function around it."""
    code, values = function.__code__, dict(function.__kwdefaults__ or {})
    values.update(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return {name: value for name, value in values.items() if not name.startswith("__")}


def _file_text(namespace: Namespace) -> str:
    try:
        return importlib.util.decode_source(Path(namespace.get("__file__") or "").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ""


def _cells(namespace: Namespace) -> list[str]:
    """The cells that IPython has run, or else the file as one cell."""
    return list(namespace.get("_ih") or [_file_text(namespace)])


def _statements(namespace: Namespace, name: str) -> list[ast.stmt]:
    """The statements at the top level that define the name, or change its content."""
    found: list[ast.stmt] = []
    for by_name, defined in map(_parsed, _cells(namespace)):
        found = ([] if name in defined else found) + by_name.get(name, [])
    return found


@functools.lru_cache(4096)
def _parsed(cell: str) -> tuple[dict[str, list[ast.stmt]], set[str]]:
    by_name, defined = defaultdict(list), set[str]()
    with contextlib.suppress(SyntaxError, ValueError):  # IPython also remembers the cells that failed.
        for top in ast.parse(cell).body:
            for statement in top.body if isinstance(top, ast.If) and "__name__" in ast.dump(top.test) else [top]:
                text = ast.unparse(statement)
                names = {each.get_name() for each in _scope(text).get_symbols() if each.is_local()}
                defined |= names
                if not isinstance(statement, _DEFINITIONS):
                    names |= {match[1] for match in re.finditer(rf"(?m)^ *(\w+)({_CHANGES_IT})", text)}
                for name in names:
                    by_name[name].append(statement)
    return by_name, defined


def _scope(text: str) -> symtable.SymbolTable:
    """The text may have been cut from a function, or `await` in a cell. Those words are invalid at the top level."""
    return symtable.symtable(re.sub(r"\b(await|async|nonlocal) ", "", text), "", "exec")


def _globals_in(scope: symtable.SymbolTable) -> set[str]:
    """A local variable that shares its name with a global one is no use of it."""
    own = {each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()}
    return own.union(*map(_globals_in, scope.get_children()))


@functools.lru_cache(64)
def _compiled(text: str) -> set[CodeType]:
    try:
        return set(_nested(compile(text, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return set()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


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
