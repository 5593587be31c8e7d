"""Respells a tool's schema so that every chat template can show it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from agentenv_trl.core.content import defuse
from agentenv_trl.core.signatures import invalid_arguments, is_reserved, map_texts, tidy_schema
from agentenv_trl.core.tools import END_TURN, Tool, Toolset


@dataclass(frozen=True, eq=False)
class ShownTool(Tool):
    """A tool whose schema for chat templates is not simply made of its `parameters`."""

    shown: dict[str, Any] = field(default_factory=dict)

    @property
    def schema(self) -> dict[str, Any]:
        return self.shown


def for_templates(tool: Tool) -> Tool:
    """The same tool, with its types spelled as transformers spells them, which is all that some templates can read."""
    if isinstance(tool, ShownTool):
        return tool
    function = {**tool.schema["function"], "parameters": _with_plain_types(tool.parameters)}
    return ShownTool(**vars(tool), shown={**tool.schema, "function": function})


def _with_plain_types(schema: Any) -> Any:
    """Gemma 4's template and gpt-oss's read `type`, `nullable` and `enum`, but neither `anyOf` nor `const`."""
    if not isinstance(schema, dict):
        return schema
    node = _with_one_type(schema)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "items" in node:
        node["items"] = _with_plain_types(node["items"])
    # Gemma 4's template takes the keywords of an object that has no `properties` for its properties.
    if isinstance(properties := node.get("properties", {}), dict) and (properties or node.get("type") == "object"):
        node["properties"] = {name: _with_plain_types(item) for name, item in properties.items()}
    # gpt-oss's template raises an error unless the default of a choice is text.
    if node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str):
        node["description"] = f"{node.get('description', '')} (default: {json.dumps(node.pop('default'))})".lstrip()
    return node


def _with_one_type(schema: dict[str, Any]) -> dict[str, Any]:
    """`int | None` becomes a nullable integer. Any other union keeps its members, and gets the list of their types."""
    union = next((key for key in ("anyOf", "oneOf", "type") if isinstance(schema.get(key), list)), None)
    if union is None:
        return dict(schema)
    every = [{"type": member} if union == "type" else member for member in schema[union]]
    members = [member for member in every if member != {"type": "null"}]
    if not (members and all(isinstance(member, dict) for member in members)):
        return dict(schema)
    node = {key: value for key, value in schema.items() if key != union} | (
        {"nullable": True} if members != every else {}
    )
    if len(members) == 1:
        return _with_one_type(members[0] | node)
    types = [member.get("type") for member in members]
    if all(isinstance(kind, str) for kind in types):
        node = {"type": types[0] if len(set(types)) == 1 else list(dict.fromkeys(types)), **node}
    return node if union == "type" else {**node, union: members}


def difference(tools: Toolset, expected: Toolset) -> str:
    """How `tools` differ from `expected`, in words."""
    groups = {
        "extra": [name for name in tools if name not in expected],
        "missing": [name for name in expected if name not in tools],
        "changed": [name for name in tools if name in expected and tools[name].schema != expected[name].schema],
    }
    return "; ".join(f"{label}: {', '.join(names)}" for label, names in groups.items() if names)


# Patterns are left to the server, since one that backtracks would stop every game here.
_Validator = validators.extend(Draft202012Validator, {"pattern": lambda *_: None})  # type: ignore[no-untyped-call]


def defuse_schema(schema: dict[str, Any]) -> dict[str, Any]:
    defused: dict[str, Any] = map_texts(defuse, schema)
    return defused


def argument_parser(schema: dict[str, Any], guard: Callable[[Any], None]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A tool's `parse`, which calls `guard` and then checks the schema."""
    # The empty registry keeps a `$ref` from being fetched.
    validator = _Validator({key: value for key, value in schema.items() if key != "$schema"}, registry=Registry())

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        guard(arguments)
        try:
            errors = list(validator.iter_errors(arguments))
        except Exception:  # the server must enforce a schema that we cannot check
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


def tidied(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        return tidy_schema(schema)
    except (LookupError, AttributeError, RecursionError):  # references of a kind that pydantic does not write
        return schema
