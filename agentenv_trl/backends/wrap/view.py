"""What a reward function finds in `environments`: the user's instance, read on its own thread."""

import asyncio
import inspect
import math
import numbers
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, SupportsIndex, cast

from agentenv_trl.backends.wrap.instances import Instance
from agentenv_trl.core import runtime

_CONTAINER_METHODS = ("__len__", "__contains__", "__getitem__", "__iter__")


class Hidden:
    """Reading this from an object falls through to `__getattr__`. The class still shows its constants."""

    def __init__(self, member: object) -> None:
        self._shown = self if callable(member) or hasattr(member, "__get__") else member

    def __get__(self, instance: object, owner: type) -> object:
        if instance is not None:
            raise AttributeError
        return self._shown


class _Stateless:
    """This comes first among the bases, so that the user's `__new__` and `__del__` do not run for our objects."""

    __getattribute__, __setattr__ = object.__getattribute__, object.__setattr__
    __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, object.__repr__

    def __new__(cls, *args: Any) -> Any:
        built_in: Any = cls
        while inspect.isfunction(built_in.__new__):
            built_in = built_in.__base__
        return built_in.__new__(cls)

    def __init_subclass__(cls) -> None:
        pass

    def __del__(self) -> None:
        pass


@cache
def blank_subclass(cls: type) -> type:
    """A subclass that hides the members of `cls`. Reward functions tell the worlds of a mix apart with `isinstance`."""
    hidden = {name: Hidden(inspect.getattr_static(cls, name, None)) for name in dir(cls) if not name.startswith("__")}
    # A `dict` or a `list` among the bases would answer from our own object, which is empty.
    built_in = (name for name in _CONTAINER_METHODS if inspect.ismethoddescriptor(getattr(cls, name, None)))
    forwarded = {name: _forwarding(name) for name in built_in}
    return cast(type, quiet_subclass(type(cls), cls.__name__, (_Stateless, cls), hidden | forwarded))


def quiet_subclass(metaclass: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
    """Make a class without running the user's metaclass, which might register it in place of theirs."""
    maker: Any = ABCMeta if issubclass(metaclass, ABCMeta) else type
    return maker.__new__(metaclass, name, bases, namespace)


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self._agentenv_instance.target, name)(*arguments)


class _View:
    _agentenv_instance: Instance

    def __init__(self, instance: Instance) -> None:
        object.__setattr__(self, "_agentenv_instance", instance)

    def __getattr__(self, name: str) -> Any:
        return read(self._agentenv_instance, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._agentenv_instance.target, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy of the view is a copy of the instance."""
        return self._agentenv_instance.target.__reduce_ex__(protocol)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return vars(self._agentenv_instance.target)


@cache
def _view_class(cls: type) -> type:
    return cast(type, quiet_subclass(type(cls), cls.__name__, (_View, blank_subclass(cls)), {}))


def view_of(instance: Instance) -> object:
    """An object of the user's class whose attributes are all the instance's."""
    cls: type = type(instance.target)
    return _view_class(cls)(instance)


def read(instance: Instance, name: str) -> Any:
    """An attribute of the instance. Properties and methods run on the tools' thread, as `sqlite3` requires."""
    target = instance.target
    if instance.closed:
        return getattr(target, name)
    member = inspect.getattr_static(target, name, None)
    if inspect.iscoroutinefunction(member):
        return partial(_await_on_loop, instance, getattr(target, name))
    if inspect.isfunction(member):
        return partial(_call_on_thread, instance, getattr(target, name))
    if hasattr(type(member), "__get__") or member is None:
        return _call_on_thread(instance, getattr, target, name)
    return member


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
    value = getattr(None if instance is None else instance.target, "__dict__", {}).get(name)
    return UNKNOWN if value is None or (is_unscored and isinstance(value, numbers.Number)) else value
