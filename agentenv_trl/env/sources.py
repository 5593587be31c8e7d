"""The kinds of source that the commands and `AgentEnv.open` take.

The spelling alone decides a source's kind: the first row of `KINDS` that it fits. Nothing is read or asked to tell.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from agentenv_trl.backends.remote.address import is_address
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import accepts
from agentenv_trl.data.references import BUILT_IN, find_named, names_code, names_table, no_such_world, spelling_of
from agentenv_trl.data.rows import TaskInput

Opener = Callable[[Any, str, TaskInput | None, dict[str, Any]], Any]
"""It makes an environment from the class `AgentEnv`, the source without its prefix, the tasks and the options."""


class SourceKind(NamedTuple):
    spelling: str
    meaning: str
    open: Opener
    fits: Callable[[str], bool] | None = None
    """Without this, the kind is known by the prefix of its spelling, such as `mcp:`."""

    @property
    def prefix(self) -> str:
        return self.spelling.partition(":")[0] + ":" if self.fits is None else ""


def open_source(
    env_class: Any, source: str | os.PathLike[str], tasks: TaskInput | None, options: dict[str, Any]
) -> Any:
    text = spelling_of(source)
    kind = next(kind for kind in KINDS if (text.startswith(kind.prefix) if kind.fits is None else kind.fits(text)))
    if not (name := text.removeprefix(kind.prefix)):
        raise SetupError(f"The source {text!r} names nothing.\n{SOURCE_HELP}")
    return kind.open(env_class, name, tasks, options)


def _by(constructor: str, brings_tasks: bool = False) -> Opener:
    """The opener that calls this class method of `AgentEnv`."""

    def open_(env_class: Any, name: str, tasks: TaskInput | None, options: dict[str, Any]) -> Any:
        if not brings_tasks:
            return getattr(env_class, constructor)(name, tasks, **options)
        _refuse_tasks(name, tasks)
        return getattr(env_class, constructor)(name, **options)

    return open_


def _refuse_tasks(source: str, tasks: TaskInput | None) -> None:
    if tasks is not None:
        raise SetupError(f"{source} brings its own tasks, so leave out `tasks`.")


def _open_server(env_class: Any, url: str, tasks: TaskInput | None, options: dict[str, Any]) -> Any:
    try:
        return env_class(url, tasks, **options)
    except (SetupError, TypeError) as error:
        error.add_note("A plain URL names an OpenEnv server. For an A2E host, write a2e:URL.")
        raise


def _open_table(env_class: Any, file: str, tasks: TaskInput | None, options: dict[str, Any]) -> Any:
    if tasks is not None or not options.keys() & {"reward", "judge"}:
        raise SetupError(
            f"{file} is taken for a table of questions, which needs a grader, such as `-o reward=numeric`, and no "
            f"other `tasks`. If it lists MCP servers, write mcp:{file}. If it holds a world's tasks, name the world "
            "as the source, and pass this file as `tasks`."
        )
    return env_class.from_dataset(file, **options)


def _open_code(env_class: Any, reference: str, tasks: TaskInput | None, options: dict[str, Any]) -> Any:
    named = find_named(reference)
    make = named.reopened if isinstance(named, env_class) else named
    if isinstance(make, type) or not callable(make):
        return env_class.local(reference, tasks, **options)
    _refuse_tasks(reference, tasks)
    if accepts(make, [], {"task": None, "endpoint": None}) and not accepts(make, [], options):
        raise SetupError(f"{reference} makes no AgentEnv. For an agent, name `env = AgentEnv.agent(run, tasks)`.")
    # `train` gives every source a folder for its traces, which a function need not pass on.
    trace_dir = None if accepts(make, [], options) else options.pop("trace_dir", None)
    if not isinstance(env := make(**options), env_class):
        raise SetupError(f"{reference} must return an AgentEnv, not {env!r:.60}.")
    return env if trace_dir is None else env.reopened(trace_dir)


def _open_bundle(env_class: Any, path: str, tasks: TaskInput | None, options: dict[str, Any]) -> Any:
    if not os.path.exists(os.path.expanduser(path)):
        raise no_such_world(path, Path(), SOURCE_HELP)
    return env_class.local(path, tasks, **options)


KINDS = (
    SourceKind("BUILT_IN", "wordle, or another of the worlds below", _by("local"), lambda text: text in BUILT_IN),
    SourceKind("URL", "an OpenEnv server, or a Space as hf://owner/space", _open_server, is_address),
    SourceKind("a2e:URL", "an A2E host", _by("a2e")),
    SourceKind("mcp:FILE", "the MCP servers in a client's JSON file", _by("mcp")),
    SourceKind("gymnasium:ID", "a Gymnasium environment", _by("gymnasium")),
    SourceKind("textarena:GAME", "a TextArena game", _by("textarena", brings_tasks=True)),
    SourceKind("reasoning-gym:NAME", "a dataset of reasoning-gym", _by("reasoning_gym", brings_tasks=True)),
    SourceKind("harbor:FOLDER", "tasks in Harbor's format", _by("harbor", brings_tasks=True)),
    SourceKind("verifiers:NAME", "an installed taskset of verifiers", _by("verifiers", brings_tasks=True)),
    SourceKind("FILE.jsonl", "a table, also as JSON, CSV, TSV, YAML or Parquet", _open_table, names_table),
    SourceKind(
        "FILE.py:NAME, MODULE:NAME", "a World, an AgentEnv, or a function that makes one", _open_code, names_code
    ),
    SourceKind("FOLDER", "a bundle, which is what any other spelling names", _open_bundle, lambda text: True),
)
SOURCE_HELP = "\n".join(
    [
        "SOURCE is one of:",
        *(f"  {kind.spelling:<27}{kind.meaning}" for kind in KINDS),
        f"The built-in worlds: {', '.join(BUILT_IN)}.",
    ]
)
