"""What a run or an evaluation was made from: its settings, its model's weights, and each world's source and tasks.

Whatever may hold a key or an answer is kept only as a digest.
"""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentenv_trl.core.hosts import is_loopback
from agentenv_trl.core.task import Task
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs.digests import TaskDigests, files_digest, stable_text
from agentenv_trl.runs.stats import grouped
from agentenv_trl.runs.user_code import CREDENTIAL, UserCode, digest

OPERATIONAL = re.compile(r".*token|headers|ca_file|trace_dir|runner.*|.*_timeout|.*_retries|max_(con|fault).*")
"""The keywords of `AgentEnv` that only say how to reach a world, and how long to wait for it."""
_NO_PART_OF_A_WORLD = ("batch_step", "data_root", "probe_each_task", "split")
_SERVERS_TOOLS = "the server's tools"
_WEIGHT_SAMPLES = 256
_MAX_LISTED = 8

Worlds = dict[str, dict[str, str]]
"""For each world, its parts by the words that name them in a message."""


@functools.cache
def _release() -> str:
    """Built-in worlds and graders are this package's code, and a checkout can change without a new version number."""
    return digest([files_digest(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


@dataclass(frozen=True)
class Identity:
    """Two runs are the same run if `changes` finds nothing between them."""

    settings: dict[str, Any]
    weights: str | None = None
    worlds: Worlds = field(default_factory=dict)
    warm_start: Worlds = field(default_factory=dict)
    """The worlds whose expert gave the warm start, if they are not those that are trained on."""
    teacher_weights: str | None = None
    release: str | None = field(default_factory=_release)
    """A digest of this package. It is `None` for an older stored form, of whose worlds only some parts compare."""

    def changes(self, now: "Identity") -> list[str]:
        """How `now` differs, in words. What only one of the two knows is no difference."""
        found = [f"{name} was {self.settings[name]!r}, now {now.settings[name]!r}" for name in self.other_settings(now)]
        if self.weights and now.weights and self.weights != now.weights:
            found.append("the model's weights changed")
        if self.teacher_weights and now.teacher_weights and self.teacher_weights != now.teacher_weights:
            found.append("the teacher's weights changed")
        knows_every_part = bool(self.release and now.release)
        found += _changed_worlds(self.worlds, now.worlds, knows_every_part)
        in_warm_start = _changed_worlds(self.warm_start, now.warm_start, knows_every_part)
        return found + [f"in the warm start, {each}" for each in in_warm_start]

    def other_settings(self, now: "Identity") -> list[str]:
        """The names of those that differ. Files may move, where their content is on record."""

        def is_known_by_content(name: str) -> bool:
            old, new = Path(str(self.settings[name])), Path(str(now.settings[name]))
            if name in ("model_name_or_path", "policy", "teacher"):
                weights = self.teacher_weights if name == "teacher" else self.weights
                return bool(weights) and new.is_dir() and old.name == new.name
            return name in ("source", "tasks") and bool(self.release)

        differing = (name for name, value in now.settings.items() if self.settings.get(name, value) != value)
        return [name for name in differing if not is_known_by_content(name)]

    def unseen_change(self, now: "Identity") -> str | None:
        """Why a world may have changed although `changes` finds nothing."""
        if any_is_served(now.worlds):
            return "A server's code cannot be seen"
        return None if self.release == now.release else "Another release of agentenv_trl played the world"

    def shares_a_world(self, other: "Identity") -> bool:
        """Whether a world has the same name or the same tasks in both."""

        def marks(worlds: Worlds) -> set[str]:
            parts = (part for each in worlds.values() for part in each.items())
            return {*worlds, *(value for name, value in parts if name.endswith("tasks") and value.startswith("#"))}

        return not marks(self.worlds).isdisjoint(marks(other.worlds))


def any_is_served(worlds: Worlds) -> bool:
    """Of such a world, only the tools' schemas and the tasks are known."""
    return any(_SERVERS_TOOLS in parts for parts in worlds.values())


def _changed_worlds(earlier: Worlds, now: Worlds, knows_every_part: bool) -> Iterator[str]:
    if earlier and now and earlier.keys() != now.keys():
        yield f"the world was {', '.join(earlier)}, now {', '.join(now)}"
        return
    for world in (each for each in now if each in earlier):
        where = f"{world}: " if len(now) > 1 else ""
        for name in now[world] | earlier[world]:
            old, new = earlier[world].get(name), now[world].get(name)
            if old and new and old != new:
                yield f"{where}{name} changed" if new.startswith("#") else f"{where}{name} was {old}, now {new}"
            elif knows_every_part and old != new:
                yield f"{where}{name} is {'new' if new else 'gone'}"


def listed(items: list[str], separator: str = "; ", most: int = _MAX_LISTED) -> str:
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join(items[:most] + more)


def describe_worlds(suites: Iterable[Suite]) -> Worlds:
    return {suite.name: describe_world(suite, list(suite.tasks.values())) for suite in suites}


def describe_world(suite: Suite, tasks: list[Task]) -> dict[str, str]:
    """A setting that is left at its default is not listed, so a release that adds one changes no world."""
    given = suite.settings.model_dump(exclude_defaults=True) | suite.backend.definition()
    keywords = {name: value for name, value in given.pop("world_kwargs", {}).items() if not CREDENTIAL.fullmatch(name)}
    code, parts = UserCode(getattr(given.get("world"), "__module__", "").partition(".")[0]), {}
    if given.keys() & {"address", "servers"}:
        toolsets = {toolset.key: toolset for toolset in map(suite.toolset, tasks)}
        parts[_SERVERS_TOOLS] = digest(sorted({stable_text(each.schemas) for each in toolsets.values()}))
    if address := given.pop("address", None):  # A server on this machine often takes whichever port is free.
        parts["the address"] = "this machine" if is_loopback(address.host) else address.url
    if isinstance(baseline := given.pop("baseline", getattr(given.get("world"), "baseline", None)), str | Path):
        parts["the baseline"] = digest(files_digest(baseline))
    for name, value in given.items():
        if not (value is None or name in _NO_PART_OF_A_WORLD or OPERATIONAL.fullmatch(name)):
            parts[name] = digest(code.plain(value))
    parts |= {f"world_kwargs.{name}": digest(code.plain(value)) for name, value in keywords.items()}
    parts |= {f"the source of {name}": each for name, each in code.digests().items()}
    for split, its in grouped(tasks, lambda task: task.split).items():
        parts |= {f"the number of {split} tasks": f"{len(its):,}", f"the {split} tasks": _tasks_digest(suite, its)}
    return parts


def _tasks_digest(suite: Suite, tasks: Iterable[Task]) -> str:
    hashed, digests = hashlib.sha256(), TaskDigests()
    for task in sorted(tasks, key=lambda task: task.id):
        row = suite.backend.row(task)  # A wrapped class keeps its data here.
        hashed.update(ascii((task.id, task.seed, digests.content(task), stable_text(row))).encode())
    return digest(hashed.hexdigest())


def weights_digest(model: Any) -> str | None:
    """For a loaded model or a model's folder. A name on the Hub or on a server gives `None`."""
    if isinstance(model, str | os.PathLike):
        files = sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("*_model*.bin")])
        return digest([files_digest(file) for file in files]) if files else None
    tensors = [weight.detach().flatten() for weight in model.parameters() if not weight.is_meta]
    return digest([tensor[:: max(1, len(tensor) // _WEIGHT_SAMPLES)].float().tolist() for tensor in tensors])
