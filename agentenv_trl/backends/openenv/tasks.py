"""Turns what the Task API lists, or what the caller gave, into tasks that each name one of the server's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from agentenv_trl.backends.openenv.connection import encode
from agentenv_trl.backends.openenv.extension import KEY, VERSION, TaskFacts
from agentenv_trl.backends.openenv.tools import ServerTools
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.data.files import HELD_OUT_SPLITS

_NOT_YET_PROBED = ServerTools({})


@dataclass(frozen=True)
class RemoteTask:
    """A task, and how to play it on the server."""

    task: Task
    selector: dict[str, Any]
    """The reset arguments that name the task on the server."""
    agent: str = ""
    """What the Task API gives as its `agent`. Tasks with the same one are taken to have the same tools."""
    server_tools: ServerTools = _NOT_YET_PROBED
    observes: bool = False
    needs_reply: bool = False
    has_own_end: bool = False
    defines_solved: bool = True


def listed_tasks(splits: Mapping[str, list[Any]], needs_prompts: bool) -> list[RemoteTask]:
    """Without `needs_prompts`, a prompt in a form that a task cannot hold is left out."""
    rows = [
        (split, index, row if isinstance(row, dict) else {"prompt": row} if isinstance(row, str) else {})
        for split, tasks in splits.items()
        for index, row in enumerate(tasks)
    ]
    remote_tasks = []
    known_tools: dict[str, ServerTools] = {}
    for task_id, (split, index, row) in zip(_ids(rows), rows, strict=True):
        try:
            remote = _served(task_id, split, row, known_tools) if KEY in row else _plain(task_id, split, index, row)
        except ValidationError as error:
            if needs_prompts or KEY in row:
                problem = error.errors()[0]
                where = ".".join(map(str, problem["loc"]))
                raise SetupError(
                    f"The server's task {task_id!r} cannot be used ({where}: {problem['msg']}). Pass your own `tasks`."
                ) from None
            remote = _plain(task_id, split, index, {"agent": row.get("agent")})
        remote_tasks.append(remote)
    return remote_tasks


def with_a_split_to_train_on(remote_tasks: list[RemoteTask], settings: Settings) -> list[RemoteTask]:
    """A server's only split, such as `all`, is its training split, unless its name says that it is held out."""
    splits = {remote.task.split for remote in remote_tasks}
    chosen = "split" in settings.model_fields_set
    if len(splits) > 1 or remote_tasks[0].server_tools.served or chosen or splits.pop() in HELD_OUT_SPLITS:
        return remote_tasks
    return [replace(remote, task=remote.task.model_copy(update={"split": settings.split})) for remote in remote_tasks]


def given_tasks(tasks: list[Task], listed: list[RemoteTask]) -> list[RemoteTask]:
    """The caller's tasks. Each is joined to the server's task that its `config` or its id names, if any."""
    by_id = {remote.task.id: remote for remote in listed}
    by_split: dict[str, list[RemoteTask]] = {}
    for remote in listed:
        by_split.setdefault(remote.task.split, []).append(remote)
    remote_tasks = []
    for task in tasks:
        _check_playable(task)
        match = _named(task, by_id, by_split)
        if match is None and listed and listed[0].server_tools.served:
            match = _picked_by_seed(task, by_split)
        remote_tasks.append(RemoteTask(task, {}) if match is None else replace(match, task=_joined(task, match)))
    return remote_tasks


def _ids(rows: list[tuple[str, int, dict[str, Any]]]) -> list[str]:
    """Use the server's ids if they are unique. Failing that, use `split/id`, and failing that, `split/index`."""
    if all(isinstance(row.get("id"), str | int) and row["id"] != "" for *_, row in rows):
        for ids in ([str(row["id"]) for *_, row in rows], [f"{split}/{row['id']}" for split, _, row in rows]):
            if len(set(ids)) == len(ids):
                return ids
    return [f"{split}/{index}" for split, index, _ in rows]


def _plain(task_id: str, split: str, index: int, row: dict[str, Any]) -> RemoteTask:
    prompt = row.get("prompt") or ""
    if row.get("system_prompt") and isinstance(prompt, str):
        prompt = [{"role": "system", "content": row["system_prompt"]}, {"role": "user", "content": prompt}]
    seed = {"seed": row["seed"]} if isinstance(row.get("seed"), int) else {}
    task = Task(id=task_id, split=split, prompt=prompt, **seed)
    return RemoteTask(task, {"split": split, "index": index}, str(row.get("agent") or ""))


def _served(task_id: str, split: str, row: dict[str, Any], known_tools: dict[str, ServerTools]) -> RemoteTask:
    """Tasks with the same tools share one entry of `known_tools`."""
    if not isinstance(row[KEY], dict) or row[KEY].get("version") != VERSION:
        raise SetupError("The server runs another version of agentenv-trl. Install the same one on both sides.")
    facts = TaskFacts.model_validate(row[KEY])
    task = Task(id=task_id, split=split, prompt=facts.prompt, turns=facts.turns, max_calls=facts.max_calls)
    if (key := json.dumps([row.get("tools"), facts.timeouts])) not in known_tools:
        known_tools[key] = ServerTools.listed(row.get("tools"), served=True, timeouts=facts.timeouts)
    rules = facts.observes, facts.needs_reply, facts.has_own_end, facts.defines_solved
    return RemoteTask(task, {"task_id": task_id}, "", known_tools[key], *rules)


def _check_playable(task: Task) -> None:
    if task.files:
        raise SetupError(f"Task {task.id!r} has `files`, which cannot be sent to a server. Serve them with the world.")
    try:
        encode(task.config)
    except (TypeError, ValueError) as error:
        raise SetupError(f"Task {task.id!r}: its config goes to the server's reset, so must be JSON: {error}") from None


def _named(task: Task, by_id: dict[str, RemoteTask], by_split: dict[str, list[RemoteTask]]) -> RemoteTask | None:
    split, index = str(task.config.get("split", task.split)), task.config.get("index")
    if isinstance(index, int):
        return by_split[split][index] if 0 <= index < len(by_split.get(split, ())) else None
    return by_id.get(str(task.config.get("task_id", task.id)))


def _picked_by_seed(task: Task, by_split: dict[str, list[RemoteTask]]) -> RemoteTask:
    if task.config or task.split not in by_split:
        example = next(iter(by_split.values()))[0].task.id
        raise SetupError(
            f"Task {task.id!r} names none of the server's tasks, and a served world takes no `config` from a client. "
            f"Use one of its ids, such as {example!r}, in one of its splits ({', '.join(by_split)}), or pass no tasks."
        )
    remote_tasks = by_split[task.split]
    remote = remote_tasks[task.seed % len(remote_tasks)]
    return replace(remote, selector={**remote.selector, "seed": task.seed})


def _joined(task: Task, match: RemoteTask) -> Task:
    update: dict[str, Any] = {} if task.prompt else {"prompt": match.task.prompt}
    if match.server_tools.served:
        if task.turns and task.turns != match.task.turns:
            raise SetupError(f"Task {task.id!r} has `turns` of its own, but a served world plays the server's.")
        update |= {"turns": match.task.turns, "max_calls": task.max_calls or match.task.max_calls}
    return task.model_copy(update=update)
