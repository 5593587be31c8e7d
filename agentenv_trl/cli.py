"""The `agentenv-trl` command. Each command loads only what it needs, so that `--help` is quick."""

import importlib.metadata
import json
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import agentenv_trl
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.keywords import json_or_text, keywords_from_pairs
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout.health import TooManyFaultsError

if TYPE_CHECKING:
    from agentenv_trl.inspect.checks import Finding

app = typer.Typer(
    help="Train on worlds; check, play, evaluate and serve them; and report on runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[str, Argument(help="A built-in's name, a bundle, file.py:name, a table, gymnasium:ID or a URL.")]
Tasks = Annotated[list[str] | None, Option(metavar="FILE", help="In place of the source's own. It can be repeated.")]
Options = Annotated[
    list[str] | None, Option("--option", "-o", metavar="NAME=VALUE", help="A keyword for AgentEnv: tool_timeout=5.")
]
TemplateKwargs = Annotated[str | None, Option(metavar="JSON", help='Such as {"enable_thinking": false}.')]
_BUDGET = "Tokens for a whole episode, results included."
_STYLES = {"passed": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False) -> None:
    if version:
        print(f"agentenv-trl {importlib.metadata.version('agentenv-trl')}")
        raise typer.Exit


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def train(context: typer.Context) -> None:
    """Evaluate, warm start, run GRPO and evaluate again."""
    from agentenv_trl.recipe import Run, SourceOptions, parse_command_line
    from agentenv_trl.worlds.wordle import reduced_tasks

    # TRL's parser reads the flags, since most of them are GRPOConfig's.
    options, config = parse_command_line("train", SourceOptions, argv=context.args, prog="agentenv-trl train")
    if not options.source:
        raise SetupError("Name what to train on, as in `agentenv-trl train wordle`. --help lists the kinds of source.")
    keywords: dict[str, Any] = {"tasks": options.tasks, "trace_dir": f"{config.output_dir}/traces"}
    # The tiny policy can learn only a reduced Wordle. Its teacher often errs, so that GRPO has something to improve.
    if reduced := options.from_scratch and options.source == "wordle" and not options.tasks:
        keywords |= {"tasks": reduced_tasks(), "world_kwargs": {"expert_lapses": 0.5}}
    with AgentEnv.open(options.source, **options.env_keywords(**keywords)) as env, Run(env, options, config) as run:
        run.all_steps(skip_checks=["splits"] if reduced else [])


@app.command()
def check(
    source: Source,
    model: Annotated[str | None, Option(help="Also check this model's template. No weights are loaded.")] = None,
    quick: Annotated[bool, Option("--quick", help="Only the checks that recipes run.")] = False,
    skip: Annotated[list[str] | None, Option(metavar="CHECK", help="Leave a check out.")] = None,
    max_completion_length: Annotated[int | None, Option(help=_BUDGET)] = None,
    chat_template_kwargs: TemplateKwargs = None,
    tasks: Tasks = None,
    option: Options = None,
) -> None:
    """Look for what would spoil a training run. Exits with 1 if a check fails."""
    template_kwargs = _json_object(chat_template_kwargs)
    with _open(source, tasks, option) as env:
        findings = agentenv_trl.check(
            env,
            model,
            quick,
            max_completion_length=max_completion_length,
            chat_template_kwargs=template_kwargs,
            skip=skip or (),
            on_finding=partial(_show_finding, in_mix=len(env.suites) > 1),
        )
    statuses = [finding.status for finding in findings]
    print(", ".join(f"{statuses.count(status)} {status}" for status in _STYLES if status in statuses))
    raise typer.Exit(0 if findings.ok else 1)


def _show_finding(finding: "Finding", in_mix: bool) -> None:
    row = Table.grid()
    for width in (9, 13, None):
        row.add_column(width=width, overflow="fold")
    text = (f"{finding.world}: " if in_mix else "") + finding.cause + (f"\nFix: {finding.fix}" if finding.fix else "")
    row.add_row(Text(finding.status, _STYLES[finding.status]), Text(finding.name, "bold"), Text(printable(text)))
    if sys.stdout.isatty():
        Console().print(row)
    else:  # a log is searched by line, so nothing is wrapped
        print(f"{finding.status:9}{finding.name:13}" + printable(text).replace("\n", "\n" + " " * 22), flush=True)


@app.command()
def play(
    source: Source,
    task: Annotated[str | None, Option(metavar="ID", help="By default, the first task.")] = None,
    model: Annotated[str | None, Option(help="Show everything through this model's chat template.")] = None,
    chat_template_kwargs: TemplateKwargs = None,
    tasks: Tasks = None,
    option: Options = None,
) -> None:
    """Play a task in the terminal, seeing what the model would."""
    template_kwargs = _json_object(chat_template_kwargs)
    with _open(source, tasks, option) as env:
        outcome = agentenv_trl.play(env, task, model=model, chat_template_kwargs=template_kwargs)
    raise typer.Exit(0 if outcome.failure is None else 1)


@app.command("eval")
def evaluate(
    context: typer.Context,
    source: Source,
    policy: Annotated[str | None, Option(metavar="expert|random", help="Play by script.")] = None,
    model: Annotated[str | None, Option(help="A model or an adapter. With --base-url, the served name.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible server.")] = None,
    split: Annotated[str | None, Option(help="By default a held-out one, such as eval or test.")] = None,
    limit: Annotated[int | None, Option(help="Play only the first N tasks.")] = None,
    rollouts: Annotated[int, Option(help="Rollouts of each task.")] = 4,
    output: Annotated[Path | None, Option(metavar="DIR", help="For traces and a report. Resumes.")] = None,
    retry_unscored: Annotated[bool, Option("--retry-unscored", help="On resuming, replace unscored ones.")] = False,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Resume in spite of a change.")] = False,
    concurrency: Annotated[int, Option(help="Episodes at once, or a local model's batch size.")] = 16,
    max_completion_length: Annotated[int, Option(help=_BUDGET)] = 4096,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, Option(help="1 samples from all tokens.")] = 1.0,
    repetition_penalty: Annotated[float, Option(help="1 is no penalty.")] = 1.0,
    chat_template_kwargs: TemplateKwargs = None,
    stop_at_tool_call: Annotated[bool, Option(help="One call to a turn, as in training.")] = True,
    seed: int = 0,
    api_key: Annotated[str | None, Option(help="By default, OPENAI_API_KEY.")] = None,
    tasks: Tasks = None,
    option: Options = None,
) -> None:
    """Measure a model or a scripted policy, through the same episodes as training."""
    # The other flags are named after the function's keywords.
    keywords = {name: value for name, value in context.params.items() if name not in ("source", "tasks", "option")}
    keywords["chat_template_kwargs"] = _json_object(chat_template_kwargs)
    with _open(source, tasks, option) as env:
        result = agentenv_trl.evaluate(env, **keywords)
    print(result)
    if output is not None:
        print(f"Report: {agentenv_trl.report(output)}")
    if result.summary.reward is None:
        raise SetupError("No rollout was scored. Run `agentenv-trl check` on this source to see why.")


@app.command()
def compare(
    a: Annotated[Path, Argument(metavar="A", help="The --output of an evaluation, such as the base model's.")],
    b: Annotated[Path, Argument(metavar="B", help="That of another, such as the trained model's.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every task that was won or lost.")] = False,
) -> None:
    """Show how much better B is than A, on the tasks that both scored."""
    result = agentenv_trl.compare(a, b)
    print(json.dumps(result.as_dict(), indent=2) if as_json else result)


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's or an evaluation's folder.")],
    max_megabytes: Annotated[float, Option(help="Room for compressed transcripts.")] = 20,
) -> None:
    """Write DIR/report.html from the traces below DIR, and print its path."""
    print(agentenv_trl.report(folder, max_megabytes=max_megabytes))


@app.command()
def serve(
    source: Source,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token: Annotated[str | None, Option(envvar="AGENTENV_TOKEN", help="Clients must give it.")] = None,
    max_sessions: Annotated[int | None, Option(help="Episodes at once.")] = None,
    tasks: Tasks = None,
    option: Options = None,
) -> None:
    """Serve a world over the OpenEnv protocol."""
    from agentenv_trl.serve import serve as serve_world

    with _open(source, tasks, option) as env:
        serve_world(env, host=host, port=port, token=token, max_sessions=max_sessions)


def _open(source: str, tasks: list[str] | None, options: list[str] | None) -> AgentEnv:
    return AgentEnv.open(source, [Path(file) for file in tasks] if tasks else None, **keywords_from_pairs(options))


def _json_object(text: str | None) -> dict[str, Any]:
    value = json_or_text(text or "{}")
    if not isinstance(value, dict):
        example = json.dumps({"enable_thinking": False})
        raise SetupError(f"--chat-template-kwargs takes a JSON object, such as '{example}', not {text!r}.")
    return value


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An error is one message and exit code 1, unless AGENTENV_TRACEBACK is set."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())  # a fault's message may quote the model
    logger.addHandler(handler)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="agentenv-trl")
    except Exception as error:
        if os.environ.get("AGENTENV_TRACEBACK"):
            raise
        print(f"Error: {printable(_explain(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)


def _explain(error: Exception) -> str:
    if isinstance(error, SetupError | TooManyFaultsError | OSError):
        return str(error).partition("\nTraceback (most recent call last)")[0]
    return f"{type(error).__name__}: {error}\nSet AGENTENV_TRACEBACK=1 to see where."
