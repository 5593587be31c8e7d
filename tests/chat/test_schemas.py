"""However a schema is spelled, the model sees its types, and a right call arrives with them and is accepted."""

import json
import random

import pytest

from agentenv_trl import ToolError
from agentenv_trl.chat.schemas import argument_parser, as_parameters, shown_schema
from agentenv_trl.core.content import assistant_message
from tests.agent.support import QUESTION, ask
from tests.agent.test_templates import played
from tests.chat.test_calls import every_template, renderer_for

INTEGER, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
POINT = {"type": "object", "properties": {"depth": INTEGER}, "required": ["depth"]}
NAMED = {"properties": {"label": TEXT}, "required": ["label"]}
DEFINITIONS = {
    "$defs": {"Count": INTEGER, "a/b c": INTEGER, "Point": POINT, "Anchored": INTEGER | {"$anchor": "count"}},
    "definitions": {"Tree": {"type": "object", "properties": {"next": {"$ref": "#/definitions/Tree"}, "n": INTEGER}}},
}
# Each has a schema, the type that the model is shown, a right value and a wrong one.
CASES = {
    "reference": ({"$ref": "#/$defs/Count"}, "integer", 3, "x"),
    "escaped": ({"$ref": "#/$defs/a~1b%20c"}, "integer", 3, "x"),
    "anchor": ({"$ref": "#count"}, "integer", 3, "x"),
    "pointer": ({"$ref": "#/$defs/Point/properties/depth"}, "integer", 3, "x"),
    "recursive": ({"$ref": "#/definitions/Tree"}, "object", {"next": {"next": {"n": 1}}}, {"next": {"next": 1}}),
    "root": ({"$ref": "#"}, "object", {"reference": 1}, {"reference": "x"}),
    "optional": ({"anyOf": [INTEGER, NULL], "default": None}, "integer", 3, "x"),
    "optional_reference": ({"oneOf": [NULL, {"$ref": "#/$defs/Point"}]}, "object", {"depth": 1}, {}),
    "wrapped": ({"allOf": [{"$ref": "#/$defs/Count"}], "description": "How many."}, "integer", 3, "x"),
    "inherited": ({"allOf": [{"$ref": "#/$defs/Point"}, NAMED]}, "object", {"depth": 1, "label": "a"}, {"label": "a"}),
    "conditions": (INTEGER | {"allOf": [{"not": {"const": 1}}, {"not": {"const": 2}}]}, "integer", 3, 1),
    "type_list": ({"type": ["null", "integer"]}, "integer", 3, "x"),
    "flag_or_number": ({"type": ["boolean", "integer"]}, ["integer", "boolean"], 1, "x"),
    "openapi": (INTEGER | {"nullable": True}, "integer", None, "x"),
    "openapi_choice": (TEXT | {"enum": ["up"], "nullable": True}, "string", None, "down"),
    "choices": ({"enum": [1, 2, None], "default": 1}, "integer", 2, 3),
    "labelled": ({"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}]}, "integer", 2, 3),
    "draft4": ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, "number", 0.5, 0),
    "draft4_off": ({"type": "number", "maximum": 5, "exclusiveMaximum": False}, "number", 5, 6),
    "draft3": ({"properties": {"depth": POINT | {"required": True}}}, "object", {"depth": {"depth": 1}}, {}),
    "pair": ({"type": "array", "items": [INTEGER, TEXT], "additionalItems": False}, "array", [1, "a"], [1, "a", 2]),
    "variants": ({"oneOf": [POINT, NAMED | {"type": "object"}]}, "object", {"label": "a"}, {}),
}
SCHEMA = {"properties": {name: case[0] for name, case in CASES.items()} | {"free": True, "never": False}} | DEFINITIONS
RIGHT = {name: case[2] for name, case in CASES.items()} | {"free": [1, 2]}


def shown(schema):
    return shown_schema("f", "Do it.", as_parameters(schema))


def properties(schema):
    return shown(schema)["function"]["parameters"]["properties"]


def parser(schema):
    return argument_parser(schema, lambda arguments: None)


@pytest.mark.parametrize("name", CASES)
def test_a_right_value_is_accepted_and_a_wrong_one_is_not(name):
    _, kind, right, wrong = CASES[name]
    assert properties(SCHEMA)[name]["type"] == kind
    assert parser(SCHEMA)({name: right}) == {name: right}
    with pytest.raises(ToolError):
        parser(SCHEMA)({name: wrong})


@every_template
def test_every_template_shows_the_types_and_a_right_call_arrives_with_them(name):
    renderer, tools = renderer_for(name), [shown(SCHEMA)]
    prompt = renderer.prompt_ids(QUESTION, tools)
    text = renderer.turns.decode(prompt)
    assert 'type:<|"|><|"|>' not in text and "?: any" not in text and '"None"' not in text
    for key, value in RIGHT.items():
        turn = renderer.turn_ids(assistant_message(calls=[("f", {key: value})]))
        written = renderer.turns.decode(turn)
        if isinstance(value, dict | list) and "'" in written and name.startswith(("qwen3_coder_v2", "lfm2")):
            continue  # These templates write such a value as Python does, which `check` reports.
        if name.startswith("gemma4"):  # Its older templates write null as Python does.
            turn = renderer.encode(written.replace("None", "null"))
        (call,) = renderer.parse(turn, prompt, tools)["tool_calls"]
        assert repr(call["function"]["arguments"]) == repr({key: value}), written


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gptoss", "gemma4_v7"])
def test_an_agents_schema_is_read_as_a_servers_is(name):
    arguments = {"optional": 3, "reference": 3}

    def run(task, endpoint):
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        (call,) = ask(endpoint, tools=tools).choices[0].message.tool_calls
        return json.loads(call.function.arguments) == arguments

    renderer = renderer_for(name)
    game, (prompt,) = played(renderer, run, [renderer.turn_ids(assistant_message(calls=[("f", arguments)]))])
    assert game.outcome.reward == 1
    assert prompt == renderer.prompt_ids(QUESTION, [shown_schema("f", "", as_parameters(SCHEMA))])


def test_the_arguments_may_be_a_reference_or_a_union():
    assert properties({"$ref": "#/definitions/Point", "definitions": {"Point": POINT}}) == {"depth": INTEGER}
    moves = [{"properties": {"kind": {"const": kind}, kind: INTEGER}} for kind in ("up", "down")]
    assert properties({"oneOf": moves}) == {"kind": TEXT | {"enum": ["up", "down"]}, "up": INTEGER, "down": INTEGER}


def test_an_argument_of_any_type_keeps_its_text():
    renderer, tools = renderer_for("qwen3_5_nothink"), [shown(SCHEMA)]
    turn = renderer.turn_ids(assistant_message(calls=[("f", {"free": "007"})]))
    (call,) = renderer.parse(turn, renderer.prompt_ids(QUESTION, tools), tools)["tool_calls"]
    assert call["function"]["arguments"] == {"free": "007"}


def test_every_member_of_an_all_of_holds():
    both = {"allOf": [INTEGER | {"maximum": 5}, {"type": "number", "maximum": 100}]}
    with pytest.raises(ToolError):
        parser({"properties": {"n": both}})({"n": 50})
    base = {"properties": {"kind": {"enum": ["cat", "dog"]}}}
    pets = {"oneOf": [{"allOf": [{"properties": {"kind": {"const": kind}}}, base]} for kind in ("cat", "dog")]}
    assert parser(pets)({"kind": "cat"}) == {"kind": "cat"}


def test_a_property_that_takes_no_value_is_not_shown():
    assert "never" not in properties(SCHEMA)


def test_a_property_may_have_the_name_of_a_keyword():
    named = dict.fromkeys(("title", "definitions", "$ref", "required", "items", "allOf", "nullable"), INTEGER)
    assert properties({"properties": named}) == named


def test_definitions_that_all_name_one_another_stay_small_and_keep_their_types():
    every = {f"p{n}": {"$ref": f"#/$defs/D{n}"} for n in range(12)}
    schema = {"properties": every, "$defs": {f"D{n}": {"type": "object", "properties": every} for n in range(12)}}
    assert len(json.dumps(shown(schema))) < 30_000
    assert {each["type"] for each in properties(schema).values()} == {"object"}


def test_a_schema_that_is_not_valid_stops_nothing():
    rng = random.Random(0)
    keys = ["$ref", "$defs", "allOf", "anyOf", "oneOf", "type", "enum", "const", "items", "prefixItems", "properties"]
    keys += ["required", "nullable", "default", "exclusiveMinimum", "a"]

    def value(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([True, False, None, 1, "#", "#/$defs/a", "#/properties", "object", "null", [], {}])
        if rng.random() < 0.3:
            return [value(depth - 1) for _ in range(2)]
        return {key: value(depth - 1) for key in rng.sample(keys, 3)}

    for _ in range(1000):
        schema = {key: value(3) for key in rng.sample(keys, 4)}
        json.dumps(shown(schema))
        parser(schema)
