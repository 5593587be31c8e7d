"""The tasks that a server offers, and all that it tells about them."""

import random
import re
from typing import Any

from agentenv_trl.backends.openenv.extension import KEY, TaskFacts
from agentenv_trl.core.errors import DeadlineError, SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.env import AgentEnv
from agentenv_trl.rollout.suite import Suite

Entry = tuple[Suite, Task]

_END_TURN = {
    "name": END_TURN,
    "description": "Give your reply and end your turn. Returns the next prompt, or ends the episode with its score.",
    "input_schema": {"type": "object", "properties": {"response": {"type": "string"}}},
}


class UnknownTaskError(IndexError):
    """OpenEnv answers an `IndexError` with status 400."""


class TaskListing:
    def __init__(self, env: AgentEnv) -> None:
        self.name = re.sub(r"[^\w+-]", "_", "+".join(suite.name for suite in env.suites))
        self.splits: dict[str, list[Entry]] = {}
        self._by_id: dict[str, Entry] = {}
        for suite in env.suites:
            suite.require_world("served")
            for task in suite.tasks.values():
                if task.pictures:
                    raise SetupError(
                        f"A list of tasks holds no images, as task {task.id!r} does. Show them in `observe`."
                    )
                self.splits.setdefault(task.split, []).append((suite, task))
                self._by_id[suite.task_id(task)] = suite, task
        preferred = env.suites[0].settings.split
        self.default_split = preferred if preferred in self.splits else next(iter(self.splits))

    def split(self, name: str) -> list[Entry]:
        if name not in self.splits:
            raise UnknownTaskError(f"There is no split {name!r:.80}. The splits are: {', '.join(self.splits)}.")
        return self.splits[name]

    def choose(self, task_id: str | None, split: str | None, index: int | None, seed: int | None) -> Entry:
        """The task that `task_id` or `index` names. Failing that, the seed picks one, or it is chosen at random."""
        if task_id is not None:
            if task_id not in self._by_id:
                raise UnknownTaskError(f"There is no task {task_id!r:.80}.")
            return self._by_id[task_id]
        entries = self.split(self.default_split if split is None else split)
        if index is None:
            return random.choice(entries) if seed is None else entries[seed % len(entries)]
        if not 0 <= index < len(entries):
            raise UnknownTaskError(f"That split has {len(entries)} tasks, so it has no index {index}.")
        return entries[index]

    def describe(self, split: str, index: int) -> dict[str, Any]:
        suite, task = self.choose(None, split, index, None)
        return {
            "id": suite.task_id(task),
            "split": split,
            "index": index,
            **prompt_fields(task.messages),
            "tools": tool_list(suite, task),
            KEY: _facts(suite, task).model_dump(mode="json"),
        }


def prompt_fields(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """A prompt as other OpenEnv servers give theirs."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    return {"prompt": messages[-1]["content"], "system_prompt": "\n\n".join(system) or None}


def tool_list(suite: Suite, task: Task) -> list[dict[str, Any]]:
    """The task's toolset. `end_turn` is always there: it is how another client gets the score of an open episode."""
    toolset = suite.toolset(task)
    tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in toolset.values()]
    return tools if END_TURN in toolset else [*tools, _END_TURN]


def _facts(suite: Suite, task: Task) -> TaskFacts:
    toolset = suite.toolset(task)
    timeouts = {
        name: timeout
        for name, tool in toolset.items()
        if (tool.timeout or issubclass(DeadlineError, tool.mistakes))
        and (timeout := tool.timeout or suite.settings.tool_timeout)
    }
    return TaskFacts(
        prompt=task.prompt,
        turns=task.turns,
        max_calls=task.max_calls,
        observes=suite.backend.observes(task),
        needs_reply=suite.backend.needs_reply(task),
        has_own_end=suite.backend.has_own_end(task),
        defines_solved=suite.backend.defines_solved(task),
        timeouts=timeouts,
    )
