"""Every function here takes an `AgentEnv`, or what a command line would name."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from agentenv_trl.core.task import Task
from agentenv_trl.env import AgentEnv
from agentenv_trl.tasks.bundle import LocalSource

EnvOrSource = AgentEnv | LocalSource


@contextmanager
def opened(source: EnvOrSource) -> Iterator[AgentEnv]:
    """A caller's own environment stays open."""
    if isinstance(source, AgentEnv):
        yield source
    else:
        with AgentEnv.open(source) as env:
            yield env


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
