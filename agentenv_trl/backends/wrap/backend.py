"""Reads the user's class and dataset the way that TRL does."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, ClassVar

from agentenv_trl.backends.wrap.instances import Pool, has_close
from agentenv_trl.backends.wrap.world import ROUTE, Hold, WrappedWorld
from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.content import shorten
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool

Faults = type[Exception] | Sequence[type[Exception]]
_NOT_TOOLS = ("reset", "get_reward", "close")


class RowTask(Task):
    separator: ClassVar[str] = ""


@dataclass(frozen=True, eq=False)
class PlainTool(Tool):
    """A tool with the very schema that transformers gives its method."""

    exact: dict[str, Any] = field(default_factory=dict)

    @property
    def schema(self) -> dict[str, Any]:
        return self.exact


def adapt(
    environment: Callable[[], Any],
    dataset: Any,
    settings: Settings,
    *,
    faults: Faults = (),
    observe: bool | None = None,
    reuse: bool | None = None,
) -> tuple[Backend, list[Task]]:
    """The backend, and a task for each row.

    Args:
        faults: Exception types that leave a rollout unscored when a tool raises them. Others reach the model.
        observe: Whether `reset` returns text for the prompt. By default, yes unless it is annotated `-> None`.
        reuse: Whether an instance plays one episode after another. By default, yes unless the class has `close`.
    """
    if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SetupError(
            f"`wrap` takes a Dataset or a list of rows, not {type(dataset).__name__}. Pick one split of a DatasetDict, "
            "use `list(rows.take(n))` for a stream, or `[{}] * n` if `reset` makes up its own problems."
        )
    tasks = [_task(index, row, settings.split) for index, row in enumerate(dataset)]
    return WrapBackend(environment, dataset, settings, _checked_faults(faults), observe, reuse), tasks


class WrapBackend(Backend):
    def __init__(
        self,
        factory: Callable[[], Any],
        rows: Any,
        settings: Settings,
        faults: tuple[type[Exception], ...],
        observe: bool | None,
        reuse: bool | None,
    ) -> None:
        self.factory, self.rows, self.faults, self._settings = factory, rows, faults, settings
        self.pool = Pool(settings.close_timeout)
        self.holds: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
        self.cls = cls = self._find_class()
        self.name = cls.__name__
        methods = dict(inspect.getmembers(cls, inspect.isfunction))
        if "reset" not in methods:
            raise SetupError(f"{self.name} has no `reset(self, **row)`, which every TRL environment needs.")
        self.has_reward = "get_reward" in methods
        self._tools = _tools(cls, methods)
        self._observes = _may_return_text(methods["reset"]) if observe is None else observe
        self.pool.reuse = self._reuse = not has_close(cls) if reuse is None else reuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.factory, self.rows, self._settings, self.faults, self._observes, self._reuse)

    def _find_class(self) -> type:
        factory = self.factory
        if not callable(factory):
            raise SetupError(
                f"`wrap` takes a class, or a function that builds an instance, not {factory!r:.80}. "
                "For a dict of factories, wrap each with its own rows, and join them with `AgentEnv.mix`."
            )
        if hasattr(factory, "_spec") and hasattr(factory, "_toolset"):
            raise SetupError("This class is the `factory` of an AgentEnv. Hand it to the trainer as it is.")
        cls = factory.func if isinstance(factory, partial) else factory
        try:
            with contextlib.suppress(ValueError):  # a class with a built-in base may have no signature
                inspect.signature(factory).bind()
        except TypeError as error:
            raise SetupError(f"Cannot build an environment: {error}. Give arguments by `functools.partial`.") from None
        return cls if isinstance(cls, type) else runtime.run(self._build_first())

    async def _build_first(self) -> type:
        instance = self.pool.take()
        await instance.build(self.factory)
        await self.pool.give_back(instance)
        return type(instance.target)

    def row(self, task: Task) -> dict[str, Any]:
        row = dict(self.rows[task.config["row"]])
        if not isinstance(row.get("prompt"), list):  # TRL can call tools only in a conversation
            row["prompt"] = task.messages
        return {**row, ROUTE: task.id} if "task_id" in row else row

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._tools

    async def make(self) -> WrappedWorld:
        return WrappedWorld(self)

    def observes(self, task: Task) -> bool:
        return self._observes

    def word_mistake(self, error: Exception) -> str:
        return shorten(str({"error": str(error)}), self._settings.max_result_chars)

    async def close(self) -> None:
        await self.pool.close()


def _checked_faults(faults: Any) -> tuple[type[Exception], ...]:
    kinds = tuple(faults) if isinstance(faults, list | tuple | set) else (faults,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise SetupError(f"`faults` takes exception types, such as (ConnectionError,), not {faults!r}.")
    return kinds


def _may_return_text(reset: Callable[..., Any]) -> bool:
    return inspect.signature(reset).return_annotation not in (None, "None", type(None))


def _tools(cls: type, methods: dict[str, Any]) -> tuple[Tool, ...]:
    tools = (_tool(cls, name) for name in methods if name not in _NOT_TOOLS and not name.startswith("_"))
    return tuple({tool.name: tool for tool in tools}.values())  # TRL goes by `__name__`, so an alias adds nothing


def _tool(cls: type, attribute: str) -> Tool:
    from transformers.utils import get_json_schema

    method = getattr(cls, attribute)
    is_static = isinstance(inspect.getattr_static(cls, attribute), staticmethod)
    try:
        schema = get_json_schema(method if is_static else MethodType(method, cls))
    except Exception as error:
        raise SetupError(
            f"{cls.__name__}.{attribute} is public, so TRL offers it as a tool, but it has no schema: {error}. "
            "Give it type hints and a docstring with `Args:`, or start its name with an underscore."
        ) from error

    async def call(world: WrappedWorld, /, **arguments: Any) -> str:
        return await world.run_tool(attribute, arguments)

    function = schema["function"]
    return PlainTool(function["name"], function["description"], function["parameters"], call, exact=schema)


def _task(index: int, row: object, split: str) -> Task:
    if not isinstance(row, Mapping):
        raise SetupError(f"Row {index} is {row!r:.80}. Each row must be a dict of columns, such as {{'prompt': ...}}.")
    prompt = row.get("prompt") or ""
    try:
        if not isinstance(prompt, str):
            prompt = [_plain_message(message) for message in prompt]
        return RowTask(id=str(index), prompt=prompt, split=split, config={"row": index})
    except (TypeError, KeyError, AttributeError, ValueError):
        raise SetupError(
            f"Row {index} has the prompt {row['prompt']!r:.80}. Give text, or messages with `role` and `content`."
        ) from None


def _plain_message(message: Mapping[str, Any]) -> dict[str, str]:
    """A text-only copy of a message, for play by hand and for traces. A trainer gets the row's own prompt."""
    role, content = message["role"], message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(block.get("text") or "" for block in content)
    return {"role": role if role in ("system", "assistant") else "user", "content": content}
