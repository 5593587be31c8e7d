"""Respells a tool's schema so that every chat template can show it."""

import json
from dataclasses import dataclass, field
from typing import Any

from agentenv_trl.core.tools import Tool, Toolset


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
