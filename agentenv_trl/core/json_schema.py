"""Puts a JSON Schema of any dialect into one form: draft 2020-12, with its references written out."""

import re
from functools import reduce
from typing import Any
from urllib.parse import unquote

_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_SUBSCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
)
_DROPPED = ("title", "discriminator", "$schema", "$id", "$anchor", "$defs", "definitions")
_CONDITIONS = {"if", "not", "anyOf", "oneOf", "$ref"}
# Definitions that name one another can multiply without bound when they are written out.
_MAX_INLINED, _MAX_NESTED = 500, 16


def tidy_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema as a model is shown it, with no titles, and with its references and each `allOf` written out.

    Titles only cost tokens, and neither templates nor response parsers follow a reference.
    A recursive reference stays, and points into `$defs`. Whatever is no valid schema is left as it is.
    """
    kept: list[str] = []
    inlined = 0

    def visit(node: Any, inside: tuple[str, ...]) -> Any:
        nonlocal inlined
        if isinstance(node, list):
            return [visit(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: child(key, value, inside) for key, value in without(_upgraded(node), *_DROPPED).items()}
        if (target := _target(schema, reference := node.get("$ref"))) is not None:
            if reference in (*inside, *kept) or inlined >= _MAX_INLINED or len(inside) >= _MAX_NESTED:
                node["$ref"] = f"#/$defs/{_name(reference)}"
                kept.extend({reference} - set(kept))
            else:
                inlined += 1
                node = merged(visit(target, (*inside, reference)), without(node, "$ref"))
        return _with_null(_without_all_of(node))

    def child(key: str, value: Any, inside: tuple[str, ...]) -> Any:
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            return {name: visit(item, inside) for name, item in value.items()}
        return visit(value, inside) if key in _SUBSCHEMAS else value

    tidy: dict[str, Any] = visit(without(schema, "nullable"), ("#",))
    definitions = {_name(each): visit(_target(schema, each), (each,)) for each in kept}  # `kept` grows meanwhile.
    return {**tidy, "$defs": definitions} if definitions else tidy


def upgraded_schema(node: Any) -> Any:
    """The schema in draft 2020-12, for checking values. Unlike `tidy_schema`, this loses none of its conditions."""
    if isinstance(node, list):
        return list(map(upgraded_schema, node))
    if not isinstance(node, dict):
        return node
    node = without(_upgraded(node), "$schema")
    for key, value in node.items():
        if key in (*_SCHEMA_MAPS, "$defs", "definitions") and isinstance(value, dict):
            node[key] = {name: upgraded_schema(each) for name, each in value.items()}
        elif key in _SUBSCHEMAS:
            node[key] = upgraded_schema(value)
    return _with_null(node)


def without(node: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key not in keys}


def properties_of(node: Any) -> dict[str, Any]:
    return _map(node, "properties")


def _map(node: Any, key: str) -> dict[str, Any]:
    return node[key] if isinstance(node, dict) and isinstance(node.get(key), dict) else {}


def merged(first: Any, second: Any) -> Any:
    """One schema with the keywords and the properties of both. Where they differ, the second counts."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first if second is True else second
    both, ours, theirs = first | second, properties_of(first), properties_of(second)
    if ours:
        both["properties"] = ours | {name: merged(ours.get(name), each) for name, each in theirs.items()}
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        both["required"] = first["required"] + [name for name in second["required"] if name not in first["required"]]
    return both


def _target(root: dict[str, Any], reference: Any) -> dict[str, Any] | None:
    """What a reference points to in its own document. Another document is never fetched."""
    if not isinstance(reference, str):
        return None
    if reference.partition("/")[0] != "#":
        named = {**_map(root, "definitions"), **_map(root, "$defs"), "#": root}.values()
        schemas = (each for each in named if isinstance(each, dict))
        return next((each for each in schemas if reference in (each.get("$id"), f"#{each.get('$anchor')}")), None)
    target: Any = root
    try:
        for key in unquote(reference).split("/")[1:]:
            target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return {} if target is True else target if isinstance(target, dict) else None


def _name(reference: str) -> str:
    return re.sub(r"[^\w.-]", "_", re.sub(r"^#/?(\$defs/|definitions/)?", "", reference)) or "root"


def _upgraded(schema: dict[str, Any]) -> dict[str, Any]:
    """Drafts 3 to 7 spell exclusive bounds, tuples and required properties in other ways."""
    node = dict(schema)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if isinstance(node.get("required"), bool):
        del node["required"]
    flags = {name: each.get("required") for name, each in properties_of(node).items() if isinstance(each, dict)}
    marked = [name for name, flag in flags.items() if flag is True]
    return merged(node, {"required": marked}) if marked else node


def _without_all_of(node: dict[str, Any]) -> dict[str, Any]:
    """Of several members, those with a condition stay apart, since one would overwrite another's."""
    if not isinstance(members := node.get("allOf"), list):
        return node
    apart = [each for each in members if not isinstance(each, dict) or (len(members) > 1 and _CONDITIONS & each.keys())]
    own = without(node, "allOf") | ({"allOf": apart} if apart else {})
    return dict(reduce(merged, [*(each for each in members if each not in apart), own]))


def _with_null(node: dict[str, Any]) -> dict[str, Any]:
    """OpenAPI's `nullable` means nothing to a validator."""
    if node.get("nullable") is not True:
        return node
    notes: dict[str, Any] = {key: node[key] for key in ("default", "description") if key in node}
    return {"anyOf": [without(node, "nullable", *notes), {"type": "null"}], **notes}
