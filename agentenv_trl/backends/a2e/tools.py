"""The model's tools: actions that the user declares, and the tools that the host lists."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agentenv_trl.backends.a2e.protocol import Message, checked
from agentenv_trl.backends.a2e.sessions import HostSession
from agentenv_trl.backends.a2e.world import A2EOptions, HostWorld
from agentenv_trl.chat.schemas import argument_parser, as_parameters
from agentenv_trl.core.content import defuse
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import check_arguments, describe, is_reserved
from agentenv_trl.core.tools import END_TURN, Tool
from agentenv_trl.utils.keywords import did_you_mean

MAX_DEPTH = 32
"""A host never answers a request that is nested too deeply for it to write back."""
_JSON_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "object", "array")}
_JSON_TYPES |= {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}


class Parameter(BaseModel):
    name: str = ""
    type: str = ""
    description: str | None = None
    required: bool = False
    enum: list[Any] | None = None
    properties: "dict[str, Parameter] | None" = None


class Definition(BaseModel):
    name: str
    description: str | None = None
    input_parameters: list[Parameter] = []


class ToolList(BaseModel):
    tools: list[Definition]


async def list_tools(session: HostSession, wanted: bool | tuple[str, ...]) -> list[Definition]:
    """The host's tools that the option `host_tools` asks for."""
    if not wanted or (wanted is True and "tools" not in session.capabilities):
        return []
    if "tools" not in session.capabilities:
        raise SetupError("The A2E host lacks the capability `tools`. Give it a tool plugin, or drop `host_tools`.")
    listed = checked(ToolList, await session.request("tool/list/req", include_deferred=wanted is not True)).tools
    if wanted is True:
        return listed
    by_name = {definition.name: definition for definition in listed}
    for name in wanted:
        if name not in by_name:
            raise SetupError(f"`host_tools` names {name!r}, which the host does not list.{did_you_mean(name, by_name)}")
    return [by_name[name] for name in dict.fromkeys(wanted)]


def build_tools(options: A2EOptions, definitions: Sequence[Definition]) -> tuple[Tool, ...]:
    tools = [*map(_action_tool, options.actions), *map(_host_tool, definitions)]
    names = [tool.name for tool in tools]
    for name in names:
        if is_reserved(name) or name in (END_TURN, "") or names.count(name) > 1:
            raise SetupError(
                f"The tool name {name!r} is reserved or used twice. Rename the action, or leave the host's tool out "
                "with `host_tools=[...]`."
            )
    if not tools:
        raise SetupError("The model would have no tools: none come from the host. Declare some with `actions=[...]`.")
    return tuple(replace(tool, mistakes=(TimeoutError,) if "timeout" in options.mistakes else ()) for tool in tools)


def _action_tool(declared: Callable[..., Any]) -> Tool:
    name = getattr(declared, "__name__", "")
    if not name.isidentifier() or not inspect.isroutine(declared):
        raise SetupError(f"An action is a named function with type hints and a docstring, not {declared!r}.")

    async def act(world: HostWorld, /, **arguments: Any) -> str:
        if inspect.isawaitable(action := declared(**arguments)):
            action = await action
        if action is None:
            action = {"action_type": name, "payload": arguments}
        if not isinstance(action := _as_json(action), dict):
            raise SetupError(f"The action {name} must return a dict to send, or None; it returned {action!r:.80}.")
        check_arguments(action, MAX_DEPTH)
        return await world.play(partial(world.step, action))

    return replace(describe(declared, name, has_self=False), function=act)


def _as_json(value: Any) -> Any:
    try:
        return to_jsonable_python(value)
    except ValueError as error:
        raise SetupError(f"An action must return what JSON can hold: {error}") from None


def _host_tool(definition: Definition) -> Tool:
    schema = _object_schema({parameter.name: parameter for parameter in definition.input_parameters})
    parse = argument_parser({**schema, "additionalProperties": False}, partial(check_arguments, max_depth=MAX_DEPTH))

    async def use(world: HostWorld, /, **arguments: Any) -> str:
        return await world.play(partial(world.use_tool, definition.name, arguments))

    return Tool(definition.name, defuse(definition.description or ""), as_parameters(schema), use, parse)


def _object_schema(parameters: dict[str, Parameter]) -> Message:
    required = [name for name, parameter in parameters.items() if parameter.required]
    properties = {name: _schema(parameter) for name, parameter in parameters.items()}
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def _schema(parameter: Parameter) -> Message:
    kind = _JSON_TYPES.get(parameter.type)
    nested = parameter.properties if kind == "object" else None
    schema: Message = _object_schema(nested) if nested else {"type": kind}
    # The protocol lists choices as strings, whatever the type.
    choices = parameter.enum and [choice if kind in ("string", None) else _typed(choice) for choice in parameter.enum]
    if kind == "array" and choices:
        schema["items"], choices = {"enum": parameter.enum}, None
    extras = {"description": parameter.description, "enum": choices}
    return {key: value for key, value in (schema | extras).items() if value}


def _typed(choice: Any) -> Any:
    try:
        return json.loads(choice)
    except (TypeError, ValueError):
        return choice
