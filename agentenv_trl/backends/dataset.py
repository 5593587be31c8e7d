"""Worlds made of a table's rows, plain functions as tools, and reward functions."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.core import runtime
from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import CrashError, SetupError, ToolError
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.score import NO_SCORE, Score, checked_score
from agentenv_trl.core.signatures import MARK, accepts, describe, is_reserved
from agentenv_trl.core.task import Message, Task
from agentenv_trl.core.tools import END_TURN, Tool
from agentenv_trl.core.world import Call, World
from agentenv_trl.data.references import find_function
from agentenv_trl.kit.graders import grader
from agentenv_trl.kit.user import SimulatedUser

Function = Callable[..., Any]
Rewards = str | Function | Sequence[str | Function] | Mapping[str | Function, float] | None

_TRAINERS_OWN = {"completion_ids", "trainer_state", "environments", "log_extra", "log_metric"}


class Reward(NamedTuple):
    name: str
    function: Function
    weight: float
    takes_batches: bool
    """Whether it has TRL's signature."""


class Questions(World):
    needs_reply = True

    def __init__(self, rewards: Sequence[Reward], user: SimulatedUser | None, has_judge: bool) -> None:
        self._rewards, self._user, self._has_judge = rewards, user, has_judge
        self._said: list[tuple[int, Message]] = []
        """The plain messages so far, each with the number of calls that came before it."""

    def score(self, reply: str) -> Any:
        """A function gives `None` where it has no reward. The first one says whether the task was solved."""
        if not self._rewards:
            return NO_SCORE
        values = [(reward, self._apply(reward, reply)) for reward in self._rewards]
        scores = [(reward, checked_score(value)) for reward, value in values if value is not None]
        if not (scores or self._has_judge):
            raise CrashError("every reward function gave None. Return a number for every reply", "no_reward")
        self._context.incomplete = len(scores) < len(values)
        metrics = {reward.name: score.reward for reward, score in scores} if len(self._rewards) > 1 else {}
        return Score(
            sum(reward.weight * score.reward for reward, score in scores),
            values[0][1] is not None and scores[0][1].solved,
            metrics | {name: value for _, score in scores for name, value in score.metrics.items()},
            "\n".join(score.reason for _, score in scores if score.reason),
        )

    def _apply(self, reward: Reward, reply: str) -> Any:
        row = self.task.config
        if not reward.takes_batches:
            return _result(reward.function(reply, row))
        columns = {**row, "prompts": self.task.messages, "completions": self._completion(reply)}
        keywords = {name: [value] for name, value in columns.items()}
        parameters = inspect.signature(reward.function).parameters.values()
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            keywords = {each.name: keywords[each.name] for each in parameters if each.name in keywords}
        rewards = _result(reward.function(**keywords))
        if not hasattr(rewards, "__len__") or len(rewards) != 1:
            raise SetupError(f"{reward.name} must return a list with a reward for each completion: {rewards!r:.60}")
        return rewards[0]

    def _completion(self, reply: str) -> Messages:
        """It always ends in the reply, even an empty one, since reward functions read the last message."""
        calls = [(place, call) for place, call in enumerate(self.calls) if call.name != END_TURN]
        # The sort is stable, so a message that followed n calls stays ahead of the call with the index n.
        events: list[tuple[int, Call | Message]] = [*self._said, *calls]
        history = [event for _, event in sorted(events, key=lambda each: each[0])]
        history.append(Message(role="assistant", content=reply))
        return Outcome(self.task, Ending.REPLY, None, history=tuple(history)).completion


class Conversations(Questions):
    async def reset(self, task: Task) -> None:
        assert self._user is not None
        self._conversation = self._user.start(task)
        self._reply_before_leaving = ""

    def score(self, reply: str) -> Any:
        """A user may leave with "Thanks" or with "Go ahead", so the answer is in either of the last two replies."""
        return super().score("\n\n".join(filter(None, (self._reply_before_leaving, reply))))

    async def on_reply(self, reply: str) -> str | None:
        if (prompt := await self._conversation.answer(reply)) is not None:
            turns = Message(role="assistant", content=reply), Message(role="user", content=prompt)
            self._said += [(len(self.calls), message) for message in turns]
            self._reply_before_leaving = reply if self._conversation.has_left else ""
        return prompt


def _result(value: Any) -> Any:
    return runtime.run(value) if inspect.iscoroutine(value) else value


class DatasetBackend(ClassBackend):
    def __init__(
        self,
        name: str,
        functions: Sequence[Function],
        rewards: Sequence[Reward],
        user: SimulatedUser | None,
        has_judge: bool,
    ) -> None:
        keywords = {"rewards": rewards, "user": user, "has_judge": has_judge}
        super().__init__(Questions if user is None else Conversations, keywords)
        self.name, self._functions = name, functions
        self._tools = tuple(map(_as_tool, functions))
        if len({tool.name for tool in self._tools}) < len(self._tools):
            raise SetupError("Two of the `tools` have the same name. Rename one, with @tool(name=...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self._functions, *self.world_kwargs.values())

    def problem(self, task: Task) -> Task:
        """A row's seed comes from its place in the table, and only a simulated user reads it."""
        return task.model_copy(update={"seed": 0}) if self.world_kwargs["user"] is None else task

    def definition(self) -> dict[str, Any]:
        return {"rewards": self.world_kwargs["rewards"], "user": self.world_kwargs["user"], "tools": self._functions}


def functions_named(given: Iterable[str | Function] | str | Function, what: str) -> list[Function]:
    """A command line names a function as `file.py:function`."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    functions: list[Any] = [find_function(each) if isinstance(each, str) else each for each in items]
    for each in functions:
        if not callable(each):
            hint = " A judge goes in `judge=`." if hasattr(each, "rubric") else ""
            raise SetupError(f"`{what}` takes functions, not {each!r:.60}.{hint}")
    return functions


def checked_rewards(given: Rewards) -> list[Reward]:
    listed: Any = [] if given is None else given if isinstance(given, list | tuple | Mapping) else [given]
    rewards: list[Reward] = []
    for each in listed:
        weight = given[each] if isinstance(given, Mapping) else 1.0
        (function,) = [grader(each)] if is_grader(each) else functions_named([each], "reward")
        name = each if is_grader(each) else _name_of(function)
        if not isinstance(weight, int | float):
            raise SetupError(f"The weight of {name} must be a number, not {weight!r}.")
        name += f"_{len(rewards)}" if any(other.name == name for other in rewards) else ""
        rewards.append(Reward(name, function, weight, _takes_batches(function, name)))
    return rewards


def is_grader(reward: object) -> bool:
    return isinstance(reward, str) and ":" not in reward


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _takes_batches(function: Function, name: str) -> bool:
    parameters = inspect.signature(function).parameters
    if needed := [each for each in parameters.values() if each.name in _TRAINERS_OWN and each.default is each.empty]:
        raise SetupError(f"{name} takes `{needed[0].name}`, which only a trainer has. Pass it in `reward_funcs`.")
    if parameters.keys() & {"completions", "prompts"}:
        return True
    if not accepts(function, ["reply", "row"], {}):
        raise SetupError(f"Define {name} as `{name}(reply, row)`, or as TRL does: `{name}(completions, **columns)`.")
    return False


def _as_tool(function: Function) -> Tool:
    """As in TRL, the model is shown what a plain function raises, since its arguments are the likeliest cause."""
    options = getattr(function, MARK, {"name": _name_of(function), "timeout": None, "mistakes": ()})
    if not (inspect.isfunction(function) or inspect.ismethod(function)) or not options["name"].isidentifier():
        raise SetupError(f"A tool is a `def` with a name, type hints and a docstring, not {function!r:.60}.")
    if is_reserved(options["name"]) or options["name"] == END_TURN:
        raise SetupError(f"The tool name {options['name']!r} is reserved. Choose another with @tool(name=...).")
    tool = describe(function, options["name"], options["timeout"], options["mistakes"] or (Exception,), has_self=False)

    def check_calls_left(world: World) -> None:
        if world.task.max_calls is not None and len(world.calls) >= world.task.max_calls - 1:
            raise ToolError("You have no calls left.")

    def call(world: World, /, **arguments: Any) -> Any:
        check_calls_left(world)
        return function(**arguments)

    async def call_async(world: World, /, **arguments: Any) -> Any:
        check_calls_left(world)
        return await function(**arguments)

    return replace(tool, function=call_async if inspect.iscoroutinefunction(function) else call)
