"""Playing a task at the keyboard. What the model would see is printed as it is; hints of our own are dim."""

import contextlib
import json
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console

from agentenv_trl.core import runtime
from agentenv_trl.core.content import as_text
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.outcome import Outcome, opening_messages
from agentenv_trl.core.tools import Toolset
from agentenv_trl.inspect.records import Messages
from agentenv_trl.inspect.sources import EnvOrSource, opened
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout.health import raise_if_fatal
from agentenv_trl.rollout.reading import ending_of, read_turn

_HELP = (
    'Call a tool as `tool value`, `tool name=value ...` or `tool {"name": value}`. '
    "`/reply TEXT` gives your final reply, and `/quit` scores the game as it stands."
)


def play(
    source: EnvOrSource,
    task_id: str | None = None,
    *,
    model: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    read: Callable[[str], str] = input,
) -> Outcome:
    """Play one task by hand: `task_id`, or the first of the environment's split.

    Args:
        model: Show prompts and results through this model's chat template.
        read: Gives the next line, or raises `EOFError`.
    """
    screen = _Screen(model, chat_template_kwargs)
    with opened(source) as env:
        own = (m.task_id(t) for m in env.sources for t in m.tasks.values() if t.split == m.settings.split)
        worlds, task = env.find(next(own, next(iter(env.tasks))) if task_id is None else task_id)
        episode = worlds.start(task)
        try:
            screen.hint(f"{worlds.name}, task {worlds.task_id(task)}")
            screen.opening(opening_messages(task, runtime.wait(episode.opened)), episode.tools)
            screen.hint(_HELP)
            with contextlib.suppress(EOFError):
                while not episode.over and _move(episode, read("> ").strip(), screen):
                    pass
            outcome = runtime.wait(episode.end())
        finally:
            runtime.wait(episode.abort())
        worlds.record(outcome)
    raise_if_fatal([outcome.fault])
    screen.outcome(outcome)
    return outcome


def _move(episode: Episode, line: str, screen: "_Screen") -> bool:
    """Act on a line, and say whether to read another."""
    name, rest = [*line.split(maxsplit=1), "", ""][:2]
    if name == "/quit":
        return False
    if name in ("/reply", "<done>"):
        episode.end(*ending_of(read_turn(rest if name == "/reply" else line), complete=True))
        return False
    if name.startswith("/"):
        screen.hint(_HELP)
    elif name:
        try:
            arguments = parse_arguments(rest, episode.tools[name].parameters if name in episode.tools else None)
        except (ValueError, RecursionError) as error:
            screen.hint(f"That was not sent: {error}. {_HELP}")
        else:
            screen.result(name, runtime.wait(episode.call(name, arguments)))
    return True


def parse_arguments(text: str, parameters: Mapping[str, Any] | None) -> Any:
    """JSON, or values by name or in order. A tool whose one needed argument is text gets the whole line."""
    if text.startswith("{"):
        return json.loads(text)
    if parameters is None or not text:
        return {}
    properties = parameters.get("properties", {})
    needed = parameters.get("required") or list(properties)
    if len(needed) == 1 and text.partition("=")[0] not in properties and _is_text(properties.get(needed[0])):
        return {needed[0]: text}
    arguments: dict[str, Any] = {}
    for word in shlex.split(text):
        name, equals, value = word.partition("=")
        if not (equals and name.isidentifier()):
            name, value = next((name for name in properties if name not in arguments), ""), word
        if not name:
            raise ValueError(f"there are more values than arguments ({', '.join(properties) or 'none'})")
        arguments[name] = value if _is_text(properties.get(name)) else json_or_text(value)
    return arguments


def _is_text(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


class _Screen:
    def __init__(self, model: Any, template_kwargs: Mapping[str, Any] | None) -> None:
        self._console = Console()
        self._chat = None
        if model is not None:
            from agentenv_trl.inspect.chat import Chat

            self._chat = Chat.of(model, template_kwargs)

    def hint(self, text: str) -> None:
        self._print(text, "dim")

    def opening(self, messages: Messages, tools: Toolset) -> None:
        if (chat := self._chat) is not None:
            self._print(chat.tokenizer.decode(chat.prompt_ids(messages, tools.schemas)))
            return
        self._print("tools", "bold cyan")
        for schema in tools.schemas:
            self._print(as_text(schema))
        for message in messages:
            self._print(message["role"], "bold cyan")
            self._print(as_text(message["content"]))

    def result(self, name: str, text: str) -> None:
        if (chat := self._chat) is not None:
            text = chat.tokenizer.decode(
                chat.result_ids([{"role": "tool", "name": name, "content": chat.defuse(text)}])
            )
        self._print(text)

    def outcome(self, outcome: Outcome) -> None:
        if outcome.fault is not None:
            self._print(f"Unscored: {outcome.fault}", "bold red")
            return
        reward = "No reward" if outcome.reward is None else f"Reward {outcome.reward:g}"
        facts = [reward, "solved" if outcome.solved else "not solved", f"ending: {outcome.ending}"]
        self._print(", ".join([*facts, *(f"{name}: {value:g}" for name, value in outcome.metrics.items())]), "bold")

    def _print(self, text: str, style: str | None = None) -> None:
        self._console.out(printable(text), style=style, highlight=False)
