"""Adds the verdict of an environment's judge to the outcomes of its episodes."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentenv_trl.chat.turns import read_turn
from agentenv_trl.core.content import Messages, assistant_message
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.failures import Crash, Fault
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.score import Score, checked_score
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.rollout.loop import SelfDrivenEpisode

Verdict = Score | Fault | Crash


def transcript(episode: Episode, outcome: Outcome) -> Messages:
    """What a judge reads. It holds no reasoning, so a model is not pushed to think in ways that please the judge."""
    if not episode.earned_before:  # No policy has written a message: someone plays by hand, or TRL's own trainer does.
        return outcome.prompt + (outcome.completion or [assistant_message()])
    if isinstance(episode, SelfDrivenEpisode):  # An agent was sent all of the text, and may have shown it to its user.
        return list(episode.messages)
    messages = [_said(each) if each["role"] == "assistant" else each for each in episode.messages]
    if outcome.ending is Ending.TOKEN_BUDGET and messages[-1]["role"] == "assistant":  # It may be all reasoning.
        messages[-1]["content"] = outcome.reply
    # The call that ends an episode may be scored before its result is written down.
    written = sum(each["role"] == "tool" and each.get("name") not in episode.other_tools for each in messages)
    return messages + [{"role": "tool", "content": call.result} for call in outcome.calls[written:]]


def _said(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": read_turn(content).reply if isinstance(content, str) else content}


async def verdicts(settings: Settings, task: Task, transcripts: Sequence[Messages]) -> Sequence[Verdict]:
    try:
        return [checked_score(score) for score in await settings.judge.rank(task, transcripts)]
    except Exception as error:
        failure = settings.rule.classify(error, "judge")
    if isinstance(failure, Fault) or len(transcripts) == 1:
        return [failure] * len(transcripts)
    # One transcript can spoil the verdict on its whole group. Judged apart, only that one crashes.
    apart = await asyncio.gather(*(verdicts(settings, task, [each]) for each in transcripts))
    return [verdict for (verdict,) in apart]


def with_verdict(settings: Settings, outcome: Outcome, verdict: Verdict) -> Outcome:
    """The world says whether the task was solved, unless it leaves the whole score to the judge."""
    if not isinstance(verdict, Score):
        return outcome.after(verdict, settings, outcome.reward or 0.0)
    return replace(
        outcome,
        reward=(outcome.reward or 0.0) + verdict.reward,
        solved=verdict.solved if outcome.reward is None else outcome.solved,
        metrics={**outcome.metrics, **verdict.metrics},
        reason="\n".join(filter(None, (outcome.reason, verdict.reason))),
    )
