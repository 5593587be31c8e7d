"""Makes a `Tool` of a method. One pydantic model gives both its schema and the check of its arguments."""

import functools
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeVar, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from agentenv_trl.core.content import MAX_ARGUMENT_CHARS
from agentenv_trl.core.errors import SetupError, ToolError
from agentenv_trl.core.json_schema import tidy_schema
from agentenv_trl.core.tools import Mistakes, Tool

Method = TypeVar("Method", bound=Callable[..., Any])

MARK = "__agentenv_tool__"
MAX_DEPTH = 64
_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):[ \t]*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t]+.*)*)", re.MULTILINE)
_as_json = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str).encode
_SURROGATE = re.compile("[\ud800-\udfff]")


@overload
def tool(method: Method, /) -> Method: ...
@overload
def tool(
    *, name: str | None = None, timeout: float | None = None, mistakes: type[BaseException] | Mistakes = ()
) -> Callable[[Method], Method]: ...
def tool(
    method: Method | None = None,
    /,
    *,
    name: str | None = None,
    timeout: float | None = None,
    mistakes: type[BaseException] | Mistakes = (),
) -> Method | Callable[[Method], Method]:
    """Offer a world's method to the model. Its type hints give the schema, and its docstring the description.

    Args:
        name: What the model calls it; the method's name by default.
        timeout: Seconds allowed for one call, in place of the environment's `tool_timeout`.
        mistakes: Exception types that are the model's doing. `TimeoutError` includes a missed deadline.
    """
    types = (mistakes,) if isinstance(mistakes, type) else tuple(mistakes)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
        raise SetupError(f"`mistakes` takes exception types, such as (ValueError,), not {mistakes!r}.")
    if timeout is not None and not timeout > 0:
        raise SetupError(f"A tool's `timeout` must be a positive number of seconds, not {timeout!r}.")

    def mark(method: Method) -> Method:
        if not inspect.isfunction(method):
            raise SetupError(f"@tool goes on a plain method, not on {method!r}. To rename one, use @tool(name=...).")
        setattr(method, MARK, {"name": name or method.__name__, "timeout": timeout, "mistakes": types})
        return method

    return mark if method is None else mark(method)


def describe(
    method: Callable[..., Any], name: str, timeout: float | None = None, mistakes: Mistakes = (), has_self: bool = True
) -> Tool:
    """The tool for an unbound method or a plain function, from its hints and docstring."""
    description, argument_texts = _read_docstring(method)
    try:
        model = _arguments_model(method, has_self)
        parameters = _json_schema(model, argument_texts)
    except Exception as error:
        raise SetupError(f"Cannot build a schema for the tool {method.__qualname__}: {error}") from error
    keywords = {key: field.alias or key for key, field in model.model_fields.items()}
    parse = functools.partial(_parse_arguments, model, keywords)
    return Tool(name, description, parameters, method, parse, timeout, mistakes)


def marked_tools(cls: type) -> dict[str, Tool]:
    """A class's tools by attribute name. A method that overrides a tool is still that tool."""
    marks = {
        attribute: getattr(member, MARK)
        for base in reversed(cls.__mro__)
        for attribute, member in vars(base).items()
        if inspect.isfunction(member) and hasattr(member, MARK)
    }
    methods = {attribute: getattr(cls, attribute) for attribute in marks}
    return {name: describe(method, **marks[name]) for name, method in methods.items() if method is not None}


def accepts(function: Callable[..., Any], arguments: Iterable[Any], keywords: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def is_reserved(name: str) -> bool:
    """Whether TRL would hide a tool of this name, or take it for something else."""
    return name in ("reset", "get_reward") or name.startswith("_")


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and the text for each argument under a Google-style `Args:`."""
    description, *rest = _SECTION.split(inspect.getdoc(function) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    arguments = _ARGUMENT.findall(sections.get("Args") or sections.get("Arguments", ""))
    return description.strip(), {name: " ".join(text.split()) for _, name, text in arguments}


def _arguments_model(method: Callable[..., Any], has_self: bool) -> type[BaseModel]:
    hints = typing.get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(list(inspect.signature(method).parameters.values())[has_self:]):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter.name!r} cannot be passed by name; list each argument on its own")
        if parameter.name not in hints:
            raise TypeError(f"{parameter.name!r} has no type hint; add one, such as `{parameter.name}: str`")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Aliases let an argument be called `json`, `schema` or `_id`, which pydantic keeps for itself.
        fields[f"field_{index}"] = (Annotated[hints[parameter.name], Field(alias=parameter.name)], default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


def _json_schema(model: type[BaseModel], descriptions: dict[str, str]) -> dict[str, Any]:
    schema = model.model_json_schema()
    schema.pop("additionalProperties")
    tidy = tidy_schema(schema)
    for name, parameter in tidy["properties"].items():
        if name in descriptions:
            parameter["description"] = descriptions[name]
    return {"type": "object", **tidy}


def map_texts(function: Callable[[str], str], schema: Any) -> Any:
    """A copy in which every text, keys included, has passed through `function`."""
    if isinstance(schema, dict):
        return {map_texts(function, key): map_texts(function, value) for key, value in schema.items()}
    if isinstance(schema, list):
        return [map_texts(function, item) for item in schema]
    return function(schema) if isinstance(schema, str) else schema


def _parse_arguments(model: type[BaseModel], keywords: dict[str, str], arguments: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for the tool, or a `ToolError` that the model can act on."""
    check_size(arguments)
    try:
        parsed = model.model_validate(arguments)
    except ValidationError as error:
        raise invalid_arguments((problem["loc"], problem["msg"]) for problem in error.errors()) from None
    values = {keyword: getattr(parsed, field) for field, keyword in keywords.items()}
    check_values(values)
    return values


def invalid_arguments(problems: Iterable[tuple[Iterable[Any], Any]]) -> ToolError:
    lines = [": ".join(filter(None, (".".join(map(str, path)), f"{text!s:.1000}"))) for path, text in problems]
    return ToolError(f"Invalid arguments. {'; '.join(lines[:3])}.")


def check_size(arguments: Any, max_depth: int = MAX_DEPTH) -> None:
    """Refuse arguments that are too deep or too long for a server. Every backend starts with this check."""
    for _ in _leaves(arguments, max_depth):
        pass
    try:
        too_long = len(_as_json(arguments)) > MAX_ARGUMENT_CHARS
    except ValueError:  # Python does not write out a number with thousands of digits
        too_long = True
    if too_long:
        raise ToolError("Invalid arguments. They are too long.")


def check_values(arguments: Any) -> None:
    """Refuse values that could crash a tool, a score or a server. Sending one would get the model out of its score."""
    for value in _leaves(arguments, MAX_DEPTH):
        if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
            raise ToolError("Invalid arguments. Text must be valid Unicode.")
        if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
            raise ToolError("Invalid arguments. Numbers must be finite, and not too large for a float.")


def check_arguments(arguments: Any, max_depth: int = MAX_DEPTH) -> None:
    check_size(arguments, max_depth)
    check_values(arguments)


def _leaves(value: Any, max_depth: int) -> Iterator[Any]:
    if max_depth < 0:
        raise ToolError("Invalid arguments. They are nested too deeply.")
    if isinstance(value, BaseModel) or hasattr(value, "__dataclass_fields__"):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict | list | tuple | set | frozenset):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _leaves(item, max_depth - 1)
    else:
        yield value
