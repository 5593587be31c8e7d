"""A run's settings from flags and from a `--config` file."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from trl import GRPOConfig, TrlParser

from agentenv_trl.core.errors import SetupError
from agentenv_trl.env.sources import SOURCE_HELP
from agentenv_trl.recipe.cards import processes_wanted, start_again
from agentenv_trl.recipe.options import Options, Settings, settle
from agentenv_trl.utils.flags import FlagParser
from agentenv_trl.utils.keywords import did_you_mean

AnyOptions = TypeVar("AnyOptions", bound=Options)

_EPILOG = """
Every flag of TRL's GRPOConfig works too, such as --max_steps (or --max-steps);
--help-all lists all flags. --config FILE takes any of these settings as YAML."""
_ONLY_IN_LONG_HELP = ("lora_r", "warm_start_learning_rate", "vllm_fallback", "sampler", "fast_learning", "save_minutes")
# TRL's parser wants a value after a switch whose default is None, such as --bf16.
_SWITCHES = {f"--{each.name}" for each in dataclasses.fields(GRPOConfig) if each.type == bool | None}


class _RecipeParser(FlagParser, TrlParser):  # type: ignore[misc]
    """TRL's parser declares a flag for each field of the dataclasses that it is given."""

    def add_argument(self, *names: str, **keywords: Any) -> argparse.Action:
        # These flags take one value each time, so that SOURCE may follow them.
        if names[0] in ("--option", "--tasks", "--report_to"):
            keywords |= {"action": "append", "nargs": None}
        if names[0] in _SWITCHES:
            keywords |= {"nargs": "?", "const": True}
        return super().add_argument(*names, **keywords)


def parse_command_line(
    name: str,
    options_type: type[AnyOptions],
    *,
    scratch: Settings | Callable[[Settings], Settings] | None = None,
    pretrained: Settings | None = None,
    argv: Sequence[str] | None = None,
    prog: str | None = None,
    model: str = "",
    on_every_card: bool = False,
) -> tuple[AnyOptions, GRPOConfig]:
    """Flags and `--config FILE`. `scratch` and `pretrained` are the recipe's defaults for either kind of model.

    `scratch` may be a function of the settings that the user gave.
    `model` is the recipe's default model, in place of the one that suits the hardware. With `on_every_card`, a
    process that sees several GPUs runs its own command once for each, and then exits.
    """
    known = [each.name for kind in (options_type, GRPOConfig) for each in dataclasses.fields(kind) if each.init]
    parser = _parser(options_type, prog)
    # Without defaults, the parser gives only what the user typed.
    parser.set_defaults_with_config(**dict.fromkeys([*known, "config", "help", "help_all"], argparse.SUPPRESS))
    flags = parser.parse(argv)
    if flags.keys() & {"help", "help_all"}:
        print(parser.format_help() if "help_all" in flags else _short_help(parser.format_usage(), options_type))
        parser.exit()
    try:
        from_files: dict[str, Any] = {}
        for path in flags.pop("config", ()):
            from_files |= _read_config(path, known)
        # YAML reads 1e-5 as text, and the parser converts a default that is text as it would a flag.
        parser.set_defaults_with_config(**from_files)
        given = parser.parse([]) | flags
        if "option" in flags:
            given["option"] = [*from_files.get("option", ()), *flags["option"]]
        given |= {flag: flags[flag][0] for flag in ("tasks", "report_to") if len(flags.get(flag, ())) == 1}
        given["model_name_or_path"] = given.get("model_name_or_path") or model
        if on_every_card and (processes := processes_wanted(given)) > 1:
            parser.exit(start_again(processes, uses_server=given.get("vllm_mode") == "server"))
        return settle(
            name, options_type, given, scratch(given) if callable(scratch) else scratch or {}, pretrained or {}
        )
    except ValueError as error:
        parser.error(str(error))


def _parser(options_type: type[Options], prog: str | None) -> _RecipeParser:
    parser = _RecipeParser((options_type, GRPOConfig), prog=prog, usage="%(prog)s [flags]", add_help=False)
    if "--source" in parser.flags:
        parser.add_argument("source", nargs="?", metavar="SOURCE")
        parser.usage, parser.epilog = "%(prog)s SOURCE [flags]", SOURCE_HELP
    parser.add_argument("--config", action="append", metavar="FILE", help="Settings as YAML. Flags win over them.")
    parser.add_argument("--help", "-h", action="store_true", help="Show the recipe's own flags.")
    parser.add_argument("--help_all", action="store_true", help="Show every flag.")
    return parser


def _short_help(usage: str, options_type: type[Options]) -> str:
    fields = [each for each in dataclasses.fields(options_type) if each.init and each.name not in _ONLY_IN_LONG_HELP]
    fields.sort(key=lambda each: each.name != "source")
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
    values = {"model_name_or_path" if key == "model" else str(key).replace("-", "_"): it for key, it in values.items()}
    for key in values.keys() - set(known):
        raise SetupError(f"{path}: there is no setting {key!r}.{did_you_mean(key, known)}")
    if not isinstance(values.get("option", []), list):
        raise SetupError(f"{path}: `option` is a list, such as `option: [tool_timeout=5]`.")
    return values
