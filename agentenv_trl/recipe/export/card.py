"""The model card. It may be published, so it takes only numbers and plain names from the run's summary."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.evaluation.comparison import compare
from agentenv_trl.recipe.export.prompts import REQUEST, SYSTEM_PROMPT, TOOLS
from agentenv_trl.recipe.export.weights import Weights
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
    name: str, weights: Weights, settings: Mapping[str, Any], files: Collection[Path], serving: str, can_see: bool
) -> Any:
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
        "## Results",
        _results(weights),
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


def _results(weights: Weights) -> str:
    """A stage that came after these weights is left out, so that its figures do not pass for theirs."""
    stages = [name for name in _STAGES if name in weights.summary and (name != "after" or weights.figures == name)]
    unmeasured = [] if weights.figures else [f"**These weights, from step {weights.step:,}, were not evaluated.**"]
    if not stages:
        return unmeasured[0]
    rows = ["| Model | Games | Solve rate | Reward |", "|---|---|---|---|"]
    for stage in stages:
        figures = weights.summary[stage]
        title = f"**{_STAGES[stage]} (this model)**" if stage == weights.figures else _STAGES[stage]
        cells = [title, f"{figures['games']:,}", _cell(figures, "solve_rate", ".1%"), _cell(figures, "reward", ".3f")]
        rows.append(f"| {' | '.join(cells)} |")
    splits = " and ".join(f"`{_plain(split)}`" for split in weights.summary.get("eval_split", "train").split(", "))
    how = f"The trainer played the {splits} tasks with the settings below, before any adapter was merged."
    return "\n\n".join([*unmeasured, "\n".join(rows), *_gain(weights), how])


def _gain(weights: Weights) -> list[str]:
    """The paired difference. A run that kept none of its games has none."""
    try:
        return [compare(weights.run).sentence] if weights.figures == "after" else []
    except SetupError:
        return []


def _cell(figures: Mapping[str, Any], name: str, form: str) -> str:
    if figures.get(name) is None:
        return "not measured"
    return format(Estimate(figures[name], *figures["intervals"].get(name, (None, None))), form)
