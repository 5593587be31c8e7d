"""One episode on an instance of the user's class, by the rules of plain TRL."""

import copy
import inspect
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from agentenv_trl.backends.wrap.instances import Instance, Pool
from agentenv_trl.core.errors import SetupError, ToolError, WorldError
from agentenv_trl.core.outcome import NO_SCORE
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World

ROUTE = "agentenv_task_id"
"""The column that names the task, where the user's rows have a `task_id` of their own."""


@dataclass(eq=False)
class Hold:
    """Keeps an episode's instance from being reused or closed until the trainer has computed its rewards."""

    row: dict[str, Any]
    instance: Instance | None = None


class Wrapped(Protocol):
    """What the worlds of one wrapped class share."""

    name: str
    factory: Callable[[], Any]
    rows: Any
    faults: tuple[type[Exception], ...]
    has_reward: bool
    pool: Pool

    @property
    def holds(self) -> MutableMapping[str, Hold]: ...
    def observes(self, task: Task) -> bool: ...


class WrappedWorld(World):
    """Its methods are all `async def`, and hand the work to the instance's own thread."""

    def __init__(self, backend: Wrapped) -> None:
        self._backend = backend
        self._instance = backend.pool.take()
        self._observation = ""
        self._held = False

    async def reset(self, task: Task) -> None:
        backend, instance = self._backend, self._instance
        hold = backend.holds.get(task.config.get("hold", ""))
        row = copy.deepcopy(backend.rows[task.config["row"]] if hold is None else hold.row)
        instance.healthy = False  # this stays false if the reset fails
        if instance.target is None:
            await instance.build(backend.factory)
        _check_row(instance.target, row)
        view = await instance.run(partial(instance.target.reset, **row))
        self._observation = "" if view is None else _as_text(view, f"{backend.name}.reset")
        if self._observation and not backend.observes(task):
            raise SetupError(
                f"{backend.name}.reset returned text, but nothing waits for it, because of its `-> None` or of "
                "`observe=False`. Pass `observe=True`."
            )
        instance.healthy = True
        if hold is not None:
            hold.instance, self._held = instance, True

    async def observe(self) -> str:
        return self._observation

    async def run_tool(self, name: str, arguments: dict[str, Any]) -> str:
        instance = self._instance
        method = getattr(instance.target, name)
        was_healthy, instance.healthy = instance.healthy, False  # this stays false if the call is cancelled
        try:
            result = await instance.run(partial(method, **arguments))
        except Exception as error:
            if isinstance(error, (SetupError, WorldError, *self._backend.faults)) and _fits(method, arguments):
                raise _as_fault(error) from error
            instance.healthy = was_healthy
            raise ToolError(str(error)) from None
        instance.healthy = was_healthy
        return _as_text(result, f"{self._backend.name}.{name}")

    async def score(self, reply: str) -> Any:
        if not self._backend.has_reward:
            return NO_SCORE
        instance = self._instance
        was_healthy, instance.healthy = instance.healthy, False
        reward = await instance.run(instance.target.get_reward)
        instance.healthy = was_healthy
        return NO_SCORE if reward is None else reward

    async def close(self) -> None:
        if not self._held:
            await self._backend.pool.give_back(self._instance)


def _as_fault(error: Exception) -> Exception:
    if isinstance(error, SetupError):
        return SetupError(str(error))
    cause = error.cause if isinstance(error, WorldError) else "tool_error"
    return WorldError(f"{type(error).__name__}: {error}", cause)


def _fits(method: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Arguments that the method does not take are the model's doing, even where `TypeError` counts as a fault."""
    try:
        inspect.signature(method).bind(**arguments)
    except TypeError:
        return False
    return True


def _check_row(target: Any, row: dict[str, Any]) -> None:
    if not _fits(target.reset, row):
        raise SetupError(
            f"{type(target).__name__}.reset{inspect.signature(target.reset)} cannot take a row with the columns "
            f"{list(row)}. TRL calls `reset(**row)`: add the columns that it needs, and `**kwargs` for the rest."
        )


def _as_text(value: Any, where: str) -> str:
    """What TRL would show: the text of content blocks, and `str` of anything else."""
    if not (isinstance(value, list) and value and all(map(_is_block, value))):
        return str(value)
    if any(block["type"] != "text" for block in value):
        raise SetupError(f"{where} returned an image, and episodes carry only text. Use this class without `wrap`.")
    return "".join(block["text"] for block in value)


def _is_block(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item["type"] in item
