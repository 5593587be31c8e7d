"""The model card. It may be published, so it takes only numbers and plain names from the run's summary."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from agentenv_trl.core.errors import SetupError
from agentenv_trl.env import demo
from agentenv_trl.inspect.evaluation.comparison import compare
from agentenv_trl.recipe.export.prompts import REQUEST, SYSTEM_PROMPT, TOOLS
from agentenv_trl.recipe.export.weights import Weights
from agentenv_trl.recipe.options import SCRATCH
from agentenv_trl.runs.identity import describe_worlds
from agentenv_trl.runs.stats import Estimate
from agentenv_trl.runs.summaries import identity_in

_STAGES = {"base": "As it came", "before": "Before GRPO", "after": "After GRPO"}
_FILES = {
    TOOLS: "The tools that it was trained with, for a request's `tools`",
    SYSTEM_PROMPT: "The system prompt that it was trained with",
    REQUEST: "A whole first request, for `/v1/chat/completions`",
}
_SETTINGS = (
    *("learning_rate", "num_generations", "beta", "max_completion_length"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"),
)


def model_card(
    name: str,
    weights: Weights,
    settings: Mapping[str, Any],
    files: Collection[Path],
    serving: str,
    can_see: bool,
    doubts: Sequence[str],
) -> Any:
    """`doubts` say why the export may not be the model that the run played. With any, no figure is called its own."""
    data = ModelCardData(
        base_model=weights.name_on_the_hub,
        library_name="transformers",
        pipeline_tag="image-text-to-text" if can_see else "text-generation",
        tags=["agentenv-trl", "trl", "tool-use", *["grpo"] * (weights.step > 0)],
    )
    listed = [f"| `{path.as_posix()}` | {_FILES[path.name]} |" for path in files]
    numbers = {name: value for name in _SETTINGS if isinstance(value := settings.get(name), int | float)}
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# {_plain(name)}",
        _origin(weights),
        *_demonstration(weights),
        "## Results",
        _results(weights, doubts),
        "## Use",
        f"In this folder, run one of:\n\n```sh\n{serving}\n```",
        "The chat template's defaults and `generation_config.json` hold the settings of training.",
        *(["\n".join(["| File | Holds |", "|---|---|", *listed])] if listed else []),
        "## Settings",
        "\n".join(["| Setting | Value |", "|---|---|", *(f"| `{key}` | {value} |" for key, value in numbers.items())]),
    ]
    return ModelCard("\n\n".join(sections) + "\n")


def _plain(name: str) -> str:
    """The last part of a name that may be a path or a URL, without anything that Markdown would act on."""
    return re.sub(r"[^\w .+-]+", "-", re.split(r"[?#]", name)[0].rstrip("/").rpartition("/")[2].rpartition("@")[2])


def _origin(weights: Weights) -> str:
    summary = weights.summary
    stages = ["a supervised warm start"] * ("warm_start" in summary)
    stages += [f"{weights.step:,} steps of GRPO"] * (weights.step > 0)
    worlds = ", ".join(map(_plain, identity_in(summary).worlds)) or "its world"
    text = f"An agent for {worlds}, trained with agentenv_trl and TRL by {' and '.join(stages) or 'a warm start'}."
    text += " It also learned from a teacher model." * bool(summary["settings"].get("teacher"))
    if base := weights.name_on_the_hub:
        text += f" It is a fine-tune of `{base}`, whose licence applies."
    return text


def _demonstration(weights: Weights) -> list[str]:
    """The small game has Wordle's name, so it is known by its tasks."""
    with demo.wordle() as env:
        (small,) = (parts["the train tasks"] for parts in describe_worlds(env.suites).values())
    tiny = "**This is a demonstration:** a tiny model, trained from scratch."
    game = (
        "**Its Wordle is a 16-word game with 3 guesses, not the full one,** and its `eval` tasks are the same 16 words "
        f"that it trained on. For `agentenv-trl eval`, that game's source is `{demo.SOURCE}`."
    )
    plays_it = any(small in parts.values() for parts in identity_in(weights.summary).worlds.values())
    return [tiny] * (weights.started_from == SCRATCH) + [game] * plays_it


def _results(weights: Weights, doubts: Sequence[str]) -> str:
    """A stage that came after these weights is left out, so that its figures do not pass for theirs."""
    own = None if doubts else weights.figures
    stages = [name for name in _STAGES if name in weights.summary and (name != "after" or own == name)]
    unmeasured = (
        [] if own else [" ".join([f"**These weights, from step {weights.step:,}, were not evaluated.**", *doubts])]
    )
    if not stages:
        return unmeasured[0]
    rows = ["| Model | Games | Solve rate | Reward |", "|---|---|---|---|"]
    for stage in stages:
        figures = weights.summary[stage]
        title = f"**{_STAGES[stage]} (this model)**" if stage == own else _STAGES[stage]
        cells = [title, f"{figures['games']:,}", _cell(figures, "solve_rate", ".1%"), _cell(figures, "reward", ".3f")]
        rows.append(f"| {' | '.join(cells)} |")
    splits = " and ".join(f"`{_plain(split)}`" for split in weights.summary.get("eval_split", "train").split(", "))
    how = f"The trainer played the {splits} tasks with the settings below."
    return "\n\n".join([*unmeasured, "\n".join(rows), *(_gain(weights) if own == "after" else []), how])


def _gain(weights: Weights) -> list[str]:
    """The paired difference. A run that kept none of its games has none."""
    try:
        return [compare(weights.run).sentence]
    except SetupError:
        return []


def _cell(figures: Mapping[str, Any], name: str, form: str) -> str:
    if figures.get(name) is None:
        return "not measured"
    return format(Estimate(figures[name], *figures["intervals"].get(name, (None, None))), form)
