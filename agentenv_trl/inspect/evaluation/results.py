"""What an evaluation found."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from agentenv_trl.inspect.figures import NUMBER, SHARE, counts, estimates_table
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout.results import Result
from agentenv_trl.runs.identity import listed
from agentenv_trl.runs.stats import Summary, grouped, pass_rates, summarize


@dataclass(frozen=True, repr=False)
class Evaluation:
    policy: str
    split: str
    results: tuple[Result, ...]
    resumed: int
    """How many of the results were in `output` already."""
    output: Path | None
    mixed: tuple[str, ...] = ()
    """What had changed when `allow_changes` let the evaluation resume."""
    as_trained: Mapping[str, Any] = field(default_factory=dict)
    """The settings that were taken from the model's run, where they are not the usual ones."""

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.results)

    @cached_property
    def by_world(self) -> dict[str, Summary]:
        worlds = grouped(self.results, lambda result: result.world)
        return {name: summarize(worlds[name]) for name in sorted(worlds)}

    @cached_property
    def pass_rates(self) -> dict[str, float]:
        """By task, of its scored rollouts."""
        return pass_rates(self.results)

    def as_dict(self) -> dict[str, Any]:
        worlds = {name: plain(asdict(summary)) for name, summary in self.by_world.items()}
        head = {"policy": self.policy, "split": self.split, "mixed": list(self.mixed)}
        return {**head, **plain(asdict(self.summary)), "worlds": worlds, "pass_rates": self.pass_rates}

    def __repr__(self) -> str:
        parts = self.by_world | ({"All worlds": self.summary} if len(self.by_world) > 1 else {})
        blocks = ["\n".join(self._lines(*part)) for part in parts.items()]
        if self.as_trained:
            settings = ", ".join(f"{name} {json.dumps(value)}" for name, value in self.as_trained.items())
            blocks.append(f"The model played as it was trained: {settings}.")
        if self.resumed:
            blocks.append(
                f"{self.resumed:,} of these rollouts were played earlier, and read from {self.output}. "
                "If the world or the model has changed since, choose another `output`."
            )
        if self.mixed:
            blocks.append(f"These figures mix rollouts from before and after a change: {listed(list(self.mixed))}.")
        return printable("\n\n".join(blocks))

    def _lines(self, world: str, summary: Summary) -> Iterator[str]:
        played = f"{summary.rollouts:,} rollouts of {summary.tasks:,} tasks"
        yield f"{world}, split {self.split}, played by {self.policy}: {played}"
        if summary.reward:
            figures = [("reward", summary.reward, NUMBER)]
            if summary.solve_rate:
                solvable = [name for name, its in self.by_world.items() if its.solve_rate]
                is_whole = world in self.by_world or len(solvable) == len(self.by_world)
                where = "" if is_whole else f" in {listed(solvable, ', ')}"
                figures.insert(0, (f"solve rate{where}", summary.solve_rate, SHARE))
            if world in self.by_world:
                figures += [(name, mean, NUMBER) for name, mean in summary.metrics.items()]
            yield estimates_table(figures)
        if len(summary.pass_at) > 1:
            yield "  " + "   ".join(f"pass@{k} {rate:.1%}" for k, rate in summary.pass_at.items())
        if summary.flat_groups:
            yield f"  equal groups  {summary.flat_groups:.1%}, which would teach GRPO nothing"
        for name in ("endings", "crashes", "unscored"):
            if counted := getattr(summary, name):
                yield f"  {name:<13} {counts(counted)}"


def plain(value: Any) -> Any:
    """For JSON, where a named tuple would lose its names."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    return {name: plain(item) for name, item in value.items()} if isinstance(value, dict) else value
