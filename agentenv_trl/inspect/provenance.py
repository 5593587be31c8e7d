"""What a run or an evaluation was made from, and what has changed since.

A record holds digests, and no code, key or answer.
"""

import functools
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from agentenv_trl.backends.remote.address import is_loopback
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.fingerprints import CREDENTIAL, UNSURE, digest, files_digest, fingerprint
from agentenv_trl.inspect.inputs import spelled, tasks_digest
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.stats import grouped

VERSION = 1
OPERATIONAL = re.compile(r".*token|headers|ca_file|trace_dir|runner.*|.*_timeout|.*_retries|max_(con|fault).*")
"""The keywords of `AgentEnv` that only say how to reach a world, and how long to wait for it."""
_NO_PART_OF_A_WORLD = ("batch_step", "data_root", "probe_each_task", "split")
_ADDRESS, _CODE = "the address", "the code of "
_MAYBE = " may have changed"
_MAX_LISTED = 8

Record = dict[str, Any]


def record(env: AgentEnv, task_ids: Collection[str] | None = None, weights: str | None = None) -> Record:
    """Describe the worlds of `env` with these tasks, by default all, and the digest of a model's `weights`."""
    by_suite = grouped(map(env.find, env.tasks if task_ids is None else task_ids), lambda pair: pair[0])
    worlds = {suite.name: _world(suite, [task for _, task in pairs]) for suite, pairs in by_suite.items()}
    return {"version": VERSION, "python": "{}.{}".format(*sys.version_info), "weights": weights, "worlds": worlds}


def _world(suite: Suite, tasks: list[Task]) -> dict[str, str]:
    given = suite.settings.model_dump(exclude_defaults=True, exclude={"faults"})
    if faults := suite.settings.faults:  # Stored runs record a lone pattern as it is.
        given["faults"] = faults[0] if len(faults) == 1 else faults
    given |= suite.backend.definition()
    world, keywords, address = given.pop("world", None), given.pop("world_kwargs", {}), given.pop("address", None)
    values = {f"the keyword {name}": value for name, value in keywords.items() if not CREDENTIAL.fullmatch(name)}
    values |= {
        f"the option {name}": value
        for name, value in given.items()
        if not (OPERATIONAL.fullmatch(name) or name in _NO_PART_OF_A_WORLD)
    }
    digests, code = fingerprint({"the class": world, **values}, getattr(world, "__module__", "").partition(".")[0])
    digests |= {name: each.removeprefix(UNSURE) for name, each in digests.items() if name.startswith("the option")}
    parts = digests | {_CODE + name: value for name, value in code.items()} | _tools(suite, tasks)
    if address is not None:
        # A server on this machine often takes whichever port is free.
        parts[_ADDRESS] = "this machine" if is_loopback(address.host) else address.url
    if isinstance(baseline := getattr(world, "baseline", None), str | Path):
        parts["the baseline"] = digest(files_digest(baseline))
    for split, its_tasks in grouped(tasks, lambda task: task.split).items():
        parts[f"the set of {split} tasks"] = f"{len(its_tasks):,} ({_tasks_digest(suite, its_tasks)})"
    return parts


def _tools(suite: Suite, tasks: Iterable[Task]) -> dict[str, str]:
    toolsets = {toolset.key: toolset for toolset in map(suite.toolset, tasks)}
    tools = grouped((tool for toolset in toolsets.values() for tool in toolset.values()), lambda tool: tool.name)
    return {f"the tool {name}": digest(sorted({*map(_tool, its)})) for name, its in tools.items()}


def _tool(tool: Tool) -> str:
    return spelled([tool.schema, [kind.__name__ for kind in tool.mistakes]])


def _tasks_digest(suite: Suite, tasks: Iterable[Task]) -> str:
    """A task's files count by their content, so they may move."""
    by_id, content_of = {}, functools.cache(files_digest)
    for task in tasks:
        files = [(file.dest or Path(file.src).name, file.checksum or content_of(file.src)) for file in task.files]
        by_id[task.id] = suite, task.model_copy(update={"files": files}) if files else task
    return digest(tasks_digest(by_id))


def has_server(made_from: Record) -> bool:
    """A server's code is not in the record, so it may have changed unseen."""
    return any(_ADDRESS in parts for parts in made_from["worlds"].values())


def changes(earlier: Record, now: Record) -> list[str]:
    """How `now` differs, in words."""
    if earlier.get("version") != VERSION:
        raise SetupError("This folder was written by a later release of agentenv_trl. Use that one, or a new folder.")
    found = []
    if earlier["weights"] and now["weights"] and earlier["weights"] != now["weights"]:
        found.append("the model's weights changed")
    if earlier["worlds"].keys() != now["worlds"].keys():
        return [*found, f"the world was {', '.join(earlier['worlds'])}, now {', '.join(now['worlds'])}"]
    in_worlds = [
        f"{name}: {change}" if len(now["worlds"]) > 1 else change
        for name, parts in now["worlds"].items()
        for change in _changed_parts(earlier["worlds"][name], parts)
    ]
    if earlier["python"] != now["python"] and any(_CODE in change for change in in_worlds):
        found.append(f"Python was {earlier['python']}, now {now['python']}, so the code{_MAYBE}")
        in_worlds = [change for change in in_worlds if _CODE not in change]
    return found + in_worlds


def _changed_parts(earlier: Mapping[str, str], now: Mapping[str, str]) -> Iterable[str]:
    for name in {**now, **earlier}:
        old, new = earlier.get(name, ""), now.get(name, "")
        if old != new and UNSURE in (old[:1], new[:1]):
            yield name.replace(_CODE, "the value of ") + _MAYBE
        elif not (old and new):
            yield f"{name} is {'new' if name in now else 'gone'}"
        elif old != new:
            yield f"{name} changed" if new.startswith("#") else f"{name} was {old}, now {new}"


def certain(changed: list[str]) -> list[str]:
    """These changes, unless each may be harmless. A program that has only those must go on working."""
    return [] if all(change.endswith(_MAYBE) for change in changed) else changed


def listed(items: list[str], separator: str = "; ", most: int = _MAX_LISTED) -> str:
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join(items[:most] + more)
