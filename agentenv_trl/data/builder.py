"""Makes checked tasks from rows, and names the file and line of a bad one."""

import difflib
import gc
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, ValidationError

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.core.task import AccessRule, Task, TaskFile
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.data.access import DEFAULT_ROLE, check_names
from agentenv_trl.data.arrow_rows import without_nones
from agentenv_trl.data.csv_cells import structured
from agentenv_trl.data.paths import FileResolver
from agentenv_trl.data.rows import FIELDS, MAX_TASKS, Place, Row, field_name, split_name
from agentenv_trl.data.shared import BundleContent

_NESTED_FIELDS = {"access": AccessRule.model_fields, "files": TaskFile.model_fields, "prompt": ("role", "content")}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Builder:
    def __init__(self, shared: BundleContent | None = None, tools: Collection[str] | None = None) -> None:
        """Access rules are checked here if the world's `tools` are known."""
        self.tasks: list[Task] = []
        self._shared, self._tools = shared, tools
        self._places: dict[str, Place] = {}
        self._extras: dict[str, Place] = {}
        """The columns that went into `config`, and where each was first seen."""
        self._checked_roles: set[tuple[str, frozenset[str]]] = set()

    def add(self, rows: Iterable[Row], split: str | None = None, sources: FileResolver | None = None) -> None:
        known = len(self._extras)
        # The garbage collector would free nothing here, and would double the loading time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            for row in rows:
                self._keep(self.build(row, split, sources), row.place)
        finally:
            if collecting:
                gc.enable()
        if extras := list(self._extras)[known:]:
            names = ", ".join(f"`{name:.40}`" for name in extras[:10])
            warnings.warn(
                f"{self._extras[extras[0]].source}: Tasks have no field {names}, so this goes into `config`, which the "
                f"model is not shown. To say that you mean it, write `config.{extras[0]:.40}`.",
                stacklevel=2,
            )

    def build(self, row: Row, split: str | None = None, sources: FileResolver | None = None) -> Task:
        place, data, listed_under = row
        if isinstance(data, Task) and self._shared is None and split is None:
            task = data
        else:
            task = self._task(self._with_extras(_fields(data, place), place), place, (split, listed_under), sources)
        self.check_rules(task.access[len(self._shared.access) if self._shared else 0 :], place, task.id)
        self._warn_of_misspelt_role(task, place)
        return task

    def _with_extras(self, fields: dict[str, Any], place: Place) -> dict[str, Any]:
        """Move into `config` each column that is neither a field nor a slip for one that the row lacks."""
        for name in [name for name in fields if name not in FIELDS]:
            head, dot, _ = name.partition(".")
            if (meant := _misspelt(head, FIELDS)) is not None and (dot or meant not in fields):
                hint = f"If it is data for the world, write `config.{name:.40}`."
                raise place.error(f"There is no such field. Did you mean {meant!r}? {hint}", name)
            fields["config"] = _with_key(fields.get("config", {}), [name], fields.pop(name), place, name)
            self._extras.setdefault(name, place)
        return fields

    def _warn_of_misspelt_role(self, task: Task, place: Place) -> None:
        if not task.access:
            return
        role, ruled = pair = task.role or DEFAULT_ROLE, frozenset(rule.role for rule in task.access)
        if pair not in self._checked_roles and (other := _misspelt(role, ruled)) is not None:
            problem = f"Task {task.id!r} plays as {role!r}, so the rules for {other!r} do not apply. Is one misspelt?"
            warnings.warn(str(place.error(problem, "role")), stacklevel=2)
        self._checked_roles.add(pair)

    def check_rules(self, rules: Iterable[AccessRule], place: Place, task_id: str | None = None) -> None:
        if self._tools is None:
            return
        for index, rule in enumerate(rules):
            try:
                # We do not know yet whether the task has `end_turn`, so a rule may name it.
                check_names(rule, [*self._tools, END_TURN] if END_TURN in rule.tools else self._tools)
            except SetupError as error:
                problem = f"Task {task_id!r}: {error}" if task_id else str(error)
                raise place.error(problem, f"access[{index}].tools") from None

    def _task(
        self, fields: dict[str, Any], place: Place, splits: Iterable[str | None], sources: FileResolver | None
    ) -> Task:
        for split in splits:
            if split is not None and fields.setdefault("split", split) != split:
                raise place.error(f"It is {fields['split']!r:.40}, among the tasks of {split!r}. Remove it.", "split")
        if sources is not None and "files" in fields:
            fields["files"] = sources.files(fields["files"], place)
        if sources is not None and isinstance(fields.get("prompt"), list):
            fields["prompt"] = sources.with_images(fields["prompt"], place)
        if self._shared is not None:
            self._shared.fill(fields, place)
        try:
            task = Task.model_validate(fields)
        except ValidationError as error:
            raise explain(error, lambda _: place, Task, len(self._shared.access) if self._shared else 0) from None
        _check_prompt(task, place)
        _check_role(task, place)
        return task

    def _keep(self, task: Task, place: Place) -> None:
        if (first := self._places.get(task.id)) is not None:
            raise place.error(
                f"Two tasks have the id {task.id!r}; the first is at {first}. Give each its own, across all splits.",
                "id",
            )
        if len(self.tasks) >= MAX_TASKS:
            raise place.error(f"The limit is {MAX_TASKS:,} tasks. Keep fewer.")
        self._places[task.id] = place
        self.tasks.append(task)


def _fields(data: Any, place: Place) -> dict[str, Any]:
    """A row's fields under their proper names, with `config.x` moved into `config`."""
    if isinstance(data, Task):
        return {name: value for name, value in data if name in data.model_fields_set and value is not None}
    if not isinstance(data, Mapping):
        raise place.error(f"A task has named fields, such as `id` and `prompt`, but this is {data!r:.60}.")
    fields: dict[str, Any] = {}
    for key, value in data.items():
        name = key if key in FIELDS else field_name(str(key))
        if name in fields:
            raise place.error("It is given twice. Remove one.", name)
        if value is not None and not (isinstance(value, float) and value != value):  # pandas writes NaN for "absent"
            fields[name] = _tidied(name, value, place)
    for name in [name for name in fields if name.startswith("config.")]:
        fields["config"] = _with_key(fields.get("config", {}), name.split(".")[1:], fields.pop(name), place, name)
    return fields


@lru_cache(maxsize=1024)
def _misspelt(written: str, known: frozenset[str]) -> str | None:
    """The name that `written` is a slip for, as `promt` is for `prompt`. Neither `tiles` nor `files2` is one."""
    return next((name for name in sorted(known) if name != written and _is_slip(written.lower(), name.lower())), None)


def _is_slip(written: str, name: str) -> bool:
    if written != name and re.sub(r"\d", "", written) == re.sub(r"\d", "", name):
        return False
    is_close = sorted(written) == sorted(name) or difflib.SequenceMatcher(None, written, name).ratio() >= 0.8
    return is_close and written[:1] == name[:1]


def _tidied(name: str, value: Any, place: Place) -> Any:
    if name == "split" and isinstance(value, str):
        return split_name(value)
    if name in ("config", "access", "files"):
        if isinstance(value, str) and (name != "files" or value.startswith(("[", "{"))):
            value = structured(value, place, name)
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


def _check_prompt(task: Task, place: Place) -> None:
    """JSON can hold a lone surrogate, such as half of an emoji. Arrow and tokenizers both refuse that."""
    texts = [task.prompt] if isinstance(task.prompt, str) else [message["content"] for message in task.prompt]
    if any(not text.isascii() and _SURROGATE.search(text) for text in texts):
        raise place.error("It holds half of a character (a lone surrogate). Remove it.", "prompt")


def _check_role(task: Task, place: Place) -> None:
    """If a task says `Admin` and its rules say `admin`, no rule would apply, and it would get every tool."""
    role, ruled = task.role or DEFAULT_ROLE, {rule.role for rule in task.access}
    for other in ruled - {role}:
        if other.strip().lower() == role.strip().lower():
            raise place.error(f"The task plays as {role!r}, and a rule names {other!r}. Spell them alike.", "role")


def explain(
    error: ValidationError, locate: Callable[[str], Place], model: type[BaseModel], shared_rules: int = 0
) -> SetupError:
    """Report only pydantic's most specific error. One misspelt field or one bad value can cause several."""
    problem = max(error.errors(), key=lambda e: (e["type"] == "extra_forbidden", len(e["loc"])))
    path = [part for part in problem["loc"][1:] if isinstance(part, int) or not re.fullmatch(r"str|.*\[.*", part)]
    top = str(problem["loc"][0]) if problem["loc"] else ""
    place = locate(top)
    if top == "access" and path and isinstance(path[0], int):
        path[0] -= shared_rules
    field = top + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if problem["type"] == "missing":
        return place.error("It is missing. Add it, or rename the column that holds it.", field)
    if problem["type"] != "extra_forbidden":
        return place.error(f"{problem['msg']}; got {problem['input']!r:.60}.", field)
    known = _NESTED_FIELDS.get(top, ()) if path else model.model_fields
    hint = f" Data for the world goes in `config`, as `config.{top:.40}`." if not path else ""
    return place.error(f"There is no such field.{did_you_mean(str(problem['loc'][-1]), known)}{hint}", field)
