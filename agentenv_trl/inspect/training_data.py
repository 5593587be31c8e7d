"""Puts traces to work: good episodes for SFT, and the tasks that give GRPO a signal."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agentenv_trl.agent.history import until_rewritten
from agentenv_trl.backends.wrap.backend import ROUTE
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.outcome import Ending
from agentenv_trl.inspect.evaluation import Evaluation
from agentenv_trl.inspect.inputs import EnvOrSource, opened
from agentenv_trl.runs.stats import Played, by_task, is_flat, pass_rates, solvable_worlds
from agentenv_trl.runs.trace_reader import Trace, read_traces

if TYPE_CHECKING:
    from datasets import Dataset

    from agentenv_trl.trl.warm_start import Demonstration

Traces = str | os.PathLike[str] | Iterable[Trace]
_CUT_SHORT = (Ending.MALFORMED, Ending.TOKEN_BUDGET)


def good_episodes(
    traces: Traces, *, min_reward: float | None = None, split: str | None = "train"
) -> "list[Demonstration]":
    """The `messages` and `tools` of each different episode that was solved, or that earned `min_reward`.

    Args:
        split: Only tasks of this split, so that a model is not taught its test. `None` takes all.
    """
    episodes: dict[str, Demonstration] = {}
    for game in _good_games(traces, min_reward, split):
        episode: Demonstration = {"messages": until_rewritten(game["messages"]), "tools": game["tools"]}
        episodes.setdefault(json.dumps(episode), episode)
    return list(episodes.values())


def _good_games(traces: Traces, min_reward: float | None, split: str | None) -> "list[Demonstration]":
    played = list(_read(traces))
    if min_reward is None:
        _check_solvable(played, "Set `min_reward` to choose episodes by their reward.")
    good = (
        trace
        for trace in played
        if (trace.solved if min_reward is None else (trace.reward or 0) >= min_reward) and split in (None, trace.split)
    )
    if not (games := {json.dumps(game): game for game in map(demonstration, good) if game}):
        wanted = "was solved" if min_reward is None else f"earned {min_reward:g}"
        where = "" if split is None else f" of the split {split!r}"
        raise SetupError(f"No whole episode{where} {wanted}. Set a lower `min_reward`, or another `split`.")
    return [games[key] for key in sorted(games)]  # Episodes are stored as they end, and that order must not show.


def demonstration(trace: Trace) -> "Demonstration | None":
    """The episode as a game to learn from, unless it failed, was cut short or has no move."""
    if trace.fault or trace.crash or trace.ending in _CUT_SHORT:
        return None
    transcript = trace.transcript()
    # Traces from before the digest do not say which messages of a rewritten history are the policy's.
    prompt, completion = transcript.prompt, (list if trace.task_digest else until_rewritten)(transcript.completion)
    if not any(message.get("content") or message.get("tool_calls") for message in completion):
        return None
    return {"messages": prompt + completion, "tools": transcript.tools, "prompt_length": len(prompt), "by_model": True}


def sft_from_traces(
    traces: Traces,
    tokenizer: Any,
    *,
    min_reward: float | None = None,
    split: str | None = "train",
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> "Dataset":
    """`good_episodes` with all their segments, as a dataset for `SFTTrainer`, in the tokens that GRPO would see."""
    from agentenv_trl.trl.warm_start import sft_dataset

    return sft_dataset(_good_games(traces, min_reward, split), tokenizer, chat_template_kwargs)


def filter_by_pass_rate(
    dataset: "Dataset | EnvOrSource",
    results: Evaluation | Traces,
    low: float | None = None,
    high: float | None = None,
    *,
    keep_unplayed: bool = False,
) -> "Dataset":
    """The rows whose task gave unequal rewards or, with bounds, whose pass rate is from `low` to `high`.

    Args:
        dataset: Rows with a `task_id`, or an environment, which stands for its `dataset`.
        keep_unplayed: Also keep the tasks that have no scored rollout in `results`.
    """
    least, most = low or 0, 1 if high is None else high
    if not 0 <= least <= most <= 1:
        raise SetupError(f"Pass rates need 0 <= low <= high <= 1; got low={low} and high={high}.")
    rows = _rows(dataset)
    played = results.results if isinstance(results, Evaluation) else list(_read(results))
    if low is None and high is None:
        rewards = by_task(played, lambda result: result.reward)
        wanted = {task_id: is_flat(its) is False for task_id, its in rewards.items()}
    else:
        _check_solvable(played, "Leave out `low` and `high` to keep the tasks whose rewards differ.")
        wanted = {task_id: least <= rate <= most for task_id, rate in pass_rates(played).items()}
    # A wrapped dataset may have a `task_id` of its own. In a mix, `task_id` is always ours, and no route is an id.
    routed = ROUTE in rows.column_names and not wanted.keys().isdisjoint(rows[ROUTE])
    ids = list(rows[ROUTE if routed else "task_id"])
    if wanted.keys().isdisjoint(ids):
        raise SetupError("None of these tasks has a scored rollout. Evaluate the split that you filter: split='train'.")
    if not (kept := [index for index, task_id in enumerate(ids) if wanted.get(task_id, keep_unplayed)]):
        raise SetupError("No task is left. Evaluate with more `rollouts`, widen the bounds, or use `train --teacher`.")
    return rows.select(kept)


def _check_solvable(played: Sequence[Played], fix: str) -> None:
    solvable = solvable_worlds(played)
    if others := ", ".join(sorted({each.world for each in played if each.fault is None} - solvable)):
        if not solvable:
            raise SetupError(f"No episode of {others} says whether it was solved. {fix}")
        logger.warning("No episode of %s says whether it was solved, so those are not considered. %s", others, fix)


def _rows(dataset: Any) -> "Dataset":
    if not hasattr(dataset, "column_names"):
        with opened(dataset) as env:
            return env.dataset
    if "task_id" not in dataset.column_names:
        raise SetupError("These rows have no `task_id`. Pass `env.dataset`, or `env.dataset_for(split)`.")
    return dataset


def _read(traces: Traces) -> Iterable[Trace]:
    return read_traces(traces) if isinstance(traces, str | os.PathLike) else traces
