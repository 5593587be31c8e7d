"""Makes checked tasks from rows, and names the file and line of a bad one."""

import contextlib
import gc
import re
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, Self

from pydantic import ValidationError

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import AccessRule, Task
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.data.access import DEFAULT_ROLE, check_names, check_role
from agentenv_trl.data.files import FIELDS, Place, Row, field_name, split_name
from agentenv_trl.data.json_files import json_in_cell
from agentenv_trl.data.paths import FileResolver
from agentenv_trl.data.rows import TaskInput, all_rows, by_split, is_stream, path_of, without_nones
from agentenv_trl.data.streams import TaskStream, streamed_id

_SURROGATE = re.compile("[\ud800-\udfff]")


def load_tasks(tasks: TaskInput) -> list[Task]:
    """Tasks from a file, a `datasets.Dataset`, tasks or dicts, or a dict of any of these by split."""
    return TaskLoader().load(tasks, may_stream=False).tasks


@contextlib.contextmanager
def paused_garbage_collection() -> Iterator[None]:
    """While many tasks or rows are made, the collector would free nothing, and would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Loader(ABC):
    """Collects the tasks of one world. A subclass says how a row becomes a task."""

    is_table = False

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.stream: TaskStream | None = None
        """Training tasks without end. `tasks` then holds only the first of them."""

    def load(self, sources: TaskInput, may_stream: bool = True) -> Self:
        with paused_garbage_collection():
            for split, source in by_split(sources):
                if may_stream and split in (None, "train") and is_stream(source):
                    self.stream = TaskStream(source, partial(self.make, source=source, split=split, is_streamed=True))
                    self.tasks += self.stream.sample()
                else:
                    self.tasks += self.make(all_rows(source, self.is_table, len(self.tasks)), source, split)
        return self

    @abstractmethod
    def make(self, rows: deque[Row], source: Any, split: str | None, is_streamed: bool = False) -> Iterator[Task]:
        """A task for each row. This empties `rows` as it goes, so that rows and tasks are not all held at once."""


class TaskLoader(Loader):
    """Reads each row as the fields of a `Task`. Access rules are checked here if the world's `tools` are known."""

    def __init__(self, tools: Collection[str] | None = None) -> None:
        super().__init__()
        self._tools = tools
        self._places: dict[str, Place] = {}
        self._extra_columns: dict[str, Place] = {}
        self._checked_roles: set[tuple[str, frozenset[str]]] = set()

    def make(self, rows: deque[Row], source: Any, split: str | None, is_streamed: bool = False) -> Iterator[Task]:
        resolver, known = self.resolver(source), len(self._extra_columns)
        while rows:
            place, data, listed_under = row = rows.popleft()
            if is_streamed and isinstance(data, Mapping):
                data = {"id": streamed_id(row), **data}
            task = self.task(data, place, [name for name in (split, listed_under) if name is not None], resolver)
            if task.access:
                self._check_role(task, place)
            if not is_streamed and (first := self._places.setdefault(task.id, place)) is not place:
                problem = f"Two tasks have the id {task.id!r}; the first is at {first}."
                raise place.error(f"{problem} Give each its own, across all splits.", "id")
            yield task
        if extras := list(self._extra_columns)[known:]:
            names = ", ".join(f"`{name:.40}`" for name in extras[:10])
            warnings.warn(
                f"{self._extra_columns[extras[0]].source}: Tasks have no field {names}, so this goes into `config`, "
                f"which the model is not shown. To say that you mean it, write `config.{extras[0]:.40}`.",
                stacklevel=2,
            )

    def resolver(self, source: Any) -> FileResolver | None:
        """What resolves the paths that the rows of `source` name. Paths from Python stay as they are."""
        return None if (path := path_of(source)) is None else FileResolver(path.parent, confined=False)

    def task(self, data: Any, place: Place, splits: list[str], resolver: FileResolver | None) -> Task:
        if isinstance(data, Task) and not splits:  # It stays the object that it is, perhaps of a subclass.
            self.check_rules(data.access, place)
            return data
        fields = self._fields(data, place)
        for split in splits:
            if fields.setdefault("split", split) != split:
                raise place.error(f"It is {fields['split']!r:.40}, among the tasks of {split!r}. Remove it.", "split")
        if resolver is not None and "files" in fields:
            fields["files"] = resolver.files(fields["files"], place)
        if resolver is not None and isinstance(fields.get("prompt"), list):
            fields["prompt"] = resolver.with_images(fields["prompt"], place)
        task = validated(self.with_defaults(fields, place), place)
        self.check_rules(task.access, place)
        return task

    def with_defaults(self, fields: dict[str, Any], place: Place) -> dict[str, Any]:
        return fields

    def check_rules(self, rules: Iterable[AccessRule], place: Place) -> None:
        if self._tools is None:
            return
        for index, rule in enumerate(rules):
            try:
                # We do not know yet whether the task has `end_turn`, so a rule may name it.
                check_names(rule, [*self._tools, END_TURN] if END_TURN in rule.tools else self._tools)
            except SetupError as error:
                raise place.error(str(error), f"access[{index}].tools") from None

    def _check_role(self, task: Task, place: Place) -> None:
        roles = task.role or DEFAULT_ROLE, frozenset(rule.role for rule in task.access)
        if roles not in self._checked_roles:
            check_role(*roles, place)
            self._checked_roles.add(roles)

    def _fields(self, data: Any, place: Place) -> dict[str, Any]:
        """A row's fields under their proper names. `config.x`, and any column that is no field, goes into `config`."""
        if isinstance(data, Task):
            return given_fields(data)
        if not isinstance(data, Mapping):
            raise place.error(f"A task has named fields, such as `id` and `prompt`, but this is {data!r:.60}.")
        fields: dict[str, Any] = {}
        for key, value in data.items():
            name = key if key in FIELDS else field_name(str(key))
            if name in fields:
                raise place.error("It is given twice. Remove one.", name)
            if value is not None and not (isinstance(value, float) and value != value):  # pandas fills gaps with NaN.
                fields[name] = _tidied(name, value, place)
        others = [name for name in fields if name not in FIELDS]
        for name in sorted(others, key=lambda name: not name.startswith("config.")):
            if name.startswith("config."):
                keys = name.split(".")[1:]
            else:
                keys = [name]
                self._extra_columns.setdefault(name, place)
            fields["config"] = _with_key(fields.get("config", {}), keys, fields.pop(name), place, name)
        return fields


def given_fields(task: Task) -> dict[str, Any]:
    return {name: value for name, value in task if name in task.model_fields_set and value is not None}


def _tidied(name: str, value: Any, place: Place) -> Any:
    if name == "split" and isinstance(value, str):
        return split_name(value)
    if name in ("config", "access", "files"):
        if isinstance(value, str) and (name != "files" or value.startswith(("[", "{"))):
            value = json_in_cell(value, place, name)
        if name != "config":
            items = value if isinstance(value, list | tuple) else [value]
            bare = str | PurePath if name == "files" else ()
            return [{"src": item} if isinstance(item, bare) else without_nones(item) for item in items]
    return without_nones(value) if name == "prompt" else value


def _with_key(config: Any, keys: list[str], value: Any, place: Place, field: str) -> dict[str, Any]:
    key, *rest = keys
    if not isinstance(config, Mapping) or (key in config and not rest):
        raise place.error("`config` already has a value there. Remove one.", field)
    return {**config, key: _with_key(config.get(key, {}), rest, value, place, field) if rest else value}


def validated(fields: dict[str, Any], place: Place) -> Task:
    try:
        task = Task.model_validate(fields)
    except ValidationError as error:
        raise place.error(*explain(error)) from None
    # JSON can hold a lone surrogate, such as half of an emoji. Arrow and tokenizers both refuse that.
    for text in [task.prompt] if isinstance(task.prompt, str) else [message["content"] for message in task.prompt]:
        if not text.isascii() and _SURROGATE.search(text):
            raise place.error("It holds half of a character (a lone surrogate). Remove it.", "prompt")
    return task


def explain(error: ValidationError) -> tuple[str, str]:
    """pydantic's most specific problem, and its field. One bad value can cause several."""
    problem = max(error.errors(), key=lambda each: (each["type"] == "extra_forbidden", len(each["loc"])))
    top, *inner = problem["loc"] or ("",)
    # pydantic also names the member of a union that failed, which is no part of the field's name.
    path = [part for part in inner if isinstance(part, int) or not re.fullmatch(r"str|.*\[.*", part)]
    field = str(top) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if problem["type"] == "missing":
        return "It is missing. Add it, or rename the column that holds it.", field
    if problem["type"] == "extra_forbidden":
        return "There is no such field. Correct its name, or remove it.", field
    return f"{problem['msg']}; got {problem['input']!r:.60}.", field
