"""The output folder: `summary.json` says which run it holds, so that a run resumes and is never overwritten."""

import dataclasses
import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from accelerate import PartialState

from agentenv_trl.core.errors import SetupError

SUMMARY_VERSION = 1

# A run that differs from the folder's in any of these is another run. It may grow longer, or log more often.
_DEFINING = (
    *("seed", "learning_rate", "beta", "loss_type", "temperature", "num_generations", "max_completion_length"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "chat_template_kwargs"),
)
_NOT_DEFINING = ("base_games", "skip_checks", "vllm_fallback", "sampler", "option", "left_at")
# So may the keywords of `-o` that only say how to reach a world, and how long to wait for it.
_OPERATIONAL = re.compile(r"token|headers|ca_file|trace_dir|runner.*|.*_timeout|.*_retries|max_(con|fault).*")


def defining_settings(options: Any, config: Any) -> dict[str, Any]:
    settings = {name: value for name, value in dataclasses.asdict(options).items() if name not in _NOT_DEFINING}
    settings |= {name: getattr(config, name) for name in _DEFINING}
    keywords = {name: value for name, value in options.env_keywords().items() if not _OPERATIONAL.fullmatch(name)}
    # A world's keywords may hold a key, so the summary keeps only their digest.
    settings["option"] = hashlib.sha256(json.dumps(keywords, sort_keys=True).encode()).hexdigest()[:12]
    return {name: _without_secrets(value) for name, value in json.loads(json.dumps(settings)).items()}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        url = urlsplit(value)
        return url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
    return value


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if not path.exists():
        return {}
    try:
        summary = json.loads(path.read_bytes())
    except ValueError:
        summary = None
    if not isinstance(summary, dict) or summary.get("version") != SUMMARY_VERSION:
        raise SetupError(f"{path} is not a summary that this release can read. Choose another --output_dir.")
    return summary


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "summary.json.tmp"
    draft.write_text(json.dumps({"version": SUMMARY_VERSION, **summary}, indent=2) + "\n", encoding="utf-8")
    draft.replace(folder / "summary.json")


def claim_folder(options: Any, config: Any, may_renumber: bool) -> None:
    """Keep `output_dir` if it is free or holds this run. A default folder that holds another gets a number."""
    settings, stem = defining_settings(options, config), config.output_dir
    for number in itertools.count(2):
        summary = read_summary(Path(config.output_dir))
        earlier = summary.get("settings", settings)
        changed = [
            f"{name}: {earlier[name]!r}" for name in settings if earlier.get(name, settings[name]) != settings[name]
        ]
        # A run that failed before its warm start ended has left nothing to lose.
        has_work = "before" in summary or Path(config.output_dir, "warm_start").exists()
        if str(config.resume_from_checkpoint).lower() == "false":
            changed.append("resume_from_checkpoint is false")
        if not (changed and has_work) or wants_resume(config):
            break
        if not may_renumber:
            raise SetupError(
                f"{stem} holds a run with other settings ({', '.join(changed)}). Choose another --output_dir, "
                "or go on from it all the same with --resume_from_checkpoint true."
            )
        config.output_dir = f"{stem}-{number}"
    PartialState(cpu=config.use_cpu).wait_for_everyone()  # all ranks choose before one writes


def wants_resume(config: Any) -> bool:
    return str(config.resume_from_checkpoint).lower() not in ("none", "false")


def checkpoint_to_resume(config: Any) -> str | None:
    """The checkpoint that was named, or else the folder's last whole one."""
    named = str(config.resume_from_checkpoint)
    if named.lower() not in ("none", "false", "true", "last", "latest"):
        if not Path(named, "trainer_state.json").exists():
            raise SetupError(f"{named} is not a checkpoint. Name a folder such as {config.output_dir}/checkpoint-50.")
        return named
    # The trainer's state is written last, so a checkpoint that was cut short has none.
    states = Path(config.output_dir).glob("checkpoint-*/trainer_state.json")
    steps = {int(step): state.parent for state in states if (step := state.parent.name.rpartition("-")[2]).isdigit()}
    return str(steps[max(steps)]) if steps else None
