"""Small named checks of a world. Each says what it saw and how to mend it, or why it cannot judge."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.inspect.checks import agent, repeats, rewards, tasks, teardown
from agentenv_trl.inspect.checks import model as model_checks
from agentenv_trl.inspect.checks.probe import CannotJudgeError, Probe, Status, Verdict
from agentenv_trl.inspect.inputs import EnvOrSource, opened, renderer_of
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.runs.as_trained import as_trained, trained_limits
from agentenv_trl.utils.keywords import did_you_mean

Check = Callable[[Any], Verdict]
"""It takes a `Probe`, or for an agent an `AgentProbe`."""

QUICK: dict[str, Check] = {
    "schemas": tasks.schemas,
    "episodes": rewards.episodes,
    "determinism": repeats.determinism,
    "isolation": repeats.isolation,
    "prompt": tasks.prompt,
    "answer": tasks.answer,
    "splits": tasks.splits,
    "signal": rewards.signal,
    "questions": tasks.questions,
    "constant": tasks.constant,
}
THOROUGH: dict[str, Check] = {
    "arguments": rewards.arguments,
    "expert": rewards.expert,
    "baselines": rewards.baselines,
    "teardown": teardown.teardown,
}
FOR_AGENTS: dict[str, Check] = {
    "episodes": agent.episodes,
    "requests": agent.requests,
    "crashes": agent.crashes,
    "determinism": agent.determinism,
    "splits": tasks.splits,
}
NAMES = (*QUICK, *THOROUGH, "solutions", "requests", "crashes", "noise", "images", "template", "budget")


@dataclass(frozen=True)
class Finding:
    """`cause` is what was seen, or why the check was skipped."""

    world: str
    name: str
    status: Status
    cause: str
    fix: str = ""

    def __str__(self) -> str:
        fix = f"\n    Fix: {self.fix}" if self.fix else ""
        return printable(f"{self.world}, {self.name}: {self.status}. {self.cause}{fix}")


@dataclass(frozen=True, repr=False)
class Findings:
    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self if finding.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failures

    def raise_if_failed(self) -> None:
        """Log the warnings, and raise `SetupError` for the failures."""
        for finding in self:
            if finding.status == "warning":
                logger.warning("%s", finding)
        if self.failures:
            raise SetupError("\n".join(["The world failed its checks.", *map(str, self.failures)]))

    def __getitem__(self, name: str) -> Finding:
        """By the check's name, or in a mix by `world/name`."""
        for finding in self:
            if name in (finding.name, f"{finding.world}/{finding.name}"):
                return finding
        raise KeyError(name)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


def check(
    source: EnvOrSource,
    model: Any = None,
    quick: bool = False,
    *,
    max_completion_length: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
    on_finding: Callable[[Finding], object] | None = None,
) -> Findings:
    """Check each world of `source`. Its episodes are neither traced nor counted.

    Args:
        model: A model's name or folder, or its tokenizer. Adds the checks `template` and `budget`. A run's
            model is checked with the budget and the template's keywords of its training, unless you give others.
        quick: Only the checks that take a few episodes, within a few seconds for each world.
        skip: The names of checks to leave out.
        on_finding: Called with each finding as it is made.
    """
    skip = [skip] if isinstance(skip, str) else skip
    for name in skip:
        if name not in NAMES:
            raise SetupError(f"There is no check {name!r}.{did_you_mean(name, NAMES)}")
    if max_completion_length is not None and (model is None or max_completion_length < 1):
        raise SetupError("`max_completion_length` must be positive, and needs a `model` whose tokens it counts.")
    budget = max_completion_length or as_trained(model).get("max_completion_length")
    findings = []
    with opened(source) as env, trained_limits(model, env.suites):
        renderer = renderer_of(model, chat_template_kwargs)
        for suite in env.suites:
            suite.prepare(afresh=True)
            probe = (agent.AgentProbe if suite.is_agent else Probe)(suite, quick)
            for name, function in _checks_for(probe, renderer, budget):
                verdict = Verdict("skipped", "You asked to skip it.") if name in skip else _verdict(function, probe)
                findings.append(Finding(suite.name, name, *verdict))
                if on_finding is not None:
                    on_finding(findings[-1])
    return Findings(tuple(findings))


def _checks_for(probe: Probe, renderer: Any, budget: int | None) -> Iterator[tuple[str, Check]]:
    """Only the earlier checks' games tell whether a world shows images, or asks a judge or a simulated user."""
    if probe.suite.is_agent:
        yield from FOR_AGENTS.items()
        if renderer is not None:
            yield "template", partial(agent.template, renderer=renderer)
        return
    yield from (QUICK if probe.quick else QUICK | THOROUGH).items()
    if not probe.quick and any(map(probe.suite.backend.has_solution, probe.suite.tasks.values())):
        yield "solutions", rewards.solutions
    if model_checks.shown_images(probe):
        yield "images", partial(model_checks.images, renderer=renderer)
    if renderer is not None:
        yield "template", partial(model_checks.template, renderer=renderer)
        yield "budget", partial(model_checks.budget, renderer=renderer, limit=budget)
    if probe.model_calls.answers and not probe.quick:
        yield "noise", repeats.noise


def _verdict(function: Check, probe: Probe) -> Verdict:
    try:
        with probe.quiet():
            return function(probe)
    except CannotJudgeError as reason:
        return Verdict("skipped", str(reason))
