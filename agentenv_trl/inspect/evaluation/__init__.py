"""Measures a policy through the same episodes as training."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from agentenv_trl.agent.backend import AGENT_BUDGET
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.data.files import HELD_OUT_SPLITS
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.evaluation.players import SCRIPTED, choose_player
from agentenv_trl.inspect.evaluation.results import Evaluation
from agentenv_trl.inspect.evaluation.running import Job, play_jobs, seed_of
from agentenv_trl.inspect.inputs import EnvOrSource, opened
from agentenv_trl.rollout.expert_policy import require_expert
from agentenv_trl.rollout.results import Result
from agentenv_trl.rollout.served_policy import SamplingSettings
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.runs import summaries
from agentenv_trl.runs.as_trained import as_trained, known_to_a_server, over_trained, settings_folder, trained_limits
from agentenv_trl.runs.identity import Identity, describe_world, listed, weights_digest
from agentenv_trl.runs.stats import grouped
from agentenv_trl.runs.trace_reader import Trace, read_traces, trace_files
from agentenv_trl.runs.trace_writer import TraceWriter, new_id

__all__ = ["Evaluation", "evaluate"]

_MAX_ROLLOUTS = 10_000_000
_USUAL_BUDGET = 4096

TasksById = dict[str, tuple[Suite, Task]]


def evaluate(
    source: EnvOrSource,
    model: Any = None,
    *,
    policy: Literal["expert", "random"] | None = None,
    base_url: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    rollouts: int = 4,
    output: str | os.PathLike[str] | None = None,
    retry_unscored: bool = False,
    allow_changes: bool = False,
    concurrency: int = 16,
    max_completion_length: int | None = None,
    max_tool_calling_iterations: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    stop_at_tool_call: bool = True,
    seed: int = 0,
    tokenizer: Any = None,
    api_key: str | None = None,
    progress: bool = True,
) -> Evaluation:
    """Play `rollouts` of each task with a scripted `policy`, a local `model`, or the server at `base_url`.

    A run's model is played as it was trained: a setting that you leave out is the run's. For any other model, it is
    `GRPOConfig`'s default.

    Args:
        model: A name or a folder, of a model or an adapter, or a loaded model. With `base_url`, the served name.
        split: By default a held-out one, such as `eval`, `validation` or `test`, else the environment's own.
        limit: Play only the first tasks. The worlds of a mix take turns.
        output: A folder for traces and a summary. An evaluation that it holds already is resumed.
        retry_unscored: On resuming, play another rollout for each unscored one.
        allow_changes: Resume although the world, the model or a setting has changed. The figures then say so.
        concurrency: Episodes at once. For a local model, this is the largest batch.
        max_completion_length: Tokens for a whole episode. By default 4,096, or 32,768 if only agents play. A resumed
            evaluation keeps the budget that it had.
    """
    given = {
        "max_completion_length": max_completion_length,
        "max_tool_calling_iterations": max_tool_calling_iterations,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "chat_template_kwargs": chat_template_kwargs,
    }
    trained = settings_folder(model, is_served=base_url is not None)
    asked = over_trained(trained, **given)
    sampling = replace(SamplingSettings(_USUAL_BUDGET), stop_at_tool_call=stop_at_tool_call, **asked)
    counts = {"rollouts": rollouts, "concurrency": concurrency, "max_completion_length": sampling.max_completion_length}
    _check_numbers(counts | ({} if limit is None else {"limit": limit}), sampling)
    _check_choice(policy, model, base_url)
    path = None if output is None else Path(output).absolute()
    writer = None if path is None else TraceWriter(path / summaries.TRACES)
    with opened(source) as env, trained_limits(trained, env.suites) as limits:
        stored, earlier = _played_in(path) if path else ({}, [])
        if max_completion_length is None:
            sampling = replace(sampling, max_completion_length=_default_budget(env, stored, asked))
        split, by_id = _tasks(env, split, writer)
        chosen = dict(itertools.islice(by_id.items(), limit))
        if policy == "expert":
            for suite, _ in chosen.values():
                require_expert(suite)
        for suite in env.suites:
            suite.prepare(afresh=True)
        optional = known_to_a_server(trained, sampling)
        player = choose_player(policy, model, tokenizer, base_url, api_key, sampling, optional=optional)
        mixed = list[str]()
        if path and writer:
            settings = {"policy": player.name, "split": split, "seed": seed} | ({} if policy else asdict(sampling))
            identity = _identity(settings, None if policy or base_url else weights_digest(model), by_id)
            writer.run, mixed = _claim(path, stored, identity, allow_changes)
        kept = _numbered(trace for trace in earlier if trace.task_id in chosen)
        jobs = _jobs(chosen, rollouts, kept, retry_unscored, seed)
        if path and jobs:  # A summary marks a finished evaluation, and the last one lacks these rollouts.
            (path / summaries.SUMMARY).unlink(missing_ok=True)
        played = play_jobs(player, jobs, concurrency, len(kept), progress)
    numbered = [(number, _as_result(trace)) for number, trace in kept]
    numbered += [(job.number or 0, result) for job, result in zip(jobs, played, strict=True)]
    places = {task_id: place for place, task_id in enumerate(chosen)}
    results = [result for _, result in sorted(numbered, key=lambda each: (places[each[1].task_id], each[0]))]
    taken = _taken_from_run(trained, given, sampling) | limits
    evaluation = Evaluation(player.name, split, tuple(results), len(kept), path, tuple(mixed), taken)
    if path is not None:
        summaries.write_json(path / summaries.SUMMARY, {"version": summaries.FIGURES_VERSION, **evaluation.as_dict()})
    return evaluation


def _check_numbers(counts: Mapping[str, object], sampling: SamplingSettings) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise SetupError(f"`{name}` must be a whole number from 1, not {count!r}.")
    if not 0 <= sampling.temperature < math.inf:
        raise SetupError(f"`temperature` must be 0 (greedy) or more, not {sampling.temperature!r}.")
    if not 0 < sampling.top_p <= 1:
        raise SetupError(f"`top_p` must be above 0 and at most 1 (off), not {sampling.top_p!r}.")
    if not 0 <= sampling.min_p <= 1:
        raise SetupError(f"`min_p` must be from 0 (off) to 1, not {sampling.min_p!r}.")
    if not isinstance(sampling.top_k, int) or sampling.top_k < -1:  # To vLLM, -1 is off too.
        raise SetupError(f"`top_k` must be a whole number, where 0 is off, not {sampling.top_k!r}.")
    if (turns := sampling.max_tool_calling_iterations) is not None and (not isinstance(turns, int) or turns < 0):
        raise SetupError(f"`max_tool_calling_iterations` must be a whole number from 0, not {turns!r}.")
    if not 0 < sampling.repetition_penalty < math.inf:
        raise SetupError(f"`repetition_penalty` must be above 0, where 1 is off, not {sampling.repetition_penalty!r}.")


def _check_choice(policy: str | None, model: Any, base_url: str | None) -> None:
    if (policy is None) == (model is None and base_url is None):
        raise SetupError(
            "Say who plays, with just one of: `policy` (expert or random), `model`, or `base_url`. "
            "The command takes them as --policy, --model and --base-url."
        )
    if policy is not None and policy not in SCRIPTED:
        raise SetupError(f"`policy` is expert or random, not {policy!r}.")
    if base_url is not None and not isinstance(model, str | None):
        raise SetupError("With `base_url`, `model` is the name that the server knows it by.")


def _tasks(env: AgentEnv, split: str | None, writer: TraceWriter | None) -> tuple[str, TasksById]:
    worlds = []
    for suite in env.suites:
        tasks = suite.tasks.values()
        held_out = (name for name in HELD_OUT_SPLITS if any(task.split == name for task in tasks))
        wanted = split or next(held_out, suite.settings.split)
        recording = suite.renamed(suite.prefix, writer)
        worlds.append([(recording, task) for task in tasks if task.split == wanted])
    mixed = [each for turn in itertools.zip_longest(*worlds) for each in turn if each is not None]
    if not mixed:
        known = ", ".join(sorted({task.split for task in env.tasks.values()}))
        raise SetupError(f"There is no task in the split {wanted!r}. Set `split` to one of: {known}.")
    by_id = {suite.task_id(task): (suite, task) for suite, task in mixed}
    return "+".join(sorted({task.split for _, task in mixed})), by_id


def _identity(settings: dict[str, Any], weights: str | None, by_id: TasksById) -> Identity:
    by_suite = grouped(by_id.values(), lambda pair: pair[0])
    worlds = {suite.name: describe_world(suite, [task for _, task in pairs]) for suite, pairs in by_suite.items()}
    return Identity(json.loads(json.dumps(settings, default=repr)), weights, worlds)


def _played_in(folder: Path) -> tuple[dict[str, Any], list[Trace]]:
    """The evaluation that the folder holds, and its traces. One that has played nothing does not count."""
    traces = read_traces(folder / summaries.TRACES) if trace_files(folder / summaries.TRACES) else []
    if traces or (folder / summaries.SUMMARY).exists():  # A training run has a summary too, which must stay.
        stored = summaries.read_evaluation(folder, "Choose another `output`.")
    return stored if traces else {}, traces


def _default_budget(env: AgentEnv, stored: dict[str, Any], trained: dict[str, Any]) -> int:
    usual = AGENT_BUDGET if all(suite.is_agent for suite in env.suites) else _USUAL_BUDGET
    return int((trained | stored.get("settings", {})).get("max_completion_length", usual))


def _taken_from_run(model: Any, given: Mapping[str, Any], sampling: SamplingSettings) -> dict[str, Any]:
    """The run's settings that held, without those that any model would have got."""
    used, usual = asdict(sampling), asdict(SamplingSettings(_USUAL_BUDGET))
    trained = as_trained(model).items()
    return {name: value for name, value in trained if given[name] is None and used[name] == value != usual[name]}


def _claim(folder: Path, stored: dict[str, Any], identity: Identity, allow_changes: bool) -> tuple[str, list[str]]:
    """Return the evaluation's id, and every change that was allowed."""
    run_id, mixed = new_id(), []
    if stored:
        earlier = summaries.identity_in(stored)
        changed = earlier.changes(identity)
        if earlier.release != identity.release:
            changed.append("another release of agentenv_trl began it, whose worlds and graders may differ")
        if changed and not allow_changes:
            raise SetupError(
                f"{folder} holds another evaluation: {listed(changed)}. Choose another `output`. "
                "If none of this affects the figures, resume it with --allow-changes."
            )
        run_id, mixed = stored.get("run_id", run_id), list(dict.fromkeys([*stored["mixed"], *changed]))
    try:
        (folder / summaries.TRACES).mkdir(parents=True, exist_ok=True)
        summaries.write_evaluation(folder, {"run_id": run_id, **summaries.as_stored(identity), "mixed": mixed})
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error}. Choose another `output`.") from error
    return run_id, mixed


def _as_result(trace: Trace) -> Result:
    return Result(*(getattr(trace, name) for name in Result._fields))._replace(metrics=tuple(trace.metrics.items()))


def _numbered(traces: Iterable[Trace]) -> list[tuple[int, Trace]]:
    """Each trace with its number among its task's rollouts. An earlier release stored none, and wrote them in order."""
    tasks = grouped(traces, lambda trace: trace.task_id).values()
    return [
        (place if trace.rollout is None else trace.rollout, trace) for its in tasks for place, trace in enumerate(its)
    ]


def _jobs(by_id: TasksById, rollouts: int, kept: list[tuple[int, Trace]], retry_unscored: bool, seed: int) -> list[Job]:
    """The rollouts that are missing. Those that a kill cut off are mostly the long ones, so each keeps its own seed.

    Drawn afresh, they would tilt the figures towards the games that end quickly.
    """
    if len(by_id) * rollouts > _MAX_ROLLOUTS:
        raise SetupError(
            f"That is {len(by_id) * rollouts:,} rollouts, and the limit is {_MAX_ROLLOUTS:,}. Set `limit`."
        )
    played = {(trace.task_id, number) for number, trace in kept}
    void = {(trace.task_id, number) for number, trace in kept if retry_unscored and trace.fault}
    jobs = []
    for task_id, (suite, task) in by_id.items():
        numbers = (number for number in itertools.count() if (task_id, number) not in void)
        for number in itertools.islice(numbers, rollouts):
            if (task_id, number) not in played:  # The 0 keeps the games that each seed has always given.
                jobs.append(Job(suite, task, seed_of(f"{seed}-0-{task_id}-{number}"), number))
    return jobs
