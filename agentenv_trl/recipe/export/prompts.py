"""The tools and the prompt that a model was trained with. They come from traces, so the run's code is not needed."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agentenv_trl.chat.messages import text_of
from agentenv_trl.core.content import Messages, portable_messages
from agentenv_trl.runs.stats import grouped
from agentenv_trl.runs.trace_reader import Trace, Transcript

TOOLS, SYSTEM_PROMPT, REQUEST = "tools.json", "system_prompt.txt", "request.json"
_TASKS_READ = 256


def prompt_files(
    traces: Sequence[Trace], training_split: Callable[[str], str], how_to_play: Callable[[str], str]
) -> tuple[dict[Path, str], list[str]]:
    """The files to write, and a note on each part that has none. In a mix, each world gets a folder.

    Only the tasks of a world's training split are read, so nothing of a held-out task leaves with the model. A file
    holds what most of them share, so no task's own text does.

    Args:
        training_split: Gives that split for a world's name.
        how_to_play: Gives, for a split, a sentence that says how to get traces of it.
    """
    last_run = {trace.world: trace.run_number for trace in traces if trace.phase == "train"}
    played = (trace for trace in traces if trace.run_number == last_run.get(trace.world, 1) and not trace.fault)
    worlds = grouped(played, lambda trace: trace.world)
    files, notes = {}, []
    for world, its_traces in worlds.items():
        folder = Path("worlds", re.sub(r"[^\w+-]+", "_", world)) if len(worlds) > 1 else Path()
        split = training_split(world)
        latest = {trace.task_id: trace for trace in reversed(its_traces) if trace.split == split}
        games = [trace.transcript() for trace in itertools.islice(latest.values(), _TASKS_READ)]
        tools = _shared([game.tools for game in games], at_least=1)
        system = _shared(systems := [_system_prompt(game.prompt) for game in games])
        files[folder / TOOLS] = _as_json(tools) if tools is not None else ""
        files[folder / SYSTEM_PROMPT] = system or ""
        files[folder / REQUEST] = _as_json(request) if (request := _shared(list(map(_request, games)))) else ""
        if tools is None:
            why = "tools differ from task to task." if games else f"training tasks have no traces. {how_to_play(split)}"
            notes.append(f"There is no {folder / TOOLS}, since {world}'s {why}")
        if system is None and any(systems):
            notes.append(f"There is no {folder / SYSTEM_PROMPT}, since {world}'s system prompt may be a task's own.")
    return {path: text for path, text in files.items() if text}, notes


def _shared(values: list[Any], at_least: int = 2) -> Any:
    """The value that more than half of them have, or `None`. A text that only one task has is that task's own."""
    counts = Counter(map(json.dumps, values)).items()
    return next((json.loads(text) for text, count in counts if count >= at_least and 2 * count > len(values)), None)


def _system_prompt(prompt: Messages) -> str:
    return "".join(text_of(each["content"]) for each in portable_messages(prompt) if each["role"] == "system")


def _request(game: Transcript) -> dict[str, Any] | None:
    """A game's first request to a chat API, unless it has an image, of which a trace keeps only a small copy."""
    if not game.prompt or any(isinstance(message.get("content"), list) for message in game.prompt):
        return None
    tools = {"tools": game.tools, "parallel_tool_calls": False} if game.tools else {}
    return {"messages": portable_messages(game.prompt), **tools}


def _as_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
