"""Does this model's template suit the world? Only its tokenizer is loaded."""

import json
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.task import Task
from agentenv_trl.inspect.checks.findings import Verdict
from agentenv_trl.inspect.checks.probe import CannotJudgeError, Probe
from agentenv_trl.inspect.guessing import ToolCall

if TYPE_CHECKING:
    from agentenv_trl.inspect.chat import Chat

_TRL_DEFAULT_BUDGET = 512
_FIX = "Use a model whose template TRL can train on with tools, such as Qwen3, or simplify the tool's arguments."


def template(probe: Probe, chat: "Chat") -> Verdict:
    samples = {tool: task for task in reversed(probe.tasks(64)) for tool in probe.source.toolset(task).values()}
    if not samples:
        raise CannotJudgeError("There was no tool to call.")
    for tool, task in samples.items():
        try:
            problem = _round_trip(chat, probe, task, probe.guesser(task, "").call(tool.name))
        except Exception as error:  # a template is a program, and can raise anything
            problem = f"the template raised {type(error).__name__}: {error}"
        if problem:
            return Verdict("failed", f"For {tool.name}, {problem}.", _FIX)
    if chat.borrowed_template:
        cause = "The model has no template for tools, so it gets Qwen3's, which it has never seen."
        return Verdict("warning", cause, "Give it a warm start before GRPO.")
    return Verdict("passed", "A call to each tool is rendered and parsed back unchanged.")


def _round_trip(chat: "Chat", probe: Probe, task: Task, call: ToolCall) -> str | None:
    name, arguments = call
    tools = probe.source.toolset(task).schemas
    prompt = probe.source.backend.row(task).get("prompt")
    prompt = prompt if isinstance(prompt, list) else task.messages
    request = {"type": "function", "function": {"name": name, "arguments": arguments}}
    opening = chat.tokenizer.decode(chat.prompt_ids(prompt, tools))
    required = probe.source.toolset(task)[name].parameters.get("required", ())
    if missing := [word for word in (name, *required) if word not in opening and json.dumps(word) not in opening]:
        return f"the prompt does not show {missing[0]!r}"
    ids, labels = chat.encode([*prompt, {"role": "assistant", "content": "", "tool_calls": [request]}], tools)
    start = _first_sampled(labels)
    parsed = chat.parse(ids[start:], ids[:start], tools).get("tool_calls") or []
    got = [(each["function"]["name"], each["function"]["arguments"]) for each in parsed]
    chat.result_ids([{"role": "tool", "name": name, "content": "result"}])
    return None if got == [call] else f"the call {call!r:.150} was parsed back as {got!r:.150}"


def _first_sampled(labels: list[int]) -> int:
    return next(index for index, label in enumerate(labels) if label >= 0)


def budget(probe: Probe, chat: "Chat", limit: int | None) -> Verdict:
    games = [game for game in probe.expert_games if game.fault is None and game.completion]
    if not games:
        raise CannotJudgeError("The expert finished no game.")
    try:
        lengths = [_lengths(probe, chat, game) for game in games]
    except Exception as error:
        raise CannotJudgeError(f"The template cannot render a game: {error}") from error
    longest, whole = (max(column) for column in zip(*lengths, strict=True))
    cause = f"The longest of {len(games)} expert games takes {longest:,} tokens, and {whole:,} with its prompt."
    fix = f"Set max_completion_length well above {longest:,}: it covers all turns and results, and models think too."
    if chat.context_length is not None and whole > chat.context_length:
        fix = "Use smaller tasks or shorter results, or a model with a longer context."
        return Verdict("failed", f"{cause} The model's context is {chat.context_length:,}.", fix)
    if limit is not None and longest > limit:
        over = sum(length > limit for length, _ in lengths)
        # Quick checks stop a run, and a rare long game should not.
        rare = probe.quick and over < len(games)
        return Verdict("warning" if rare else "failed", f"{cause} {over} of them pass the budget of {limit:,}.", fix)
    if limit is None and longest > _TRL_DEFAULT_BUDGET:
        return Verdict("warning", f"{cause} TRL's default budget is {_TRL_DEFAULT_BUDGET}.", fix)
    return Verdict("passed", cause)


def _lengths(probe: Probe, chat: "Chat", game: Outcome) -> tuple[int, int]:
    tools: list[dict[str, Any]] = probe.source.toolset(game.task).schemas
    ids, labels = chat.encode(game.prompt + game.completion, tools)
    return len(ids) - _first_sampled(labels), len(ids)
