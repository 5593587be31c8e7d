"""The parser of every command and recipe. It takes `--max-steps` and `--max_steps` alike."""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

from agentenv_trl.utils.keywords import did_you_mean, json_or_text

_LONG_FLAG = re.compile(r"^--[\w-]+(?==|$)")


class FlagParser(argparse.ArgumentParser):
    """A flag is shown with underscores, as in Python and in TRL. A flag that takes a list may be repeated."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.flags: list[str] = []
        keywords |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(*arguments, **keywords)

    def add_argument(self, *names: str, **keywords: Any) -> argparse.Action:
        if keywords.get("nargs") == "+":
            keywords["action"] = "extend"
        action = super().add_argument(*dict.fromkeys(map(_with_underscores, names)), **keywords)
        self.flags += action.option_strings
        return action

    def add_keywords(self, function: Callable[..., Any], /, **helps: str) -> None:
        """Add a flag for each keyword in `helps`. Its type and its default are those in the function's signature."""
        parameters = inspect.signature(function).parameters
        for name, text in helps.items():
            annotation, default = parameters[name].annotation, parameters[name].default
            if annotation is bool:
                flag, action = (f"--no_{name}", "store_false") if default else (f"--{name}", "store_true")
                self.add_argument(flag, dest=name, action=action, help=text)
            else:
                text += "" if default in (None, ()) else f" The default is {default}."
                self.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text, **_how_to_read(annotation))

    def parse(self, words: Sequence[str] | None = None) -> dict[str, Any]:
        """The values that `words` give, by name. Without `words`, it reads the command line."""
        values, unknown = self.parse_known_args(list(map(_with_underscores, sys.argv[1:] if words is None else words)))
        if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
            self.error(f"There is no flag {flag!r}.{did_you_mean(flag, self.flags)}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag. Put quotes round a value that has spaces.")
        return vars(values)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}\n")


def _with_underscores(word: str) -> str:
    return _LONG_FLAG.sub(lambda flag: "--" + flag[0][2:].replace("-", "_"), word)


def _how_to_read(annotation: Any) -> dict[str, Any]:
    """The keywords of `add_argument` for a parameter of this type. The function itself checks the value."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    if annotation in (int, float):
        return {"type": annotation, "metavar": "N"}
    if get_origin(annotation) is Mapping:
        return {"type": _json_object, "metavar": "JSON"}
    return {"action": "append"} if get_origin(annotation) is Collection else {}


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_or_text(text), dict):
        example = json.dumps({"enable_thinking": False})
        raise argparse.ArgumentTypeError(f"It takes a JSON object, such as '{example}', not {text!r}.")
    return value
