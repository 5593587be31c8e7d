"""The `agentenv-trl` command. Each command loads only what it needs, so that `--help` is quick.

A command takes the words that follow its name, and returns the exit code. Most of its flags are keywords of the
function that does the work, and that function's signature gives them their types and defaults.
"""

import importlib.metadata
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import agentenv_trl
from agentenv_trl.agent.backend import AGENT_BUDGET
from agentenv_trl.core.errors import SetupError, TeacherError, logger
from agentenv_trl.env import AgentEnv
from agentenv_trl.env.sources import SOURCE_HELP
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout.health import TooManyFaultsError
from agentenv_trl.utils.flags import FlagParser
from agentenv_trl.utils.keywords import did_you_mean, keywords_from_pairs

if TYPE_CHECKING:
    from agentenv_trl.inspect.checks import Finding

_PROGRAM = "agentenv-trl"
_BUDGET_HELP = "Tokens for a whole episode, results included."
_TEMPLATE_HELP = 'Such as {"enable_thinking": false}.'
_STYLES = {"passed": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def _train(words: list[str]) -> int:
    from agentenv_trl.env import demo
    from agentenv_trl.recipe import Run, SourceOptions, parse_command_line
    from agentenv_trl.worlds.wordle import reduced_tasks

    def is_wordle(given: Mapping[str, Any]) -> bool:
        return given.get("source") == "wordle" and not given.get("tasks")

    is_own_command = sys.argv[1:] == ["train", *words]  # A program that calls `main` must not be started again.
    options, config = parse_command_line(
        "train",
        SourceOptions,
        scratch=lambda given: demo.SETTINGS if is_wordle(given) else {},
        argv=words,
        prog=f"{_PROGRAM} train",
        on_every_card=is_own_command,
    )
    if not options.source:
        raise SetupError(f"Name what to train on, as in `{_PROGRAM} train wordle`.\n{SOURCE_HELP}")
    keywords: dict[str, Any] = {"tasks": options.tasks, "trace_dir": f"{config.output_dir}/traces"}
    # The tiny policy can learn only a reduced Wordle. Its expert often errs, so that GRPO has something to improve.
    if reduced := options.from_scratch and is_wordle(vars(options)):
        keywords |= {"tasks": reduced_tasks(), "world_kwargs": {"expert_lapses": 0.5}}
    with AgentEnv.open(options.source, **options.env_keywords(**keywords)) as env, Run(env, options, config) as run:
        run.all_steps(skip_checks=["splits"] if reduced else [])
    return 0


def _check(words: list[str]) -> int:
    parser = _source_parser("check")
    parser.add_keywords(
        agentenv_trl.check,
        model="Also check this model's template. No weights are loaded.",
        quick="Run only the checks that recipes run.",
        skip="Leave this check out. It can be repeated.",
        max_completion_length=_BUDGET_HELP,
        chat_template_kwargs=_TEMPLATE_HELP,
    )
    env, keywords = _open_source(**parser.parse(words))
    with env:
        findings = agentenv_trl.check(env, on_finding=partial(_show_finding, in_mix=len(env.suites) > 1), **keywords)
    statuses = [finding.status for finding in findings]
    print(", ".join(f"{statuses.count(status)} {status}" for status in _STYLES if status in statuses))
    return 0 if findings.ok else 1


def _show_finding(finding: "Finding", in_mix: bool) -> None:
    row = Table.grid()
    for width in (9, 13, None):
        row.add_column(width=width, overflow="fold")
    text = (f"{finding.world}: " if in_mix else "") + finding.cause + (f"\nFix: {finding.fix}" if finding.fix else "")
    row.add_row(Text(finding.status, _STYLES[finding.status]), Text(finding.name, "bold"), Text(printable(text)))
    if sys.stdout.isatty():
        Console().print(row)
    else:  # People search a log by line, so nothing is wrapped.
        print(f"{finding.status:9}{finding.name:13}" + printable(text).replace("\n", "\n" + " " * 22), flush=True)


def _play(words: list[str]) -> int:
    parser = _source_parser("play")
    parser.add_argument("--task", dest="task_id", help="By default, the first task.")
    parser.add_keywords(
        agentenv_trl.play,
        model="Show everything through this model's chat template.",
        chat_template_kwargs=_TEMPLATE_HELP,
    )
    env, keywords = _open_source(**parser.parse(words))
    with env:
        return 0 if agentenv_trl.play(env, **keywords).failure is None else 1


def _eval(words: list[str]) -> int:
    parser = _source_parser("eval")
    parser.add_keywords(
        agentenv_trl.evaluate,
        policy="Play by script: expert or random.",
        model="A model, an adapter or a run, which is played as it was trained. With --base_url, the served name.",
        base_url="An OpenAI-compatible server.",
        api_key="By default, OPENAI_API_KEY, but only for OpenAI, OPENAI_BASE_URL and this machine.",
        split="By default a held-out one, such as eval or test.",
        limit="Play only the first N tasks.",
        rollouts="Rollouts of each task.",
        output="A folder for traces and a report. An evaluation that it holds is resumed.",
        retry_unscored="On resuming, play another rollout for each unscored one.",
        allow_changes="Resume in spite of a change.",
        concurrency="Episodes at once, or a local model's batch size.",
        max_completion_length=f"{_BUDGET_HELP} By default the run's, else 4096, or {AGENT_BUDGET} for an agent.",
        max_tool_calling_iterations="Turns with calls. By default the run's, else no limit.",
        temperature="0 is greedy. By default the run's, else 1.",
        top_p="By default the run's, else 1, which is off.",
        top_k="By default the run's, else 0, which is off.",
        min_p="By default the run's, else 0, which is off.",
        repetition_penalty="By default the run's, else 1, which is off.",
        chat_template_kwargs=_TEMPLATE_HELP,
        stop_at_tool_call="Allow several calls in a turn. Training allows one.",
        seed="The seed for sampling.",
    )
    env, keywords = _open_source(**parser.parse(words))
    with env:
        result = agentenv_trl.evaluate(env, **keywords)
    print(result)
    if "output" in keywords:
        print(f"Report: {agentenv_trl.report(keywords['output'])}")
    if result.summary.reward is None:
        raise SetupError(f"No rollout was scored. Run `{_PROGRAM} check` on this source to see why.")
    return 0


def _compare(words: list[str]) -> int:
    parser = _parser("compare")
    parser.add_argument("a", metavar="A", help="A run's folder, or the --output of an evaluation.")
    parser.add_argument("b", metavar="B", nargs="?", help="Another. Without it, the run A before and after GRPO.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with every task that was won or lost.")
    given = parser.parse(words)
    result = agentenv_trl.compare(given["a"], given["b"])
    print(json.dumps(result.as_dict(), indent=2) if given["json"] else result)
    return 0


def _report(words: list[str]) -> int:
    parser = _parser("report")
    parser.add_argument("folder", metavar="DIR", help="A run's or an evaluation's folder.")
    parser.add_keywords(agentenv_trl.report, max_megabytes="Room for compressed transcripts.")
    print(agentenv_trl.report(**parser.parse(words)))
    return 0


def _export(words: list[str]) -> int:
    parser = _parser("export", usage="%(prog)s RUN --output FOLDER [flags]")
    parser.add_argument("run", metavar="RUN", help="A run's folder, or one of its checkpoints.")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="A folder that is new or empty.")
    parser.add_argument(
        "--dtype", help="bfloat16, float16 or float32. By default the run's, unless it rounds an adapter away."
    )
    parser.add_argument("--base", metavar="MODEL", help="Where an adapter's base model is, if it has moved.")
    parser.add_argument("--traces", metavar="DIR", help="Take the tools and the prompt from these, not the run's.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code that comes with the model.")
    parser.add_argument("--push", metavar="OWNER/NAME", help="Also send it to this private repository on the Hub.")
    parser.add_argument("--public", action="store_true", help="Let that repository be public.")
    given = parser.parse(words)
    from agentenv_trl.recipe import export_run  # This loads torch, which `--help` must not.

    export_run(**given)
    return 0


def _serve(words: list[str]) -> int:
    from agentenv_trl.serve import serve

    parser = _source_parser("serve")
    parser.add_keywords(
        serve,
        host="The address to listen on.",
        port="0 takes a free one.",
        token="Clients must give it. By default, AGENTENV_TOKEN.",
        max_sessions="Episodes at once.",
    )
    given: dict[str, Any] = {"token": os.environ.get("AGENTENV_TOKEN") or None} | parser.parse(words)
    if given.get("port", 0) not in range(65536):
        parser.error("--port takes a number from 0 to 65535.")
    env, keywords = _open_source(**given)
    with env:
        serve(env, **keywords)
    return 0


_COMMANDS: dict[str, tuple[Callable[[list[str]], int], str]] = {
    "train": (_train, "Evaluate, warm start, run GRPO and evaluate again."),
    "check": (_check, "Look for what would spoil a run. Exit with 1 if a check fails."),
    "play": (_play, "Play a task in the terminal, and see what the model would."),
    "eval": (_eval, "Measure a model or a scripted policy, in the episodes of training."),
    "compare": (_compare, "Show how much better B is than A, on the tasks that both scored."),
    "report": (_report, "Write DIR/report.html from the traces below DIR, and print its path."),
    "export": (_export, "Write a run's model as one folder, and print the command that serves it."),
    "serve": (_serve, "Serve a world over the OpenEnv protocol."),
}


def _parser(command: str, **keywords: Any) -> FlagParser:
    return FlagParser(f"{_PROGRAM} {command}", description=_COMMANDS[command][1], **keywords)


def _source_parser(command: str) -> FlagParser:
    parser = _parser(command, usage="%(prog)s SOURCE [flags]", epilog=SOURCE_HELP)
    parser.add_argument("source", metavar="SOURCE", help="See below.")
    tasks, option = "Tasks in place of the source's own.", "A keyword for AgentEnv, such as tool_timeout=5."
    parser.add_argument("--tasks", action="append", type=Path, metavar="FILE", help=f"{tasks} It can be repeated.")
    parser.add_argument("-o", "--option", action="append", metavar="NAME=VALUE", help=f"{option} It can be repeated.")
    return parser


def _open_source(
    source: str, tasks: list[Path] | None, option: list[str] | None, **others: Any
) -> tuple[AgentEnv, dict[str, Any]]:
    """The environment that the flags of `_source_parser` name, and the values of the command's own flags."""
    return AgentEnv.open(source, **{"tasks": tasks} | keywords_from_pairs(option)), others


def _run(words: list[str]) -> int:
    commands = "".join(f"  {name:<10}{summary}\n" for name, (_, summary) in _COMMANDS.items())
    parser = FlagParser(
        _PROGRAM, usage="%(prog)s COMMAND [flags]", epilog=f"COMMAND is one of:\n{commands}\n{SOURCE_HELP}"
    )
    parser.add_argument("--version", action="store_true", help="Show the version and exit.")
    command, *rest = words or ["--help"]
    if command in _COMMANDS:
        return _COMMANDS[command][0](rest)
    if not (command.startswith("-") and parser.parse([command])["version"]):
        parser.error(f"There is no command {command!r}.{did_you_mean(command, _COMMANDS)}")
    print(_PROGRAM, importlib.metadata.version("agentenv-trl"))
    return 0


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An error is one message and exit code 1, unless AGENTENV_TRACEBACK is set."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())  # A fault's message may quote the model.
    logger.addHandler(handler)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_run(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:  # A run has already said what it saved.
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("AGENTENV_TRACEBACK"):
            raise
        print(f"Error: {printable(_explain(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)


def _explain(error: Exception) -> str:
    notes = getattr(error, "__notes__", [])
    if isinstance(error, SetupError | TeacherError | TooManyFaultsError | OSError):
        return "\n".join([str(error).partition("\nTraceback (most recent call last)")[0], *notes])
    return "\n".join([f"{type(error).__name__}: {error}", *notes, "Set AGENTENV_TRACEBACK=1 to see where."])
