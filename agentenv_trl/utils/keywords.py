"""A caller's keywords become a pydantic model, or an error that names the keyword and the fix."""

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agentenv_trl.core.errors import SetupError

Model = TypeVar("Model", bound=BaseModel)


def keywords_from_pairs(pairs: Iterable[str] | None) -> dict[str, Any]:
    """What `-o NAME=VALUE` gave. A value is JSON if it can be, and else text."""
    keywords: dict[str, Any] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs or ()):
        if not equals:
            raise SetupError(f"--option takes NAME=VALUE, such as tool_timeout=5; {name!r} has no value.")
        keywords[name] = value if name == "token" else json_or_text(value)
    return keywords


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def checked_keywords(
    model: type[Model],
    keywords: Mapping[str, Any],
    *,
    unknown: str,
    wrong: str,
    also_known: Iterable[str] = (),
    unknown_error: type[Exception] = TypeError,
) -> Model:
    """`unknown` is a template of `name`, and `wrong` of `name`, `why` and `value`: omit one that may be a secret."""
    for name in keywords:
        if name not in model.model_fields:
            raise unknown_error(unknown.format(name=name) + did_you_mean(name, [*model.model_fields, *also_known]))
    try:
        return model(**keywords)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(wrong.format(name=problem["loc"][0], value=problem["input"], why=problem["msg"])) from None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest of `known`."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
