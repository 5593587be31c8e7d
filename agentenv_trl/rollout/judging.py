"""Adds the verdict of an environment's judge to the outcomes of its episodes."""

from collections.abc import Sequence
from dataclasses import replace

from agentenv_trl.core.content import Messages, assistant_message
from agentenv_trl.core.errors import Fault, classify
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.score import Score, checked_score
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task


def transcript(outcome: Outcome) -> Messages:
    """What a judge reads. It holds no reasoning, so a model is not pushed to think in ways that please the judge."""
    return outcome.prompt + (outcome.completion or [assistant_message()])


async def verdicts(settings: Settings, task: Task, transcripts: Sequence[Messages]) -> Sequence[Score | Fault]:
    try:
        return [checked_score(score) for score in await settings.judge.rank(task, transcripts)]
    except Exception as error:
        return [classify(error, "judge")] * len(transcripts)


def with_verdict(settings: Settings, outcome: Outcome, verdict: Score | Fault) -> Outcome:
    """The world says whether the task was solved, unless it leaves the whole score to the judge."""
    if isinstance(verdict, Fault):
        return replace(
            outcome, ending=Ending.FAULT, fault=verdict, reward=settings.fault_reward, solved=None, metrics={}
        )
    return replace(
        outcome,
        reward=(outcome.reward or 0.0) + verdict.reward,
        solved=verdict.solved if outcome.solved is None else outcome.solved,
        metrics={**outcome.metrics, **verdict.metrics},
        reason="\n".join(filter(None, (outcome.reason, verdict.reason))),
    )
