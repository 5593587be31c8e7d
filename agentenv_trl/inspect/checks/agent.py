"""Does an agent reach the endpoint, and is it scored fairly? It is run with made-up replies."""

import random
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, cast

from agentenv_trl.agent.episode import AgentOutcome
from agentenv_trl.core import runtime
from agentenv_trl.core.task import Task
from agentenv_trl.inspect.checks.probe import CannotJudgeError, Probe, Verdict
from agentenv_trl.inspect.checks.rewards import line_of
from agentenv_trl.inspect.guessing import RandomPolicy
from agentenv_trl.rollout.loop import play

if TYPE_CHECKING:
    from agentenv_trl.chat.renderer import Renderer

_CALLS = 3


class AgentProbe(Probe):
    def run(self, task: Task, calls: int) -> AgentOutcome:
        with self.episode(task) as episode:
            playing = runtime.submit(play(episode, RandomPolicy(episode.tools, random.Random(task.id), calls)))
            return cast(AgentOutcome, self.wait(playing).outcome)

    def both_runs(self, task: Task) -> tuple[AgentOutcome, AgentOutcome]:
        """One with calls, and one without."""
        return self.run(task, _CALLS), self.run(task, 0)

    @cached_property
    def runs(self) -> list[AgentOutcome]:
        """Every other run gets plain replies alone."""
        tasks = self.tasks(1 if self.quick else 4)
        return [run for task in tasks for run in self.both_runs(task)]

    @cached_property
    def scored_runs(self) -> list[AgentOutcome]:
        if not (runs := [run for run in self.runs if run.fault is None]):
            raise CannotJudgeError("No run came to its end without a fault.")
        return runs


def episodes(probe: AgentProbe) -> Verdict:
    for run in probe.runs:
        if run.crash is not None and run.crash.cause == "invalid_score":
            return Verdict("failed", f"Task {run.task.id!r}: {run.crash}", "Return a reward from `run` on every path.")
    if not (faults := [(run.task, run.fault) for run in probe.runs if run.fault is not None]):
        return Verdict("passed", f"{len(probe.runs)} runs reached the endpoint and were scored.")
    task, fault = faults[0]
    lasting = fault.fatal or len(faults) == len(probe.runs)
    cause = f"Task {task.id!r}: {fault}{line_of(fault.traceback)}"
    return Verdict("failed" if lasting else "warning", cause, "Mend the agent, or what it needs.")


def requests(probe: AgentProbe) -> Verdict:
    """An agent that catches a refusal still earns a reward, but not for what it was built to do."""
    for run in probe.runs:
        if run.refusal:
            cause = f"Task {run.task.id!r}: the endpoint refused a request. {run.refusal}"
            return Verdict("failed", cause, "Change the agent's settings, so that it does not send this.")
    return Verdict("passed", "The endpoint refused no request.")


def crashes(probe: AgentProbe) -> Verdict:
    """Made-up replies may well crash a sound agent, so crashes alone only warn."""
    runs, crash_reward = probe.scored_runs, probe.suite.settings.crash_reward
    if (lowest := min(run.reward or 0.0 for run in runs)) < crash_reward:
        cause = f"A run earned {lowest:g}, and a crash earns {crash_reward:g}."
        return Verdict("failed", cause, "Set `crash_reward` to the lowest reward, or below.")
    # Only half of the runs make calls, so a broken tool crashes only that half. Only the others are sure to reply.
    groups = {"runs": probe.runs, "runs with calls": probe.runs[::2], "runs with plain replies": probe.runs[1::2]}
    for name, some in groups.items():
        if (first := some[0].crash) and all(run.crash for run in some):
            cause = f"All {name} crashed ({len(some)}), the first with {first.message:.300}{line_of(first.traceback)}"
            return Verdict("warning", cause, "If good replies crash it too, every rollout loses. Mend the agent.")
    crashed = [run.crash for run in runs if run.crash is not None]
    kinds = "".join(f", {count} with {kind}" for kind, count in Counter(each.cause for each in crashed).items())
    return Verdict("passed", f"{len(crashed)} of {len(runs)} runs crashed{kinds}.")


def determinism(probe: AgentProbe) -> Verdict:
    first, again = probe.runs[0], probe.run(probe.runs[0].task, _CALLS)
    if first.fault or again.fault:
        raise CannotJudgeError("A run did not come to its end.")
    fix = "Draw luck from `task.seed`, keep no state between runs, and leave times and ids out of prompts."
    if (first.prompt, first.tools) != (again.prompt, again.tools):
        return Verdict("warning", f"Task {first.task.id!r} opened with another request the second time.", fix)
    if (first.completion, first.reward) != (again.completion, again.reward):
        return Verdict("warning", f"Task {first.task.id!r} went another way, although the replies were the same.", fix)
    return Verdict("passed", "A run went the same way again.")


def template(probe: AgentProbe, renderer: "Renderer") -> Verdict:
    run = probe.scored_runs[0]
    try:
        prompt = max((renderer.prompt_ids(*opening) for opening in run.openings), key=len)
    except Exception as error:  # A template is a program, and can raise anything.
        return Verdict("failed", f"The template refuses the first request: {error}", "Use another model or prompt.")
    if renderer.context_length is not None and len(prompt) >= renderer.context_length:
        cause = f"The first request takes {len(prompt):,} tokens. The model's context is {renderer.context_length:,}."
        return Verdict("failed", cause, "Shorten the prompt, or use a model with a longer context.")
    return Verdict("passed", f"The first request takes {len(prompt):,} tokens.")
