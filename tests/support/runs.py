"""Made-up episodes, written by the real writer, and a class to wrap."""

from agentenv_trl import Call, Ending, Outcome, Task
from agentenv_trl.rollout.results import EpisodeRecord

SECONDS = {"queue": 0, "reset": 0.5, "tools": 0.25, "score": 0.25}


def played(reward=1.0, *, task_id="t", world="W", fault=None, calls=None, metrics=None, reply="", **context):
    calls = (Call("add", {"amount": 1}, "count = 1", seconds=0.25),) if calls is None else tuple(calls)
    outcome = Outcome(
        Task(id=task_id, prompt=context.pop("text", "Count."), split=context.pop("split", "train")),
        Ending.FAULT if fault else context.pop("ending", Ending.FINISHED),
        None if fault else reward,
        None if fault or reward is None else reward >= 1,
        metrics or {},
        fault,
        reply,
        calls=calls,
        seconds=SECONDS,
    )
    return EpisodeRecord(outcome, world, task_id, **context)


class Echo:
    """A plain TRL class."""

    def reset(self, answer, **row) -> None:
        self.answer, self.said = answer, None

    def say(self, yes: bool) -> str:
        """Say yes or no.

        Args:
            yes: Which.
        """
        self.said = yes
        return "Heard."

    def get_reward(self):
        return float(self.said == self.answer)
