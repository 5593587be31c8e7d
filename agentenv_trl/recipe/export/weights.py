"""Finds the weights that a run's folder stands for, and the model below them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from agentenv_trl.chat.models import base_model
from agentenv_trl.core.errors import SetupError
from agentenv_trl.recipe.options import SCRATCH
from agentenv_trl.runs.as_trained import run_of
from agentenv_trl.runs.identity import weights_digest
from agentenv_trl.runs.summaries import identity_in, read_summary
from agentenv_trl.trl.checkpoints import damage_to, last_whole_checkpoint, step_of

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class PlayedWith(NamedTuple):
    """The form in which an evaluation played the weights. The defaults stand in where the run has no record."""

    vllm: bool = False
    dtype: str = "auto"
    """`auto` is the one in which the weights, or an adapter's base, are stored."""
    quantised: bool = False


@dataclass(frozen=True)
class Weights:
    folder: Path
    step: int
    """The steps of GRPO that made them. The warm start has none."""
    run: Path
    summary: dict[str, Any]
    figures: str | None
    """The name of the summary's evaluation of these very weights, if it has one."""

    @property
    def started_from(self) -> str:
        """The run's `--model`."""
        return str(self.summary["settings"]["model_name_or_path"])

    @property
    def name_on_the_hub(self) -> str | None:
        """That of the model which the run started from, unless it was a folder or a new model."""
        name = self.started_from
        is_local = name == SCRATCH or identity_in(self.summary).weights or os.path.isdir(name)
        return name if not is_local and _HUB_NAME.fullmatch(name) else None

    @property
    def played_with(self) -> PlayedWith:
        """Weights that no evaluation played go by the run's latest."""
        figures = self.summary.get(self.figures or "after") or self.summary.get("before", {})
        return PlayedWith(**figures.get("played_with", {}))

    def training_split(self, world: str) -> str:
        return str(self.summary["training_splits"].get(world, "train"))


def find_weights(given: str | os.PathLike[str]) -> Weights:
    """A checkpoint or a warm start that is named, or else the run's latest weights."""
    if (run := run_of(given)) is None:
        raise SetupError(
            f"{os.fspath(given)} holds no run. Give the --output_dir of `agentenv-trl train` or of a recipe, which has "
            "a summary.json, or one of its checkpoints."
        )
    summary = read_summary(run)
    folder, step = _folder_and_step(Path(given).resolve(), run, summary)
    # The run's result is what `after` played. It need not be the last step's, as with `load_best_model_at_end`.
    is_result = folder == run or step == summary.get("result_step")
    stage = "before" if folder == run / "warm_start" else "after" if is_result else None
    return Weights(folder, step, run, summary, stage if stage in summary else None)


def _folder_and_step(folder: Path, run: Path, summary: dict[str, Any]) -> tuple[Path, int]:
    warm_start = run / "warm_start"
    if folder == warm_start:
        return folder, 0
    if folder != run:
        if damage := damage_to(folder):
            raise SetupError(f"{folder} cannot be exported: {damage}. Name the run's folder for its latest weights.")
        return folder, step_of(folder)
    checkpoint = last_whole_checkpoint(run, print)
    step = step_of(checkpoint) if checkpoint else 0
    # A run that was made longer and then stopped still holds its earlier result, but no longer that result's figures.
    if "steps" in summary and ("after" in summary or summary["steps"] >= step):
        return run, summary.get("result_step", summary["steps"])
    if not (checkpoint or warm_start.is_dir()):
        raise SetupError(f"The run in {run} has saved no weights yet. Give its `train` command again.")
    return Path(checkpoint or warm_start), step


def moved_base(weights: Weights, given: str | None) -> tuple[str | None, bool]:
    """Where an adapter's base is, if not where the adapter says, and whether it is known to be the run's own.

    The run has a digest only of a base that was in a folder. One that does not match it is refused.
    """
    if (named := base_model(str(weights.folder))) is None:
        if given:
            raise SetupError("This run trained all of its weights, so it has no base. Leave --base out.")
        return None, True
    # A run that went on with somebody's adapter knows that adapter's place and digest, and not its base's.
    started_from_it = Path(named).name == Path(weights.started_from).name
    base = given or named
    if not given and os.path.isabs(named) and not os.path.isdir(named):
        base = weights.started_from  # A project that has moved still has it there.
        if not (started_from_it and os.path.isdir(base)):
            raise SetupError(f"The adapter's base model was in {named}, which is gone. Say where it is with --base.")
    trained_on = identity_in(weights.summary).weights if started_from_it else None
    found = weights_digest(base) if trained_on else None
    if found not in (None, trained_on):
        raise SetupError(
            f"{base} has other weights than those that the adapter was trained on. Name those with --base."
        )
    return (None, True) if base == named else (base, found is not None)
