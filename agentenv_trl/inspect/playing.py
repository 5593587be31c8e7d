"""Playing a task at the keyboard. What the model would see is printed as it is; hints of our own are dim."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Console

from agentenv_trl.chat.tokens import Segment, Tools
from agentenv_trl.chat.turns import action_of, read_turn
from agentenv_trl.core import runtime
from agentenv_trl.core.content import Messages, as_text, assistant_message
from agentenv_trl.core.episode import Action
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.tools import Toolset
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.inputs import EnvOrSource, opened, renderer_of
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout import loop
from agentenv_trl.rollout.health import raise_if_fatal
from agentenv_trl.sampling.driver import Driver
from agentenv_trl.utils.keywords import json_or_text

if TYPE_CHECKING:
    from agentenv_trl.chat.renderer import Renderer

_HELP = (
    'Call a tool as `tool value`, `tool name=value ...` or `tool {"name": value}`. '
    "`/reply TEXT` answers the user, and `/quit` scores the game as it stands."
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
    renderer = renderer_of(model, chat_template_kwargs)
    with opened(source) as env:
        suite, task = env.find(_first_task_id(env) if task_id is None else task_id)
        suite.require_world("played by hand")
        episode, driver = suite.start(task), Driver()
        try:
            _print(f"{suite.name}, task {suite.task_id(task)}", "dim")
            runtime.wait(episode.opened)
            trajectory = driver.run(loop.play(episode, _Person(episode.tools, renderer, read, driver)))
        finally:
            runtime.wait(episode.abort())
        suite.record(outcome := trajectory.outcome)
    raise_if_fatal([outcome.fault])
    _print_outcome(outcome)
    return outcome


def _first_task_id(env: AgentEnv) -> str:
    for suite in env.suites:
        for task in suite.tasks.values():
            if task.split == suite.settings.split:
                return suite.task_id(task)
    return next(iter(env.tasks))


class _Person(loop.Policy):
    """Reads and prints on the caller's thread, which is where a notebook has its keyboard and its output."""

    def __init__(self, tools: Toolset, renderer: "Renderer | None", read: Callable[[str], str], driver: Driver) -> None:
        self._tools, self._renderer, self._read, self._driver = tools, renderer, read, driver
        self._shown = 0

    def defuse(self, text: str) -> str:
        return text if self._renderer is None else self._renderer.defuse(text)

    async def act(self, messages: Messages, tools: Tools) -> Action:
        self._show(messages)
        action = None
        while action is None:
            action = await self._driver.call(self._read_action)
        return action

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        self._show(messages)
        return messages, ()

    def _show(self, messages: Messages) -> None:
        show = self._print_answers if self._shown else self._print_opening
        self._driver.post(partial(show, messages[self._shown :]))
        self._shown = len(messages)

    def _print_opening(self, messages: Messages) -> None:
        if (renderer := self._renderer) is not None:
            _print(renderer.tokenizer.decode(renderer.prompt_ids(messages, self._tools.schemas)))
        else:
            _print("tools", "bold cyan")
            for schema in self._tools.schemas:
                _print(as_text(schema))
            for message in messages:
                _print_message(message)
        _print(_HELP, "dim")

    def _print_answers(self, messages: Messages) -> None:
        """Show the results, or the user's message, that followed the person's own."""
        for message in messages:
            if message["role"] == "user":
                _print_message(message)
            elif message["role"] == "tool" and (renderer := self._renderer) is not None:
                _print(renderer.tokenizer.decode(renderer.result_ids([message])))
            elif message["role"] == "tool":
                _print(message["content"])

    def _read_action(self) -> Action | None:
        """What the next line asks for, or `None` if it asks for nothing."""
        try:
            line = self._read("> ").strip()
        except EOFError:
            line = "/quit"
        name, rest = [*line.split(maxsplit=1), "", ""][:2]
        if name == "/quit":
            return Action(ending=Ending.STOPPED)
        if name in ("/reply", "<done>"):
            text = line[len("/reply ") :] if name == "/reply" else line  # A reply keeps its indentation.
            return action_of(assistant_message(text), read_turn(text))
        if name.startswith("/"):
            _print(_HELP, "dim")
        elif name:
            try:
                parameters = self._tools[name].parameters if name in self._tools else None
                return loop.calling((name, parse_arguments(rest, parameters)))
            except (ValueError, RecursionError) as error:
                _print(f"That was not sent: {error}. {_HELP}", "dim")
        return None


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


def _print_message(message: dict[str, Any]) -> None:
    _print(message["role"], "bold cyan")
    _print(as_text(message["content"]))


def _print_outcome(outcome: Outcome) -> None:
    if outcome.fault is not None:
        _print(f"Unscored: {outcome.fault}", "bold red")
        return
    reward = "No reward" if outcome.reward is None else f"Reward {outcome.reward:g}"
    solved = [] if outcome.solved is None else ["solved" if outcome.solved else "not solved"]
    facts = [reward, *solved, f"ending: {outcome.ending}"]
    _print(", ".join([*facts, *(f"{name}: {value:g}" for name, value in outcome.metrics.items())]), "bold")
    if outcome.crash is not None:
        _print(f"Crashed: {outcome.crash}", "bold red")
    elif outcome.reason:
        _print(outcome.reason)


def _print(text: str, style: str | None = None) -> None:
    Console().out(printable(text), style=style, highlight=False)
