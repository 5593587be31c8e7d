"""A run's settings from flags and from a `--config` file."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from trl import GRPOConfig, TrlParser

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.recipe.options import Options, SourceOptions, settle

AnyOptions = TypeVar("AnyOptions", bound=Options)

_EPILOG = """
Every flag of TRL's GRPOConfig works too, such as --max_steps and --report_to;
--help-all lists them. --config FILE takes any of these settings as YAML."""


class _Parser(TrlParser):  # type: ignore[misc]
    """A flag that takes a list may be repeated. TRL's parser would keep only the last."""

    def add_argument(self, *names: str, **keywords: Any) -> Any:
        if keywords.get("nargs") == "+":
            keywords["action"] = "extend"
        return super().add_argument(*names, **keywords)


def parse_command_line(
    name: str,
    options_type: type[AnyOptions],
    *,
    scratch: Mapping[str, Any] | None = None,
    pretrained: Mapping[str, Any] | None = None,
    argv: Sequence[str] | None = None,
    prog: str | None = None,
    model: str = "",
) -> tuple[AnyOptions, GRPOConfig]:
    """Flags and `--config FILE`. `scratch` and `pretrained` are the recipe's defaults for either kind of model.

    `model` is the recipe's default model, in place of the one that suits the hardware.
    """
    parser = _Parser((options_type, GRPOConfig), prog=prog, add_help=False, allow_abbrev=False)
    known = [each.name for kind in (options_type, GRPOConfig) for each in dataclasses.fields(kind) if each.init]
    if "source" in known:
        parser.add_argument("source", nargs="?")
    parser.usage = "%(prog)s SOURCE [flags]" if "source" in known else "%(prog)s [flags]"
    ours, words = _own_parser(parser.prog, issubclass(options_type, SourceOptions)).parse_known_args(argv)
    if ours.help or ours.help_all:
        print(parser.format_help() if ours.help_all else _short_help(parser.format_usage(), options_type))
        parser.exit()
    # Without defaults, the parser gives only what the user typed.
    parser.set_defaults_with_config(**dict.fromkeys(known, argparse.SUPPRESS))
    try:
        flags, unknown = parser.parse_known_args(words)
        for word in unknown:
            raise SetupError(f"There is no flag {word!r}.{did_you_mean(word, [f'--{name}' for name in known])}")
        from_file: dict[str, Any] = {}
        for path in ours.config or ():
            from_file |= _read_config(path, known)
        # YAML reads 1e-5 as text, and the parser converts a default that is text as it would a flag.
        parser.set_defaults_with_config(**from_file)
        given = vars(parser.parse_args([])) | vars(flags)
        if ours.option:
            given["option"] = [*(given.get("option") or ()), *ours.option]
        for flag in ("tasks", "report_to"):
            if values := getattr(ours, flag, None):
                given[flag] = values if len(values) > 1 else values[0]
        given["model_name_or_path"] = given.get("model_name_or_path") or model
        return settle(name, options_type, given, scratch or {}, pretrained or {})
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _own_parser(prog: str, has_tasks: bool) -> argparse.ArgumentParser:
    """The flags that TRL's parser would read in another way."""
    parser = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append")
    parser.add_argument("--report_to", "--report-to", action="append")
    if has_tasks:
        parser.add_argument("--tasks", action="append")
    parser.add_argument("--option", "-o", action="append")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--help-all", action="store_true")
    return parser


def _short_help(usage: str, options_type: type[Options]) -> str:
    fields = sorted((each for each in dataclasses.fields(options_type) if each.init), key=lambda f: f.name != "source")
    flags = {each.metadata.get("aliases", [f"--{each.name}"])[0]: each.metadata.get("help", "") for each in fields}
    lines = [f"  {'SOURCE' if flag == '--source' else flag:<28}{text}" for flag, text in flags.items()]
    return "\n".join([usage, *lines, _EPILOG])


def _read_config(path: str, known: Sequence[str]) -> dict[str, Any]:
    try:
        values = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"--config needs a YAML file in UTF-8 or UTF-16, and {path!r} is not one: {error}") from None
    if not isinstance(values, dict) or not isinstance(values.get("env", {}), dict):
        raise SetupError(f"{path} must hold settings, one to a line, such as `max_steps: 100`.")
    os.environ.update({name: str(value) for name, value in values.pop("env", {}).items()})
    values = {"model_name_or_path" if key == "model" else key: value for key, value in values.items()}
    for key in values.keys() - set(known):
        raise SetupError(f"{path}: there is no setting {key!r}.{did_you_mean(str(key), known)}")
    if not isinstance(values.get("option", []), list):
        raise SetupError(f"{path}: `option` is a list, such as `option: [tool_timeout=5]`.")
    return values
