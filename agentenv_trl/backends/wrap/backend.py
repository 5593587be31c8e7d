"""Plays the user's class on the rows of their dataset, by the rules of plain TRL."""

import contextlib
import copy
import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import MethodType
from typing import Any, ClassVar

from agentenv_trl.backends.wrap.instances import Instance, InstancePool, has_close
from agentenv_trl.chat.messages import has_only_text, without_text_blocks
from agentenv_trl.chat.schemas import ShownTool
from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.content import Messages, joined, portable_messages, shorten
from agentenv_trl.core.errors import SetupError, ToolError, logger
from agentenv_trl.core.images import picture_in
from agentenv_trl.core.score import NO_SCORE
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.signatures import accepts
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import World

_NOT_TOOLS = ("reset", "get_reward", "close")
_QUESTION = re.compile(
    r"(?i)(?:\w+_)?(?:prompt|question|problem|instruction|query|input|message|conversation|task|text)s?(?:_statement)?"
)
ROUTE = "agentenv_task_id"
"""The column that names the task, where the user's rows have a `task_id` of their own."""


@dataclass(eq=False)
class Reservation:
    """Keeps an episode's instance from being reused or closed until the trainer has computed its rewards."""

    row: dict[str, Any]
    instance: Instance | None = None


class RowTask(Task):
    separator: ClassVar[str] = ""


def row_tasks(dataset: Any, split: str) -> list[Task]:
    if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SetupError(
            f"`wrap` takes a Dataset or a list of rows, not {type(dataset).__name__}. Pick one split of a DatasetDict, "
            "use `list(rows.take(n))` for a stream, or `[{}] * n` if `reset` makes up its own problems."
        )
    return [_task(index, row, split) for index, row in enumerate(dataset)]


class WrapBackend(Backend):
    def __init__(
        self,
        factory: Callable[[], Any],
        rows: Any,
        settings: Settings,
        observe: bool | None = None,
        reuse: bool | None = None,
    ) -> None:
        self.factory, self.rows, self.rule, self._settings = factory, rows, settings.rule, settings
        self._has_warned = False
        self.pool = InstancePool(settings.close_timeout)
        self.reservations: weakref.WeakValueDictionary[str, Reservation] = weakref.WeakValueDictionary()
        self.cls = cls = self._find_class()
        self.name = cls.__name__
        methods = dict(inspect.getmembers(cls, inspect.isfunction))
        if "reset" not in methods:
            raise SetupError(f"{self.name} has no `reset(self, **row)`, which every TRL environment needs.")
        self.has_reward = "get_reward" in methods
        tools = (_tool(cls, name) for name in methods if name not in _NOT_TOOLS and not name.startswith("_"))
        self._tools = tuple({tool.name: tool for tool in tools}.values())  # TRL merges aliases by `__name__`.
        may_return_text = inspect.signature(methods["reset"]).return_annotation not in (None, "None", type(None))
        self._observes = may_return_text if observe is None else observe
        self.pool.reuse = self._reuse = not has_close(cls) if reuse is None else reuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.factory, self.rows, self._settings, self._observes, self._reuse)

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
            with contextlib.suppress(ValueError):  # A class with a built-in base may have no signature.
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
        messages = portable_messages(_messages_in(row))  # TRL can call tools only in a conversation.
        as_text = without_text_blocks(messages)
        row["prompt"] = messages if as_text == messages or self._needs_blocks else as_text
        return {**row, ROUTE: task.id} if "task_id" in row else row

    def prompt(self, task: Task) -> Messages | None:
        """A task's own messages hold no calls, so a row whose history has some is shown as in training."""
        messages: Messages = self.row(task)["prompt"]
        return messages if any(message.get("tool_calls") for message in messages) else None

    def problem(self, task: Task) -> Task:
        """The class gets the row alone. The task's config and its seed only say where that row stands."""
        return task.model_copy(update={"config": dict(self.rows[task.config["row"]]), "seed": 0})

    @cached_property
    def _needs_blocks(self) -> bool:
        """A column cannot hold both texts and lists, so one image block keeps the blocks of every row."""
        return not all(has_only_text(message.get("content")) for row in self.rows for message in _messages_in(row))

    def definition(self) -> dict[str, Any]:
        return {"world": self.cls, "environment": self.factory}

    def warn_of_empty_prompt(self, row: Mapping[str, Any]) -> None:
        """Call this when `reset` gave no text. TRL then trains on an empty prompt, without a word."""
        if not self._has_warned and (column := unshown_question(row)) is not None:
            self._has_warned = True
            logger.warning(
                "The model is not shown the column `%s`: the row has no `prompt`, and %s.reset returned no text. "
                "Rename that column to `prompt`, or return its text from `reset`.",
                *(column, self.name),
            )

    def tools(self, task: Task) -> tuple[Tool, ...]:
        return self._tools

    async def make(self) -> World:
        return WrappedWorld(self)

    def observes(self, task: Task) -> bool:
        return self._observes

    def word_mistake(self, error: Exception) -> str:
        return shorten(str({"error": str(error)}), self._settings.max_result_chars)

    async def close(self) -> None:
        await self.pool.close()


class WrappedWorld(World):
    """Its methods are all `async def`, and hand the work to the instance's own thread."""

    def __init__(self, backend: WrapBackend) -> None:
        self._backend = backend
        self._instance = backend.pool.take()
        self._observation = ""
        self._is_reserved = False

    async def reset(self, task: Task) -> None:
        backend, instance = self._backend, self._instance
        reservation = backend.reservations.get(task.config.get("reservation", ""))
        row = copy.deepcopy(backend.rows[task.config["row"]] if reservation is None else reservation.row)
        instance.healthy = False  # This stays false if the reset fails.
        if instance.target is None:
            await instance.build(backend.factory)
        if not accepts(reset := instance.target.reset, (), row):
            raise SetupError(
                f"{type(instance.target).__name__}.reset{inspect.signature(reset)} cannot take a row with the columns "
                f"{list(row)}. TRL calls `reset(**row)`: add the columns that it needs, and `**kwargs` for the rest."
            )
        view = await instance.run(partial(reset, **row))
        self._observation = "" if view is None else _as_text(view, f"{backend.name}.reset")
        if self._observation and not backend.observes(task):
            raise SetupError(
                f"{backend.name}.reset returned text, but nothing waits for it, because of its `-> None` or of "
                "`observe=False`. Pass `observe=True`."
            )
        if not self._observation:
            backend.warn_of_empty_prompt(row)
        instance.healthy = True
        if reservation is not None:
            reservation.instance, self._is_reserved = instance, True

    async def observe(self) -> str:
        return self._observation

    async def run_tool(self, name: str, arguments: dict[str, Any]) -> str:
        instance = self._instance
        method = getattr(instance.target, name)
        instance.healthy = False  # This stays false if the call is cancelled.
        try:
            result = await instance.run(partial(method, **arguments))
        except Exception as error:
            # Arguments that the method does not take are the model's doing, even where `TypeError` counts as a fault.
            if not self._backend.rule.is_mistake(error, (Exception,)) and accepts(method, (), arguments):
                raise
            instance.healthy = True
            raise ToolError(str(error)) from None
        instance.healthy = True
        return _as_text(result, f"{self._backend.name}.{name}")

    async def score(self, reply: str) -> Any:
        if not self._backend.has_reward:
            return NO_SCORE
        self._instance.healthy = False
        reward = await self._instance.run(self._instance.target.get_reward)
        self._instance.healthy = True
        return reward

    async def close(self) -> None:
        if not self._is_reserved:
            await self._backend.pool.give_back(self._instance)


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
    return ShownTool(function["name"], function["description"], function["parameters"], call, shown=schema)


def _task(index: int, row: object, split: str) -> Task:
    if not isinstance(row, Mapping):
        raise SetupError(f"Row {index} is {row!r:.80}. Each row must be a dict of columns, such as {{'prompt': ...}}.")
    try:
        prompt = "" if row.get("prompt") is None or not len(row["prompt"]) else row["prompt"]
        if not isinstance(prompt, str):
            prompt = [_plain_message(message) for message in _messages_in(row)]
        return RowTask(id=str(index), prompt=prompt, split=split, config={"row": index})
    except (TypeError, KeyError, AttributeError, ValueError):
        raise SetupError(
            f"Row {index} has the prompt {row['prompt']!r:.80}. Give text, or messages with `role` and `content`."
        ) from None


def _messages_in(row: Mapping[str, Any]) -> Messages:
    """The row's prompt as a list of messages. pandas gives NumPy arrays in the place of lists."""
    prompt = row.get("prompt")
    if prompt is None or isinstance(prompt, str) or not len(prompt):
        return [{"role": "user", "content": prompt if isinstance(prompt, str) else ""}]
    return [
        {key: value.tolist() if hasattr(value, "tolist") else value for key, value in message.items()}
        for message in prompt
    ]


def _plain_message(message: Mapping[str, Any]) -> dict[str, str]:
    """A text-only copy of a message, for play by hand and for traces. A trainer gets the row's own prompt."""
    role = {"system": "system", "developer": "system", "assistant": "assistant"}.get(message["role"], "user")
    if not isinstance(content := message.get("content") or "", str):
        content = "".join(block.get("text") or "" for block in content)
    return {"role": role, "content": content}


def unshown_question(row: Mapping[str, Any]) -> str | None:
    """The column that seems meant as the prompt, if the row's `prompt` has no text from the user."""
    messages = map(_plain_message, _messages_in(row))
    if any(message["role"] == "user" and message["content"].strip() for message in messages):
        return None
    named = (name for name in row if name != "prompt" and _QUESTION.fullmatch(str(name).strip()))
    return next((name for name in named if isinstance(row[name], str | list) and row[name]), None)


def _as_text(value: Any, where: str) -> str:
    """What TRL would show: the text and images of content blocks, and `str` of anything else."""
    if not (isinstance(value, list) and value and all(map(_is_block, value))):
        return str(value)
    parts = [block["text"] if block["type"] == "text" else picture_in(block) for block in value]
    if None in parts:
        raise SetupError(f"{where} returned an image that is not a PIL image. Open it with `PIL.Image.open`.")
    return joined(parts, "")


def _is_block(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item["type"] in item
