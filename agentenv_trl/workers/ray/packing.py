"""Pickles a world's class so that an actor can load it, even on a node that lacks its source file."""

import contextlib
import os
import sys
from dataclasses import dataclass
from types import ModuleType

from ray import cloudpickle

from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.failures import FailureRule
from agentenv_trl.workers import imports


@dataclass(frozen=True)
class PackedBackend:
    by_name: bytes
    """Refers to classes by their module's name. Classes from `__main__` or a notebook are included in full."""
    whole: bytes | None
    """Includes the world's module in full, for a node that cannot import it."""
    paths: list[str]
    folder: str

    @classmethod
    def pack(cls, backend: Backend, rule: FailureRule) -> "PackedBackend":
        try:
            by_name = cloudpickle.dumps((backend, rule))
        except Exception as error:
            raise SetupError(
                f"{backend.name} cannot be sent to a Ray actor: {error}. Its class and `world_kwargs` must pickle: "
                "pass a URL or a path in place of a connection or a lock, and open it in `reset`."
            ) from error
        return cls(by_name, _pack_whole(backend, rule), [os.path.abspath(path) for path in sys.path], os.getcwd())

    def unpack(self) -> tuple[Backend, FailureRule]:
        """Also adopt the trainer's `sys.path` and folder where they exist, so that imports and paths work alike."""
        sys.path += [path for path in self.paths if path not in sys.path and os.path.exists(path)]
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        try:
            backend, rule = cloudpickle.loads(self.by_name)
        except (ImportError, AttributeError):
            if self.whole is None:
                raise
            backend, rule = cloudpickle.loads(self.whole)
        return backend, rule


def _pack_whole(backend: Backend, rule: FailureRule) -> bytes | None:
    with contextlib.ExitStack() as stack:
        for module in _authors_modules(getattr(backend, "world", object)):
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps((backend, rule)))
        except Exception:  # a module with a lock or a connection in it can still be imported
            return None


def _authors_modules(world: type) -> list[ModuleType]:
    def is_authors(name: str) -> bool:
        top = name.partition(".")[0]
        return name.startswith(f"{imports.__name__}.") or (top != "agentenv_trl" and top not in sys.stdlib_module_names)

    names = {base.__module__ for base in world.__mro__}
    return [sys.modules[name] for name in names if is_authors(name) and name in sys.modules]
