"""What the commands are given: an `AgentEnv` or its name, a model or its name, and tasks as text to compare."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.task import Task
from agentenv_trl.data.bundles import LocalSource
from agentenv_trl.env import AgentEnv
from agentenv_trl.rollout.suite import Suite

if TYPE_CHECKING:
    from agentenv_trl.chat.renderer import Renderer

EnvOrSource = AgentEnv | LocalSource
TasksById = dict[str, tuple[Suite, Task]]


@contextmanager
def opened(source: EnvOrSource) -> Iterator[AgentEnv]:
    """A caller's own environment stays open."""
    if isinstance(source, AgentEnv):
        yield source
    else:
        with AgentEnv.open(source) as env:
            yield env


def renderer_of(model: Any, template_kwargs: Mapping[str, Any] | None) -> "Renderer | None":
    if model is None:
        return None
    from agentenv_trl.chat.renderer import Renderer

    return Renderer.load(model, template_kwargs)


def tasks_digest(tasks: TasksById) -> str:
    hashed = hashlib.sha256()
    for task_id, (suite, task) in sorted(tasks.items()):
        row = suite.backend.row(task)  # a wrapped class keeps its data here
        hashed.update(ascii((task_id, task.seed, task_content(task), spelled(row))).encode())
    return hashed.hexdigest()


def task_content(task: Task) -> str:
    """All that sets a problem apart but its seed."""
    return spelled({name: value for name, value in vars(task).items() if name not in ("id", "split", "seed")})


def spelled(content: object) -> str:
    """As text that is alike in every process."""
    try:
        return json.dumps(content, sort_keys=True, default=_without_addresses)
    except (TypeError, ValueError):  # a config with keys that JSON cannot hold
        return _without_addresses(content)


def _without_addresses(value: object) -> str:
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value.tolist() if hasattr(value, "tolist") else value))
