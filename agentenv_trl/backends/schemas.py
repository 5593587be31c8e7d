"""Shows a server's JSON Schemas to the model, and checks the model's arguments against them."""

from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from agentenv_trl.core.content import defuse
from agentenv_trl.signatures import invalid_arguments, map_texts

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
