"""Respells a tool's schema so that every chat template can show it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from agentenv_trl.core.content import defuse
from agentenv_trl.core.json_schema import merged, properties_of, tidy_schema, upgraded_schema, without
from agentenv_trl.core.signatures import invalid_arguments, is_reserved, map_texts
from agentenv_trl.core.tools import END_TURN, Tool, Toolset

# A parser tries the types in their order, and would read 1 as true if `boolean` came before a number.
_TYPES = {str: "string", int: "integer", float: "number", dict: "object", list: "array", bool: "boolean"}
_ANY_TYPE = ["string", "object", "array"]
"""What an argument of any type is shown as. With a number among these, a parser would turn the text 007 into 7."""


@dataclass(frozen=True, eq=False)
class ShownTool(Tool):
    """A tool whose schema for chat templates is not simply made of its `parameters`."""

    shown: dict[str, Any] = field(default_factory=dict)

    @property
    def schema(self) -> dict[str, Any]:
        return self.shown


def as_parameters(schema: dict[str, Any]) -> dict[str, Any]:
    """A server's or an agent's schema, in the form that a world's own tools have."""
    parameters: dict[str, Any] = map_texts(defuse, {"type": "object", "properties": {}} | tidy_schema(schema))
    return parameters


def for_templates(tool: Tool) -> Tool:
    """The same tool, with its types spelled as transformers spells them, which is all that some templates can read."""
    if isinstance(tool, ShownTool):
        return tool
    return ShownTool(**vars(tool), shown=shown_schema(tool.name, tool.description, tool.parameters))


def shown_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool as the model is shown it, and as its calls are parsed."""
    plain = _with_plain_types(parameters, parameters.get("$defs", {}))
    return {"type": "function", "function": {"name": name, "description": description, "parameters": plain}}


def _with_plain_types(schema: Any, definitions: dict[str, Any], is_property: bool = False) -> dict[str, Any]:
    """Gemma 4's template and gpt-oss's read only `type`, `nullable`, `enum`, `items` and `properties`."""
    node = _with_one_union(schema)
    types = _types_of(node, definitions) or (_ANY_TYPE if is_property else [])
    if kinds := sorted(dict.fromkeys(kind for kind in types if kind != "null"), key=lambda kind: kind == "boolean"):
        kind = kinds[0] if len(kinds) == 1 else kinds
        node = node | {"type": kind} if "type" in node else {"type": kind} | node
        node |= {"nullable": True} if "null" in types else {}
    if choices := _choices_of(node):
        node = without(node, "const") | {"enum": choices}
    if (places := _listed(node, "prefixItems")) and not isinstance(node.get("items"), dict):
        node |= {"maxItems": len(places)} if node.get("items") is False else {}
        node["items"] = _outline(places, definitions)
    if isinstance(node.get("items"), dict):
        node["items"] = _with_plain_types(node["items"], definitions)
    elif "array" in types and "items" not in node:  # Providers refuse an array without this.
        node["items"] = {}
    variants = [properties_of(member) for member in _listed(node, "anyOf")]
    names = dict.fromkeys(name for variant in variants for name in variant)
    outlines = {name: _outline([each[name] for each in variants if name in each], definitions) for name in names}
    # Gemma 4's template takes the keywords of an object that has no `properties` for its properties.
    if (properties := outlines | properties_of(node)) or node.get("type") == "object":
        allowed = {name: each for name, each in properties.items() if each is not False}
        node["properties"] = {name: _with_plain_types(each, definitions, True) for name, each in allowed.items()}
    # gpt-oss's template raises an error unless the default of a choice is text.
    if node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str):
        node["description"] = f"{node.get('description', '')} (default: {json.dumps(node.pop('default'))})".lstrip()
    return node


def _with_one_union(schema: Any) -> dict[str, Any]:
    """`int | None` becomes a nullable integer. Any other union keeps its members, under `anyOf`."""
    node = dict(schema) if isinstance(schema, dict) else {}
    union = "anyOf" if "anyOf" in node else "oneOf"
    every = _listed(node, union)
    if not (members := [_with_one_union(each) for each in every if each not in (False, {"type": "null"})]):
        return node
    node = without(node, union) | ({"nullable": True} if {"type": "null"} in every else {})
    return dict(merged(members[0], node)) if len(members) == 1 else node | {"anyOf": members}


def _types_of(schema: Any, definitions: dict[str, Any]) -> list[str]:
    """The types that a schema states or implies. There are none if it takes any value."""
    node = _with_one_union(schema)
    stated = [kind for kind in _listed(node, "type") or [node.get("type")] if isinstance(kind, str)]
    if stated:
        types = stated
    elif (name := str(node.get("$ref")).removeprefix("#/$defs/")) in definitions:
        types = _types_of(definitions[name], without(definitions, name))
    elif values := [node["const"]] if "const" in node else _listed(node, "enum"):
        types = [_TYPES.get(type(value), "null") for value in values]
    elif (members := [_types_of(each, definitions) for each in _listed(node, "anyOf")]) and all(members):
        types = [kind for member in members for kind in member]
    else:
        types = ["object"] if "properties" in node else ["array"] if node.keys() & {"items", "prefixItems"} else []
    return types + ["null"] * bool(types and node.get("nullable"))


def _choices_of(schema: Any) -> list[Any]:
    """Null is left out, since gpt-oss's template would show it as the text "None"."""
    node = _with_one_union(schema)
    members = [_choices_of(each) for each in _listed(node, "anyOf")]
    of_members = [value for member in members for value in member] if all(members) else []
    values = [node["const"]] if "const" in node else _listed(node, "enum") or of_members
    return list({repr(value): value for value in values if value is not None}.values())


def _outline(members: list[Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """The types and the choices of a value that fits any of `members`. Their details are shown only once."""
    union = {"anyOf": members}
    outline = {"type": _types_of(union, definitions), "enum": _choices_of(union)}
    return {key: value for key, value in outline.items() if value}


def _listed(node: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := node.get(key), list) else []


def difference(tools: Toolset, expected: Toolset) -> str:
    """How `tools` differ from `expected`, in words."""
    groups = {
        "extra": [name for name in tools if name not in expected],
        "missing": [name for name in expected if name not in tools],
        "changed": [name for name in tools if name in expected and tools[name].schema != expected[name].schema],
    }
    return "; ".join(f"{label}: {', '.join(names)}" for label, names in groups.items() if names)


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, validators  # It is slow to import, and local worlds do without it.

    # Patterns are left to the server, since one that backtracks would stop every game here.
    return validators.extend(Draft202012Validator, {"pattern": lambda *_: None})  # type: ignore[no-untyped-call]


def argument_parser(schema: dict[str, Any], guard: Callable[[Any], None]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A tool's `parse`, which calls `guard` and then checks the schema."""
    from referencing import Registry

    # The empty registry keeps a `$ref` from being fetched.
    validator = _validator_class()(upgraded_schema(without(schema, "nullable")), registry=Registry())

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        guard(arguments)
        try:
            errors = list(validator.iter_errors(arguments))
        except Exception:  # The server must enforce a schema that we cannot check.
            return arguments
        if errors:
            raise invalid_arguments((error.absolute_path, error.message) for error in errors)
        return arguments

    return parse


def aliases(names: list[str]) -> dict[str, str]:
    """A name that TRL reserves, or that a model could not write in a call, gets one like `remote_reset`."""
    usable = {name: name for name in names if _is_usable(name)}
    for name in sorted(set(names) - set(usable)):
        alias = "remote_" + re.sub(r"[^\w.-]+", "_", name).strip("_")[:100]
        while alias in usable.values():
            alias += "_"
        usable[name] = alias
    return usable


def _is_usable(name: str) -> bool:
    return not is_reserved(name) and name != END_TURN and re.fullmatch(r"[\w.:/-]{1,128}", name) is not None
