"""How a run played its model, so that whatever plays that model later can do the same."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.settings import Settings
from agentenv_trl.rollout.served_policy import SamplingSettings
from agentenv_trl.rollout.suite import LIMITS, Suite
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
    return _playing(_stored(model).get("settings", {}))


def settings_folder(model: Any, is_served: bool = False) -> Path | None:
    """Where a model's settings would be: its own folder, or the cache's copy of its repository on the Hub.

    A server may give its model any name, so that name is not looked up on the Hub.
    """
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return Path(model)
    if is_served or not isinstance(model, str):
        return None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, AS_TRAINED)).parent
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
        return None  # Most models have no such file. One that cannot be reached is reported when it loads.


def _stored(model: Any) -> migrations.Stored:
    if run := run_of(folder := settings_folder(model)):
        return summaries.read_summary(run)
    if folder is None or not (path := folder / AS_TRAINED).is_file():
        return {}
    try:
        stored = migrations.as_trained(json.loads(path.read_bytes()), path)
        settings, limits = _playing(stored["settings"]), stored.get("limits", {})
        # A model's folder may come from anyone, so each value must be of its type.
        TypeAdapter(SamplingSettings).validate_json(json.dumps({"max_completion_length": 1} | settings), strict=True)
        for its in limits.values():
            Settings.model_validate(its, strict=True)
        return {"settings": settings, "limits": limits}
    except SetupError:
        raise
    except summaries.UNREADABLE:
        raise SetupError(f"{path} does not hold a run's settings. Export the model again, or delete it.") from None


def over_trained(model: Any, **given: Any) -> dict[str, Any]:
    """The model's settings, under those that were given and are not `None`. The template's keywords go one by one."""
    stored = _stored(model).get("settings", {})
    trained, template = _playing(stored), "chat_template_kwargs"
    settings = trained | {name: value for name, value in given.items() if value is not None}
    generation = stored.get("generation_kwargs") or {}
    if others := ", ".join(sorted(generation.keys() - {*_SAMPLING, "do_sample"})):
        logger.warning("%s was trained with generation_kwargs that only a trainer applies: %s.", model, others)
    return settings | {template: {**trained.get(template, {}), **(given.get(template) or {})}}


def known_to_a_server(folder: Path | None, sampling: SamplingSettings) -> list[str]:
    """The sampling settings that a server may refuse, since it reads the same values from the export that it serves."""
    exported = {} if run_of(folder) else as_trained(folder)
    return [name for name in _SAMPLING if exported.get(name) == getattr(sampling, name)]


def limits_of(suites: Iterable[Suite]) -> dict[str, dict[str, Any]]:
    """For a run's summary: the limits that each world was given."""
    return {suite.name: limits for suite in suites if (limits := _given_limits(suite))}


@contextmanager
def trained_limits(model: Any, suites: Iterable[Suite]) -> Iterator[dict[str, Any]]:
    """A world of the run has the run's limits for a while, unless it was given its own. Yields those that it took."""
    stored, taken = _stored(model).get("limits", {}), dict[str, Any]()
    with ExitStack() as stack:
        for suite in suites:
            unsaid = stored.get(suite.name, {}).keys() & {*LIMITS} - _given_limits(suite).keys()
            if limits := {name: stored[suite.name][name] for name in sorted(unsaid)}:
                stack.enter_context(suite.with_limits(**limits))
                taken |= {f"{suite.prefix}/{name}".removeprefix("/"): value for name, value in limits.items()}
        yield taken


def _given_limits(suite: Suite) -> dict[str, Any]:
    return suite.settings.model_dump(include={*LIMITS}, exclude_unset=True)


def require_final_model(model: Any) -> None:
    """The folder of a run that was stopped holds only checkpoints, and the user must say which one to play."""
    if (run := run_of(model)) and not any(Path(model).glob("*config.json")):
        parts = ", ".join(sorted(path.name for path in run.glob("checkpoint-*"))) or "it has none yet"
        raise SetupError(f"{model} holds no final model. Finish the run, or name one of its checkpoints ({parts}).")


def keep_as_trained(model: Any, folder: Path) -> None:
    """Let `folder`, which holds a copy of the model, be played as that model is."""
    kept = {"settings": as_trained(model), "limits": _stored(model).get("limits", {})}
    summaries.write_json(folder / AS_TRAINED, {"version": migrations.AS_TRAINED_VERSION, **kept})


def _playing(settings: dict[str, Any]) -> dict[str, Any]:
    """In TRL, `generation_kwargs` go over the other settings."""
    generation = settings.get("generation_kwargs") or {}
    sampling = {name: generation[name] for name in _SAMPLING if name in generation}
    if generation.get("do_sample") is False:
        sampling["temperature"] = 0.0
    return {name: value for name in _PLAYING if (value := (settings | sampling).get(name)) is not None}
