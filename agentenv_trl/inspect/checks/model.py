"""Does this model's template suit the world? Only its tokenizer is loaded."""

import heapq
import json
from typing import TYPE_CHECKING, Literal

from agentenv_trl.core.content import ToolCall, assistant_message
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.images import pictures_of
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.task import Task
from agentenv_trl.inspect.checks.probe import CannotJudgeError, Probe, Verdict
from agentenv_trl.rollout.suite import declared_images

if TYPE_CHECKING:
    from agentenv_trl.chat.renderer import Renderer

NEEDS_VISION = "The world shows images, so it needs a vision model."
_TRL_DEFAULT_BUDGET = 512
_FIX = "Use a model whose template TRL can train on with tools, such as Qwen3, or simplify the tool's arguments."


def template(probe: Probe, renderer: "Renderer") -> Verdict:
    samples = {tool: task for task in reversed(probe.tasks(64)) for tool in probe.suite.toolset(task).values()}
    if not samples:
        raise CannotJudgeError("There was no tool to call.")
    for tool, task in samples.items():
        try:
            problem = _round_trip(renderer, probe, task, probe.guesser(task, "").call(tool.name))
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"the template raised {type(error).__name__}: {error}"
        if problem:
            return Verdict("failed", f"For {tool.name}, {problem}.", _FIX)
    if renderer.borrowed_template:
        cause = "The model has no template for tools, so it gets Qwen3's, which it has never seen."
        return Verdict("warning", cause, "Give it a warm start before GRPO, from an expert or `train --teacher`.")
    return Verdict("passed", "A call to each tool is rendered and parsed back unchanged.")


def _round_trip(renderer: "Renderer", probe: Probe, task: Task, call: ToolCall) -> str | None:
    name = call[0]
    tools = probe.suite.toolset(task).schemas
    prompt = probe.suite.backend.row(task).get("prompt")
    prompt = prompt if isinstance(prompt, list) else task.messages
    opening = renderer.tokenizer.decode(prompt_ids := renderer.prompt_ids(prompt, tools))
    required = probe.suite.toolset(task)[name].parameters.get("required", ())
    if missing := [word for word in (name, *required) if word not in opening and json.dumps(word) not in opening]:
        return f"the prompt does not show {missing[0]!r}"
    parsed = (
        renderer.parse(renderer.turn_ids(assistant_message(calls=[call])), prompt_ids, tools).get("tool_calls") or []
    )
    got = [(each["function"]["name"], each["function"]["arguments"]) for each in parsed]
    renderer.result_ids([{"role": "tool", "name": name, "content": "result"}])
    return None if got == [call] else f"the call {call!r:.150} was parsed back as {got!r:.150}"


def shown_images(probe: Probe) -> Literal["needed", "optional"] | None:
    """Whether the world shows images, as far as its declarations and the games that were played so far tell."""
    contents = (message["content"] for game in probe.played for message in game.prompt + game.completion)
    pictures = [picture for content in contents for picture in pictures_of(content).values()]
    if declared_images(probe.suite) or not all(picture.is_optional for picture in pictures):
        return "needed"
    return "optional" if pictures else None


def images(probe: Probe, renderer: "Renderer | None") -> Verdict:
    is_needed = shown_images(probe) == "needed"
    if renderer is None:
        return Verdict("passed", NEEDS_VISION if is_needed else "The server sends images, which a vision model sees.")
    try:
        renderer.vision.require()
    except SetupError as error:
        return Verdict("failed" if is_needed else "warning", str(error))
    return Verdict("passed", "The world shows images, and the model can see.")


def budget(probe: Probe, renderer: "Renderer", limit: int | None) -> Verdict:
    if renderer.context_length is not None and (prompt := _longest_prompt(probe, renderer)) >= renderer.context_length:
        cause = f"A prompt takes {prompt:,} tokens. The model's context is {renderer.context_length:,}."
        return Verdict("failed", cause, "Shorten the prompt, or use a model with a longer context.")
    if probe.suite.settings.old_result_chars is not None:
        raise CannotJudgeError("Prompts fit. With `old_result_chars`, a game may be longer than the context.")
    games = [game for game in probe.expert_games if game.failure is None and game.completion]
    if not games:
        raise CannotJudgeError("The expert finished no game.")
    try:
        lengths = [_lengths(probe, renderer, game) for game in games]
    except Exception as error:
        raise CannotJudgeError(f"The template cannot render a game: {error}") from error
    longest, whole = (max(column) for column in zip(*lengths, strict=True))
    cause = f"The longest of {len(games)} expert games takes {longest:,} tokens, and {whole:,} with its prompt."
    fix = f"Set max_completion_length well above {longest:,}: it covers all turns and results, and models think too."
    if renderer.context_length is not None and whole > renderer.context_length:
        fix = "Use smaller tasks or shorter results, or a model with a longer context."
        return Verdict("failed", f"{cause} The model's context is {renderer.context_length:,}.", fix)
    if limit is not None and longest > limit:
        over = sum(length > limit for length, _ in lengths)
        # Quick checks stop a run, and a rare long game should not.
        rare = probe.quick and over < len(games)
        return Verdict("warning" if rare else "failed", f"{cause} {over} of them pass the budget of {limit:,}.", fix)
    if limit is None and longest > _TRL_DEFAULT_BUDGET:
        return Verdict("warning", f"{cause} TRL's default budget is {_TRL_DEFAULT_BUDGET}.", fix)
    return Verdict("passed", cause)


def _longest_prompt(probe: Probe, renderer: "Renderer") -> int:
    """Of the tasks with the most text, and of some games with their opening views."""
    wordiest = heapq.nlargest(64, probe.suite.tasks.values(), key=lambda task: len(ascii(task.messages)))
    prompts = [
        *((task, task.messages) for task in wordiest),
        *((game.task, game.prompt) for game in probe.random_games),
    ]
    try:
        return max(len(renderer.prompt_ids(prompt, probe.suite.toolset(task).schemas)) for task, prompt in prompts)
    except Exception as error:
        raise CannotJudgeError(f"The template cannot render a prompt: {error}") from error


def _lengths(probe: Probe, renderer: "Renderer", game: Outcome) -> tuple[int, int]:
    from agentenv_trl.rollout.segments import segments_of

    segments = segments_of(renderer, game.prompt, game.completion, probe.suite.toolset(game.task).schemas)
    return sum(len(segment.completion.ids) for segment in segments), max(len(segment.ids) for segment in segments)
