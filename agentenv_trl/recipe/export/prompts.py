"""The tools and the prompt that a model was trained with. They come from traces, so the run's code is not needed."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentenv_trl.chat.messages import text_of
from agentenv_trl.core.content import Messages, portable_messages
from agentenv_trl.runs.stats import grouped
from agentenv_trl.runs.trace_reader import Trace, Transcript

TOOLS, SYSTEM_PROMPT, REQUEST = "tools.json", "system_prompt.txt", "request.json"
_TASKS_READ = 256


def prompt_files(traces: Sequence[Trace]) -> tuple[dict[Path, str], list[str]]:
    """The files to write, and a note on each part that has none. In a mix, each world gets a folder.

    A file holds what most of a world's tasks share, so no task's own data leaves with the model.
    """
    last_run = {trace.world: trace.run_number for trace in traces if trace.phase == "train"}
    played = (trace for trace in traces if trace.run_number == last_run.get(trace.world, 1) and not trace.fault)
    worlds = grouped(played, lambda trace: trace.world)
    files, notes = {}, []
    for world, its_traces in worlds.items():
        folder = Path("worlds", re.sub(r"[^\w+-]+", "_", world)) if len(worlds) > 1 else Path()
        latest = {trace.task_id: trace for trace in reversed(its_traces)}
        games = [trace.transcript() for trace in itertools.islice(latest.values(), _TASKS_READ)]
        tools = _shared([game.tools for game in games])
        system = _shared([_system_prompt(game.prompt) for game in games])
        files[folder / TOOLS] = _as_json(tools) if tools is not None else ""
        files[folder / SYSTEM_PROMPT] = system or ""
        files[folder / REQUEST] = _as_json(request) if (request := _shared(list(map(_request, games)))) else ""
        for name, part, value in ((TOOLS, "tools differ", tools), (SYSTEM_PROMPT, "system prompt differs", system)):
            if value is None:
                notes.append(f"There is no {folder / name}, since {world}'s {part} from task to task.")
    return {path: text for path, text in files.items() if text}, notes


def _shared(values: list[Any]) -> Any:
    """The value that more than half of them have, or `None`."""
    text, count = Counter(map(json.dumps, values)).most_common(1)[0]
    return json.loads(text) if 2 * count > len(values) else None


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
