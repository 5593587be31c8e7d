"""What runs in a Ray actor: a service, which is packed so that it loads even on a node that lacks its source file."""

import asyncio
import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ray import cloudpickle

from agentenv_trl.core import janitor, runtime
from agentenv_trl.core.errors import SetupError
from agentenv_trl.workers import imports


class Actor:
    def __init__(self, service: "PackedService") -> None:
        # With all temporary files in one folder, the janitor can remove them however the actor ends.
        folder = os.path.join(tempfile.gettempdir(), f"agentenv-actor-{secrets.token_hex(6)}")
        janitor.remove_after_exit(folder)
        os.mkdir(folder, mode=0o700)
        self._service = service.unpack()
        tempfile.tempdir = folder

    async def call(self, method: str, *arguments: Any) -> Any:
        """Ray calls this on a loop of its own, and the service runs on ours."""
        return await asyncio.wrap_future(runtime.submit(getattr(self._service, method)(*arguments)))

    async def wait_for_start(self) -> None:
        """Ray runs no method before `__init__` has returned."""

    async def wait_for_death(self) -> None:
        """Ray fails this call as soon as the actor dies."""
        await asyncio.Event().wait()


class PackedService:
    """A pickle of `make_service`, which plays the class `world`."""

    def __init__(self, make_service: Callable[[], object], world: type, name: str) -> None:
        try:
            # This refers to classes by their module's name. Those from `__main__` or a notebook are included in full.
            self._by_name = cloudpickle.dumps(make_service)
        except Exception as error:
            raise SetupError(
                f"{name} cannot be sent to a Ray actor: {error}. Its class and `world_kwargs` must pickle: "
                "pass a URL or a path in place of a connection or a lock, and open it in `reset`."
            ) from error
        self._whole = _pickle_whole(make_service, _authors_modules(world))
        self._paths, self._folder = [os.path.abspath(path) for path in sys.path], os.getcwd()

    def unpack(self) -> object:
        """Also adopt the trainer's `sys.path` and folder where they exist, so that imports and paths work alike."""
        sys.path += [path for path in self._paths if path not in sys.path and os.path.exists(path)]
        if os.path.isdir(self._folder):
            os.chdir(self._folder)
        try:
            make_service = cloudpickle.loads(self._by_name)
        except (ImportError, AttributeError):
            if self._whole is None:
                raise
            make_service = cloudpickle.loads(self._whole)
        return make_service()


def _pickle_whole(value: object, modules: list[ModuleType]) -> bytes | None:
    """A pickle that includes these modules in full, for a node that cannot import them."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(value))
        except Exception:  # A module with a lock or a connection in it can still be imported.
            return None


def _authors_modules(world: type) -> list[ModuleType]:
    def is_authors(name: str) -> bool:
        top = name.partition(".")[0]
        return name.startswith(f"{imports.__name__}.") or (top != "agentenv_trl" and top not in sys.stdlib_module_names)

    names = {base.__module__ for base in world.__mro__}
    return [sys.modules[name] for name in names if is_authors(name) and name in sys.modules]
