"""Shows a server's tool names and JSON Schemas to the model, and checks the model's arguments against them."""

import re
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from agentenv_trl.core.content import defuse
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.signatures import invalid_arguments, is_reserved, map_texts, tidy_schema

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
