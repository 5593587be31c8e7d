"""How a run played its model, so that whatever plays that model later can do the same."""

import json
import os
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.runs import migrations, summaries

AS_TRAINED = "as_trained.json"
"""It keeps the settings with a model that has left its run's folder."""
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_PLAYING = (*_SAMPLING, "max_completion_length", "max_tool_calling_iterations", "chat_template_kwargs")


def run_of(model: Any) -> Path | None:
    """The run's folder, given that folder, one of its checkpoints or its warm start. Any other model has none."""
    if not (isinstance(model, str | os.PathLike) and os.path.isdir(model)):
        return None
    folder = Path(model).resolve()
    is_part = folder.name.startswith("checkpoint-") or folder.name == "warm_start"
    run = folder.parent if is_part else folder
    return run if summaries.holds_a_run(run) else None


def as_trained(model: Any) -> dict[str, Any]:
    """The settings that shaped a model's play in training, named as in `GRPOConfig`.

    A setting that was `None` is left out. The result is empty for a model that no run made.
    """
    if run := run_of(model):
        return _playing(summaries.read_summary(run)["settings"], run)
    if not (isinstance(model, str | os.PathLike) and os.path.isfile(path := Path(model, AS_TRAINED))):
        return {}
    try:
        return _playing(migrations.as_trained(json.loads(path.read_bytes()), path)["settings"], path)
    except SetupError:
        raise
    except summaries.UNREADABLE:
        raise SetupError(f"{path} does not hold a run's settings. Export the model again, or delete it.") from None


def keep_as_trained(model: Any, folder: Path) -> None:
    """Let `as_trained` say the same of `folder`, which holds a copy of the model."""
    summaries.write_json(folder / AS_TRAINED, {"version": migrations.AS_TRAINED_VERSION, "settings": as_trained(model)})


def _playing(settings: dict[str, Any], source: Path) -> dict[str, Any]:
    """In TRL, `generation_kwargs` go over the other settings."""
    generation = dict(settings.get("generation_kwargs") or {})
    sampling = {name: generation.pop(name) for name in _SAMPLING if name in generation}
    if generation.pop("do_sample", True) is False:
        sampling["temperature"] = 0.0
    if generation:
        logger.warning("%s trained with generation_kwargs that only a trainer applies: %s.", source, sorted(generation))
    return {name: value for name in _PLAYING if (value := (settings | sampling).get(name)) is not None}
