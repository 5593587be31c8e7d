"""Imports Python files from any folder, under names that another process can import too.

Pickle stores a class as its module's name. Here that name spells the folder, as in
`agentenv_trl.workers.imports.%2Fdata%2Fmaze.world`, and importing it imports this module first, which installs the
finder. So a spawned process or a Ray actor finds the file with no set-up, and two `world.py` files never clash.
"""

import builtins
import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote_to_bytes

__path__: list[str] = []  # makes this a package


def import_file(path: Path) -> ModuleType:
    importlib.invalidate_caches()
    return importlib.import_module(f"{_package(path.parent)}.{_quote(path.stem)}")


def import_module(name: str, folders: Sequence[Path]) -> ModuleType:
    """Import `name` as if `folders` came first on `sys.path`."""
    importlib.invalidate_caches()
    for package in map(_package, folders):
        if _belongs(name.partition(".")[0], package):
            return importlib.import_module(f"{package}.{name}")
    return importlib.import_module(name)


def _quote(text: str) -> str:
    return quote(os.fsencode(text), safe="").replace(".", "%2E")


def _unquote(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text))


def _package(folder: Path) -> str:
    return f"{__name__}.{_quote(str(folder.resolve()))}"


def _belongs(name: str, package: str) -> bool:
    """Whether the folder has a module `name` that an ordinary import would miss."""
    if f"{package}.{name}" in sys.modules:
        return True
    local = PathFinder.find_spec(name, [_unquote(package.rpartition(".")[2])])
    if local is None:
        return False
    try:
        ordinary = importlib.util.find_spec(name)
    except ValueError:  # `__main__` may have no spec
        return False
    if ordinary is None or local.origin is None:  # A folder of data, named `datasets`, must not hide the library.
        return ordinary is None
    return os.path.realpath(ordinary.origin or "") != os.path.realpath(local.origin)


class _Loader(SourceFileLoader):
    """Gives a module its own `import` statement, which finds its siblings without touching `sys.path`."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        super().exec_module(module)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package = f"{__name__}.{self.name.removeprefix(f'{__name__}.').partition('.')[0]}"
        top = name.partition(".")[0]
        # A `chess.py` that imports `chess` means the library.
        itself = f"{package}.{top}" == self.name and not self.is_package(self.name)
        if level or itself or not _belongs(top, package):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist or ())
        return module if fromlist else sys.modules[f"{package}.{top}"]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        parent, _, last = name.rpartition(".")
        if parent == __name__:
            folder = ModuleSpec(name, None, is_package=True)
            folder.submodule_search_locations = [_unquote(last)]
            return folder
        spec = PathFinder.find_spec(name, path)
        if spec is None and path and (file := Path(next(iter(path)), f"{_unquote(last)}.py")).is_file():
            spec = importlib.util.spec_from_file_location(name, file)  # The file has a name such as `world.v2.py`.
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _Finder)
