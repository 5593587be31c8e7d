"""Made-up episodes, written by the real writer."""

from agentenv_trl import Call, Ending, Outcome, Task
from agentenv_trl.core.member import Played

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
    return Played(outcome, world, task_id, **context)
