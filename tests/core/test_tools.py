import dataclasses
import json
from datetime import date
from fractions import Fraction
from functools import reduce
from pathlib import PurePosixPath
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field, ValidationError

from agentenv_trl import AgentEnv, SetupError, Task, World, tool
from tests.support.worlds import ONE_TASK, Counter, counter_tasks


class Slot(BaseModel):
    title: str
    power: Annotated[float, Field(ge=-1, le=1)] | None = None
    weight: float = 1


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclasses.dataclass
class Point:
    x: int


class Rich(World):
    @tool(name="close")
    def shut(self, json: Literal["a", "b"], _id: int = Field(3, ge=1), self_: str = "") -> dict:
        """Odd names."""
        return {"json": json, "id": _id}

    @tool
    async def plan(self, slots: list[Slot]) -> list:
        """Nested."""
        return slots

    @tool
    def grow(self, tree: Tree) -> int:
        """Recursive."""
        return len(tree.children)

    @tool
    def give(self, kind: str) -> object:
        """Results."""
        return {"array": np.arange(2), "point": Point(1), "none": None, "text": "é", "object": object()}[kind]

    def score(self, reply):
        return 0


@pytest.fixture
def play():
    with AgentEnv.local(Rich, ONE_TASK) as env:
        yield env.episode("only")


def parameters(play, name):
    return next(each["function"]["parameters"] for each in play.tools if each["function"]["name"] == name)


def test_schema_comes_from_hints_and_docstring():
    with AgentEnv.local(Counter, counter_tasks()) as env:
        assert env.episode("to-3").tools[0]["function"] == {
            "name": "add",
            "description": "Add to the counter.",
            "parameters": {
                "type": "object",
                "properties": {"amount": {"type": "integer", "description": "How much to add."}},
                "required": ["amount"],
            },
        }


def test_nested_models_are_inlined_and_keep_a_field_called_title(play):
    slot = parameters(play, "plan")["properties"]["slots"]["items"]
    assert slot["properties"]["title"] == {"type": "string"}
    assert "$ref" not in json.dumps(slot)
    result = play.call("plan", slots=[{"title": "noon", "power": "0.5"}])
    assert json.loads(result) == [{"title": "noon", "power": 0.5, "weight": 1}]
    assert "slots.0.power: Input should be less than or equal to 1" in play.call(
        "plan", slots=[{"title": "", "power": 2}]
    )


def test_recursive_schema_still_validates(play):
    validator = jsonschema.Draft202012Validator(parameters(play, "grow"))
    assert validator.is_valid({"tree": {"children": [{"children": [{}]}]}})
    assert not validator.is_valid({"tree": {"children": [{"children": [3]}]}})


def test_names_that_pydantic_or_world_reserve(play):
    assert play.call("close", json="a") == '{"json": "a", "id": 3}'
    assert "_id: Input should be greater" in play.call("close", json="a", _id=0)
    assert "self: Extra inputs" in play.call("close", json="a", self=1)


@pytest.mark.parametrize("weight", [float("nan"), float("inf"), "nan", "1e999"])
def test_a_number_that_is_not_finite_is_a_mistake(play, weight):
    assert "must be finite" in play.call("plan", slots=[{"title": "", "weight": weight}])
    assert play.result().reward == 0


@pytest.mark.parametrize(
    ("kind", "text"), [("array", "[0, 1]"), ("point", '{"x": 1}'), ("none", "null"), ("text", "é")]
)
def test_results_are_text_or_json(play, kind, text):
    assert play.call("give", kind=kind) == text


def outcome_of_returning(value):
    class Giver(World):
        @tool
        def give(self) -> object:
            return value

        def score(self, reply):
            return 0

    with AgentEnv.local(Giver, ONE_TASK) as env:
        (episode := env.episode("only")).call("give")
        return episode.result()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (dict(zip(*np.unique([1, 1, 6], return_counts=True), strict=True)), {"1": 2, "6": 1}),
        ([{np.True_: np.float32(0.5), np.float32(2): np.eye(1)}], [{"true": 0.5, "2.0": [[1]]}]),
        ({(0, 1): "wall", date(2024, 1, 2): None}, {"0,1": "wall", "2024-01-02": None}),
        ({np.int8(3)}, [3]),
        (Point(np.int64(1)), {"x": 1}),
        (
            {"keys": {"a": 1}.keys(), "range": range(2), "third": Fraction(1, 3)},
            {"keys": ["a"], "range": [0, 1], "third": "1/3"},
        ),
        (PurePosixPath("a/b"), "a/b"),
    ],
    ids=range(7),
)
def test_what_numpy_and_the_standard_library_return_is_shown_as_json(value, expected):
    outcome = outcome_of_returning(value)
    assert (outcome.reward, outcome.calls[0].mistake) == (0, False)
    assert json.loads(outcome.calls[0].result) == expected


@pytest.mark.parametrize(
    "value", [9**9999, b"\xff", reduce(lambda inner, _: [inner], range(100_000), [])], ids=range(3)
)
def test_a_result_that_is_too_large_or_too_deep_to_show_is_no_way_to_go_unscored(value):
    outcome = outcome_of_returning(value)
    assert outcome.reward == 0
    assert outcome.calls[0].result.startswith("Error: The result cannot be shown")


def test_a_result_that_json_cannot_hold_is_a_crash(play):
    play.call("give", kind="object")
    assert play.result().crash.cause == "TypeError"


def test_a_result_that_shows_a_bug_of_the_world_is_a_crash():
    circle = {}
    circle["self"] = circle
    assert all(outcome_of_returning(value).crash for value in (circle, ValueError("db down"), "".upper))


def test_an_override_is_still_the_tool():
    class Doubling(Counter):
        def add(self, amount: int) -> str:
            return super().add(2 * amount)

    with AgentEnv.local(Doubling, counter_tasks()) as env:
        assert env.episode("to-4").call("add", amount=1) == "count = 2"


def hinted(self, x: int): ...


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"act": tool(lambda self, x: x)}, "no type hint"),
        ({"act": tool(lambda self, **options: 1)}, "list each argument"),
        ({"act": tool(name="get_reward")(lambda self: 1)}, "reserved"),
        ({"act": tool(name="_hidden")(lambda self: 1)}, "reserved"),
        ({"finish": tool(name="finish")(lambda self: 1)}, "hides World.finish"),
        ({"a": tool(name="x")(lambda self: 1), "b": tool(name="x")(lambda self: 1)}, "two tools"),
        ({"score": World.score}, "has no score"),
        ({"score": lambda self: 1}, r"score\(self, reply\)"),
        ({"__init__": hinted}, "world_kwargs"),
    ],
)
def test_a_world_that_cannot_work_is_refused_at_once(members, message):
    with pytest.raises(SetupError, match=message):
        AgentEnv.local(type("Bad", (World,), {"score": lambda self, reply: 0, **members}), ONE_TASK)


def test_tasks_are_frozen_strict_and_seeded_by_id():
    task = Task(id="a", prompt="x")
    assert task.seed == Task(id="a", prompt="y").seed != Task(id="b", prompt="x").seed
    assert Task(id="a", prompt="x", seed=0).seed == 0
    with pytest.raises(ValidationError):
        task.id = "b"
    with pytest.raises(ValidationError, match="promt"):
        Task(id="a", prompt="x", promt="y")


def test_bad_set_ups_name_the_fix():
    with pytest.raises(TypeError, match="Did you mean 'tool_timeout'"):
        AgentEnv.local(Counter, counter_tasks(), tool_timout=1)
    with pytest.raises(SetupError, match="tool_timeout=-1"):
        AgentEnv.local(Counter, counter_tasks(), tool_timeout=-1)
    with pytest.raises(SetupError, match="to-3"):
        AgentEnv.local(Counter, counter_tasks() * 2)
    with pytest.raises(SetupError, match="no tasks"):
        AgentEnv.local(Counter)
    with AgentEnv.local(Counter, counter_tasks()) as env, pytest.raises(SetupError, match="splits are: train"):
        env.dataset_for("eval")
    with pytest.raises(SetupError, match="closed"):
        env.episode("to-3")


@pytest.mark.parametrize(
    "value", ["\ud83d", {"\ud83d": 1}, 10**400, json.loads("[" * 200 + "]" * 200)], ids=["text", "key", "huge", "deep"]
)
def test_arguments_that_would_break_a_tool_from_afar_are_mistakes(value):
    class Anything(World):
        @tool
        def take(self, value: object) -> str:
            return "taken"

        def score(self, reply):
            return 0

    with AgentEnv.local(Anything, ONE_TASK) as env:
        assert env.episode("only").call("take", value=value).startswith("Error: Invalid arguments")
