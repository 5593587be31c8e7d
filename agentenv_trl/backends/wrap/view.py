"""What a reward function finds in `environments`: the user's instance, read on its own thread."""

import asyncio
import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from agentenv_trl.backends.wrap.instances import Instance
from agentenv_trl.core import runtime


class View:
    """A proxy for the instance. It runs properties and methods on the tools' thread, as `sqlite3` requires."""

    def __init__(self, instance: Instance) -> None:
        object.__setattr__(self, "instance", instance)

    def __getattribute__(self, name: str) -> Any:
        instance: Instance = object.__getattribute__(self, "instance")
        target = instance.target
        if name == "__class__" or instance.closed:
            return getattr(target, name)
        member = inspect.getattr_static(target, name, None)
        if inspect.iscoroutinefunction(member):
            return partial(_await_on_loop, instance, getattr(target, name))
        if inspect.isfunction(member):
            return partial(_call_on_thread, instance, getattr(target, name))
        if hasattr(type(member), "__get__") or member is None:
            return _call_on_thread(instance, getattr, target, name)
        return member

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "instance").target, name, value)


def _call_on_thread(instance: Instance, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return runtime.run(instance.run(partial(function, *args, **kwargs)))


async def _await_on_loop(instance: Instance, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The clients that the instance's async tools opened belong to our loop, not to the trainer's.
    return await asyncio.wrap_future(runtime.submit(instance.run(partial(method, *args, **kwargs))))


class Unknown(float):
    """A NaN that survives being indexed, called or compared. TRL takes a NaN reward as no reward."""

    def _same(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __call__ = __getitem__ = __round__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _same
    __hash__ = float.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return False

    def __int__(self) -> int:
        return 0

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter([self])


UNKNOWN = Unknown(math.nan)


def read_failed(instance: Instance | None, name: str, is_unscored: bool) -> Any:
    """Read an attribute of a failed instance without running its code. After a fault, numbers become NaN."""
    value = getattr(instance and instance.target, "__dict__", {}).get(name)
    return UNKNOWN if value is None or (is_unscored and isinstance(value, numbers.Number)) else value
