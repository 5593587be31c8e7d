"""The output folder: `summary.json` says which run it holds, so that a run resumes and is never overwritten."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from agentenv_trl.backends.remote.address import is_address
from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.streams import SAMPLE
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect import provenance
from agentenv_trl.inspect.evaluation import output
from agentenv_trl.inspect.fingerprints import weights_digest
from agentenv_trl.inspect.provenance import Record
from agentenv_trl.recipe.checkpoints import step_of
from agentenv_trl.runs.records import read_traces, trace_files

SUMMARY_VERSION = 1

# A run that differs from the folder's in any of these is another run. It may grow longer, or log more often.
_PLAYING = (
    *("seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
    *("max_completion_length", "max_tool_calling_iterations", "chat_template_kwargs"),
)
_LEARNING = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "beta", "loss_type", "epsilon", "epsilon_high", "scale_rewards"),
    *("importance_sampling_level", "mask_truncated_completions", "num_iterations", "num_generations"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)
_SAMPLING_OF_TASKS = ("adaptive_sampling", "refill")
_NOT_DEFINING = ("base_games", "skip_checks", "vllm_fallback", "sampler", "fast_learning", "option", "defaults_used")
# These made the weights that a run goes on from, so it is too late to change them.
_SPENT = re.compile(r"model_name_or_path|use_peft|lora_r|warm_start_.*")
_FIGURES = ("base", "before", "after")

Say = Callable[[str], None]


def defining_settings(options: Any, config: Any) -> dict[str, Any]:
    settings = {name: value for name, value in dataclasses.asdict(options).items() if name not in _NOT_DEFINING}
    settings |= {name: getattr(config, name) for name in (*_PLAYING, *_LEARNING)}
    given = options.env_keywords()
    keywords = {name: value for name, value in given.items() if not provenance.OPERATIONAL.fullmatch(name)}
    # A world's keywords may hold a key, so the summary keeps only their digest.
    settings["option"] = hashlib.sha256(json.dumps(keywords, sort_keys=True).encode()).hexdigest()[:12]
    return {name: _without_secrets(value) for name, value in json.loads(json.dumps(settings, default=str)).items()}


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
    output.write_json(folder / "summary.json", {"version": SUMMARY_VERSION, **summary})


def record_run(env: AgentEnv, teacher: AgentEnv, options: Any) -> Record:
    """What the run is made from. One rank works it out, so that all of them choose the same folder."""
    made_from: Record = {}
    if PartialState().is_main_process:
        made_from = provenance.record(env, weights=weights_digest(options.model_name_or_path))
        # The rows show a mix's weights, and a change of `split`.
        dataset = list(env.dataset.take(SAMPLE)) if env.is_endless else env.dataset.select_columns("task_id")
        in_mix = Counter(row["task_id"].partition("/")[0] for row in dataset) if env.suites[0].prefix else {}
        for suite in env.suites:
            rows = in_mix.get(suite.name, 0) if in_mix else len(dataset)
            made_from["worlds"][suite.name]["the dataset"] = f"{rows:,} rows of {suite.settings.split}"
        made_from["teacher"] = None if teacher is env else provenance.record(teacher)
    return dict(broadcast_object_list([made_from])[0])


def claim_folder(options: Any, config: Any, made_from: Record | None = None) -> None:
    """Keep `output_dir` if it is free or holds this run. A default folder that holds another gets a number.

    This runs when the settings are read, and again with `made_from` once the world is known.
    """
    settings, first = defining_settings(options, config), config.output_dir
    ranks = PartialState(cpu=config.use_cpu)
    if Path(first, output.SETTINGS).exists():
        raise SetupError(f"{first} holds an evaluation, whose summary a run would overwrite. Choose another folder.")
    # Between its steps a notebook may change settings, which matters only once GRPO has trained with them.
    compared = {} if made_from and not any(Path(first).glob("checkpoint-*")) else settings
    resume = str(config.resume_from_checkpoint).lower()
    afresh = resume == "false"
    changed = _obstacles(Path(first), compared, made_from, afresh and not made_from)
    if changed and resume in ("none", "false"):
        problem = f"{first} holds a run with other settings ({provenance.listed(changed)})."
        way_on = f"To go on from it all the same, pass --output_dir {first} --resume_from_checkpoint true."
        if not _is_default(options, Path(first)):
            raise SetupError(f"{problem} Choose another --output_dir. {way_on}")
        stem = options.defaults_used["output_dir"]
        folders = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        config.output_dir = next(each for each in folders if not _obstacles(Path(each), settings, made_from, afresh))
        ranks.print(f"{problem} This run goes to {config.output_dir}. {way_on}", flush=True)
    ranks.wait_for_everyone()  # all ranks choose before one writes


def _is_default(options: Any, folder: Path) -> bool:
    """Whether this is the default folder, or one of its numbered ones."""
    stem = options.defaults_used.get("output_dir")
    return bool(stem and re.fullmatch(rf"{re.escape(str(Path(stem).absolute()))}(-\d+)?", str(folder.absolute())))


def move_traces(env: AgentEnv, options: Any, folder: Path) -> None:
    """An environment is made before its run, so its `trace_dir` may lie in a default folder that the run has left."""
    for writer in filter(None, (suite.recorder for suite in env.suites)) if _is_default(options, folder) else ():
        for parent in (writer.folder, *writer.folder.parents):
            if _is_default(options, parent):
                writer.folder = folder.absolute() / writer.folder.relative_to(parent)
                break


def _obstacles(folder: Path, settings: dict[str, Any], made_from: Record | None, afresh: bool) -> list[str]:
    """Why this run cannot simply go on in the folder."""
    summary = read_summary(folder)
    # A run that failed before its warm start ended has left nothing to lose.
    if not ({"before", "steps"} & summary.keys() or any([*folder.glob("warm_start"), *folder.glob("checkpoint-*")])):
        return []
    changed = list(_changed_settings(summary, settings).values()) + ["resume_from_checkpoint is false"] * afresh
    return provenance.certain(changed + (_changed_world(folder, summary, made_from) if made_from else []))


def _changed_settings(summary: dict[str, Any], settings: dict[str, Any]) -> dict[str, str]:
    earlier = dict(summary.get("settings", {}))
    if "made_from" in summary:  # it knows the world and the tasks by their content, so their files may move
        earlier.pop("tasks", None)
        if not is_address(str(earlier.get("source"))):
            earlier.pop("source", None)
    changed = [name for name, value in settings.items() if earlier.get(name, value) != value]
    return {name: f"{name}: {earlier[name]!r}, now {settings[name]!r}" for name in changed}


def _changed_world(folder: Path, summary: dict[str, Any], now: Record) -> list[str]:
    if earlier := summary.get("made_from"):
        taught = provenance.changes(earlier["teacher"], now["teacher"]) if earlier["teacher"] and now["teacher"] else []
        return provenance.changes(earlier, now) + [f"in the teacher, {change}" for change in taught]
    # The first release kept no record, but its traces name the worlds.
    worlds = {trace.world for trace in (read_traces(folder) if trace_files(folder) else ()) if trace.step is not None}
    others = ", ".join(sorted(worlds - now["worlds"].keys()))
    return [f"the world was {others}, now {', '.join(now['worlds'])}"] if others else []


def is_finished(summary: dict[str, Any], config: Any, checkpoint: str | None) -> bool:
    """Whether the summary's `after` is of this checkpoint, and no step is left to take."""
    if not checkpoint or Path(checkpoint).resolve().parent != Path(config.output_dir).resolve():
        return False
    return "after" in summary and 0 < config.max_steps <= step_of(checkpoint) == summary.get("steps")


def open_summary(options: Any, config: Any, made_from: Record, checkpoint: str | None, say: Say) -> dict[str, Any]:
    """The summary to go on with. Figures that may not belong to this run move to `earlier`, and are measured again."""
    folder = Path(config.output_dir)
    summary = read_summary(folder) if checkpoint or (folder / "warm_start").exists() else {}
    _keep_spent_settings(summary, options, say)
    settings = defining_settings(options, config)
    other_settings = _changed_settings(summary, settings) if checkpoint or "before" in summary else {}
    other_world = _changed_world(folder, summary, made_from) if summary else []
    changed = [*other_settings.values(), *other_world]
    outdated = bool(other_world or other_settings.keys() - {*_LEARNING, *_SAMPLING_OF_TASKS})
    recorded = summary.get("made_from")
    if not outdated and is_finished(summary, config, checkpoint):
        say(f"{folder} holds this run, finished. Raise --max_steps to go on, or choose another --output_dir.")
        if not recorded or provenance.has_server(made_from):
            say("Its world's code is not on record. If that has changed, the figures below are of the old world.")
        return summary  # nothing will be trained or measured, so the summary keeps saying what was
    if checkpoint and (not recorded or provenance.has_server(made_from)) and "before" in summary and not outdated:
        say("The world's code is not on record, so `before` is measured again.")
        outdated = True
    if changed:
        again = " The evaluations are played again." if outdated else ""
        say(f"Going on in spite of changes ({provenance.listed(changed)}).{again}")
    if changed or outdated:
        figures = {name: summary.pop(name) for name in _FIGURES if outdated and name in summary}
        entry = {"until_step": step_of(checkpoint) if checkpoint else 0, "changes": changed, **figures}
        summary["earlier"] = [*summary.get("earlier", ()), entry]
    teacher = made_from["teacher"] or (recorded or {}).get("teacher")
    return summary | {"settings": settings, "made_from": made_from | {"teacher": teacher}}


def _keep_spent_settings(summary: dict[str, Any], options: Any, say: Say) -> None:
    for name, earlier in summary.get("settings", {}).items():
        now = getattr(options, name, earlier)
        has_moved = name == "model_name_or_path" and Path(now).is_dir() and Path(now).name == Path(earlier).name
        if _SPENT.fullmatch(name) and now != earlier and not has_moved:
            say(f"{name} stays {earlier!r}, since the run goes on from weights that were made with it.")
            setattr(options, name, earlier)
