"""The output folder: `summary.json` says which run it holds, so that a run resumes and is never overwritten."""

import dataclasses
import itertools
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import TrainingArguments
from trl import GRPOConfig

from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.streams import SAMPLE
from agentenv_trl.env import AgentEnv
from agentenv_trl.recipe.checkpoints import named_checkpoint
from agentenv_trl.runs.digests import files_digest
from agentenv_trl.runs.identity import Identity, describe_worlds, listed, weights_digest
from agentenv_trl.runs.summaries import EVALUATION, as_stored, identity_in, read_summary
from agentenv_trl.runs.trace_writer import FILES, new_id
from agentenv_trl.runs.user_code import CREDENTIAL, digest
from agentenv_trl.trl.checkpoints import step_of

BUDGET = "max_completion_length"
OUTPUTS = "outputs"
"""The default folders lie in this one."""
# A run that differs from the folder's in any of these is another run. It may grow longer, or log more often.
_PLAYING = (
    *("seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
    *(BUDGET, "max_tool_calling_iterations", "chat_template_kwargs"),
)
_HOW_IT_RUNS = re.compile(
    r"vllm_(?!importance).*|use_vllm|log_.*|.*transformers_.*|.*_eval|num_completions_to_print|ds3_.*|cache_.*"
    r"|pad_to_.*|model_init_kwargs|trust_remote_code|generation_batch_size|steps_per_generation"
)
_GRPOS_OWN = GRPOConfig.__dataclass_fields__.keys() - TrainingArguments.__dataclass_fields__.keys()
_LEARNING = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "optim", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *sorted(name for name in _GRPOS_OWN if name not in _PLAYING and not _HOW_IT_RUNS.fullmatch(name)),
)
_OUR_LEARNING = ("adaptive_sampling", "refill", "teacher", "teacher_weight", "world_weight")
_NOT_DEFINING = (
    *("base_games", "skip_checks", "vllm_fallback", "sampler", "fast_learning"),
    *("allow_changes", "save_minutes", "option", "defaults_used"),
)
# These made the weights that a run goes on from, so it is too late to change them.
_MADE_THE_WEIGHTS = re.compile(r"model_name_or_path|use_peft|lora_r|warm_start_.*|teacher_games")
_READ_BY_GRPO_ALONE = {*_LEARNING, *_OUR_LEARNING, "eval_games"} - {"teacher"}
_SHAPE_A_MODELS_GAMES = {*_PLAYING} - {"seed", "chat_template_kwargs"}
_WITHOUT_RESUME = "without --resume_from_checkpoint"
_FIGURES = ("base", "before", "after")

Say = Callable[[str], None]


def chooses_budget(options: Any, config: Any, env: AgentEnv | None) -> bool:
    """Whether the run chooses its budget: nobody gave one, and only agents play. An unknown `env` may be an agent."""
    is_default = (BUDGET, config.max_completion_length) in options.defaults_used.items()
    return is_default and (env is None or all(suite.is_agent for suite in env.suites))


def _defining_settings(options: Any, config: Any, env: AgentEnv | None = None) -> dict[str, Any]:
    """A budget that the run chooses is left out, so it matches the one that the folder holds."""
    settings = {name: value for name, value in dataclasses.asdict(options).items() if name not in _NOT_DEFINING}
    settings |= {name: getattr(config, name) for name in (*_PLAYING, *_LEARNING)}
    if chooses_budget(options, config, env):
        del settings[BUDGET]
    settings = {name: value for name, value in settings.items() if not CREDENTIAL.fullmatch(name)}
    return {name: without_secrets(value) for name, value in json.loads(json.dumps(settings, default=str)).items()}


def without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        url = urlsplit(value)
        return url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
    return value


def identify(env: AgentEnv, expert_env: AgentEnv, options: Any, config: Any) -> Identity:
    """One rank works it out, so that all of them choose the same folder."""
    identity = None
    if PartialState().is_main_process:
        worlds, taught = describe_worlds(env.suites), describe_worlds(() if expert_env is env else expert_env.suites)
        # The rows show a mix's weights, and a change of `split`.
        dataset = list(env.dataset.take(SAMPLE)) if env.is_endless else env.dataset.select_columns("task_id")
        in_mix = Counter(row["task_id"].partition("/")[0] for row in dataset) if env.suites[0].prefix else {}
        for suite in env.suites:
            rows = in_mix.get(suite.name, 0) if in_mix else len(dataset)
            worlds[suite.name]["the dataset"] = f"{rows:,} rows of {suite.settings.split}"
        weights = weights_digest(options.model_name_or_path)
        teachers = weights_digest(options.teacher) if options.teacher and os.path.isdir(options.teacher) else None
        identity = Identity(_defining_settings(options, config, env), weights, worlds, taught, teachers)
    return cast(Identity, broadcast_object_list([identity])[0])


def warm_start_key(identity: Identity, options: Any, config: Any, models: dict[str, str | None]) -> str:
    """A digest of the run's identity, less what the warm start never reads. `options` and `config` are the plan's.

    `models` holds the content of the `model`, and that of the `teacher` if it plays.
    """
    teaches, traces = "teacher" in models, options.warm_start_traces
    unread = _READ_BY_GRPO_ALONE | (set() if teaches else {"teacher", "teacher_games"})
    unread |= set() if teaches or traces else _SHAPE_A_MODELS_GAMES
    settings = _defining_settings(options, config) | {BUDGET: config.max_completion_length}
    settings = {name: value for name, value in settings.items() if name not in unread}
    # A run may go on in spite of these, but they give other weights.
    settings |= {name: getattr(config, name) for name in ("world_size", "bf16", "fp16", "model_init_kwargs")}
    settings["traces"] = traces and [files_digest(file) for file in sorted(Path(traces).rglob(FILES)) or [traces]]
    made_from = dataclasses.replace(identity, settings=settings | {"models": models}, teacher_weights=None)
    return digest(json.dumps(dataclasses.asdict(made_from), sort_keys=True, default=str))


def starts_afresh(config: Any) -> bool:
    return str(config.resume_from_checkpoint).lower() == "false"


def how_to_go_on(config: Any) -> str:
    """After a stop. `resume_from_checkpoint` may send the same command back to where this one began."""
    folder = Path(config.output_dir)
    would_go_back = named_checkpoint(config) and any(folder.glob("checkpoint-*"))
    if would_go_back or (starts_afresh(config) and _holds_work(folder)):
        return f"To go on, run the same command {_WITHOUT_RESUME}, and with --output_dir {shlex.quote(str(folder))}"
    return "Run the same command again to go on."


def claim_folder(options: Any, config: Any, identity: Identity | None = None) -> None:
    """Keep `output_dir` if it is free or holds this run. A default folder that holds another gets a number.

    This runs when the settings are read, and again with the whole `identity` once the world is known.
    """
    now, first = identity or Identity(_defining_settings(options, config)), Path(config.output_dir)
    ranks = PartialState(cpu=config.use_cpu)
    if (first / EVALUATION).exists():
        raise SetupError(f"{first} holds an evaluation, whose summary a run would overwrite. Choose another folder.")
    # Between its steps a notebook may change settings, which matters only once GRPO has trained with them.
    compared = dataclasses.replace(now, settings={}) if identity and not any(first.glob("checkpoint-*")) else now
    resume, afresh = str(config.resume_from_checkpoint).lower(), starts_afresh(config)
    changed = _obstacles(first, compared, afresh and not identity)
    if changed and (afresh or not options.allow_changes):
        problem = f"{first} holds another run ({listed(changed)})."
        how = f"run the same command {_WITHOUT_RESUME}, and pass" if afresh else "pass"
        way_on = f"To go on from it all the same, {how} --output_dir {first} --allow_changes true."
        if resume not in ("none", "false") or not _is_default(options, first):
            raise SetupError(f"{problem} Choose another --output_dir. {way_on}")
        stem = options.defaults_used["output_dir"]
        folders = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        config.output_dir = next(each for each in folders if not _obstacles(Path(each), now, afresh))
        ranks.print(f"{problem} This run goes to {config.output_dir}. {way_on}", flush=True)
    ranks.wait_for_everyone()  # All ranks choose before one writes.


def _is_default(options: Any, folder: Path) -> bool:
    """Whether this is the default folder, or one of its numbered ones."""
    stem = options.defaults_used.get("output_dir")
    return bool(stem and re.fullmatch(rf"{re.escape(str(Path(stem).absolute()))}(-\d+)?", str(folder.absolute())))


def with_siblings(options: Any, folder: Path) -> list[Path]:
    """The folder and, if it is a default one, the others that the same command has numbered."""
    others = sorted(folder.absolute().parent.iterdir()) if _is_default(options, folder) else []
    return [folder, *(each for each in others if _is_default(options, each))]


def move_traces(env: AgentEnv, options: Any, folder: Path) -> None:
    """An environment is made before its run, so its `trace_dir` may lie in a default folder that the run has left."""
    for writer in filter(None, (suite.recorder for suite in env.suites)) if _is_default(options, folder) else ():
        for parent in (writer.folder, *writer.folder.parents):
            if _is_default(options, parent):
                writer.folder = folder.absolute() / writer.folder.relative_to(parent)
                break


def _holds_work(folder: Path) -> bool:
    """A run that failed before its warm start ended has left nothing to lose."""
    saved = [*folder.glob("warm_start"), *folder.glob("checkpoint-*")]
    return bool({"before", "steps"} & read_summary(folder).keys() or saved)


def _obstacles(folder: Path, now: Identity, afresh: bool) -> list[str]:
    """Why this run cannot simply go on in the folder."""
    if not _holds_work(folder):
        return []
    summary = read_summary(folder)
    return (identity_in(summary).changes(now) if summary else []) + ["resume_from_checkpoint is false"] * afresh


def is_finished(summary: dict[str, Any], config: Any, checkpoint: str | None) -> bool:
    """Whether the summary's `after` is of this checkpoint, and no step is left to take."""
    if not checkpoint or Path(checkpoint).resolve().parent != Path(config.output_dir).resolve():
        return False
    return "after" in summary and 0 < config.max_steps <= step_of(checkpoint) == summary.get("steps")


def open_summary(options: Any, config: Any, identity: Identity, checkpoint: str | None, say: Say) -> dict[str, Any]:
    """The summary to go on with. Figures that may not belong to this run move to `earlier`, and are measured again."""
    folder = Path(config.output_dir)
    summary = read_summary(folder)
    # A run keeps its id unless its training starts again from the first step.
    kept_id = summary.get("run_id") if checkpoint or "rollouts_per_step" not in summary else None
    run_id = broadcast_object_list([kept_id or new_id()])[0]
    if not (summary and (checkpoint or (folder / "warm_start").exists())):
        return {"run_id": run_id, **as_stored(identity)}
    summary["run_id"], earlier = run_id, identity_in(summary)
    budget = {name: value for name, value in earlier.settings.items() if name == BUDGET}
    now = dataclasses.replace(
        identity,
        settings=budget | identity.settings | _keep_settings_of_the_weights(earlier, identity, options, say),
        warm_start=identity.warm_start or earlier.warm_start,
    )
    compared = now.settings if checkpoint or "before" in summary else {}
    changed = earlier.changes(dataclasses.replace(now, settings=compared))
    playing = {name: value for name, value in compared.items() if name not in (*_LEARNING, *_OUR_LEARNING)}
    outdated, unseen_change = (
        bool(earlier.changes(dataclasses.replace(now, settings=playing, teacher_weights=None))),
        earlier.unseen_change(now),
    )
    if not outdated and is_finished(summary, config, checkpoint):
        say(f"{folder} holds this run, finished. Raise --max_steps to go on, or choose another --output_dir.")
        if unseen_change:
            say(f"{unseen_change}. If it has changed, the figures below are of the old world.")
        return summary  # Nothing will be trained or measured, so the summary keeps saying what was.
    if checkpoint and unseen_change and "before" in summary and not outdated:
        say(f"{unseen_change}, so `before` is measured again.")
        outdated = True
    if changed:
        say(f"Going on in spite of changes ({listed(changed)}).{' The evaluations are played again.' * outdated}")
    if changed or outdated:
        figures = {name: summary.pop(name) for name in _FIGURES if outdated and name in summary}
        entry = {"until_step": step_of(checkpoint) if checkpoint else 0, "changes": changed, **figures}
        summary["earlier"] = [*summary.get("earlier", ()), entry]
    return summary | as_stored(now)


def _keep_settings_of_the_weights(earlier: Identity, now: Identity, options: Any, say: Say) -> dict[str, Any]:
    kept = {name: earlier.settings[name] for name in earlier.other_settings(now) if _MADE_THE_WEIGHTS.fullmatch(name)}
    for name, value in kept.items():
        say(f"{name} stays {value!r}, since the run goes on from weights that were made with it.")
        setattr(options, name, value)
    return kept
