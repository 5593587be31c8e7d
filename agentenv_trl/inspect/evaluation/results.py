"""What an evaluation found."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from agentenv_trl.inspect.stats import Estimate, Summary, grouped, summarize
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.rollout.traces import Result


@dataclass(frozen=True, repr=False)
class Evaluation:
    policy: str
    split: str
    results: tuple[Result, ...]
    resumed: int
    """How many of the results were in `output` already."""
    output: Path | None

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
        tasks = grouped((result for result in self.results if result.fault is None), lambda result: result.task_id)
        return {task_id: fmean(bool(result.solved) for result in results) for task_id, results in tasks.items()}

    def as_dict(self) -> dict[str, Any]:
        worlds = {name: _plain(summary) for name, summary in self.by_world.items()}
        head = {"policy": self.policy, "split": self.split}
        return {**head, **_plain(self.summary), "worlds": worlds, "pass_rates": self.pass_rates}

    def __repr__(self) -> str:
        parts = self.by_world | ({"All worlds": self.summary} if len(self.by_world) > 1 else {})
        blocks = ["\n".join(self._lines(*part)) for part in parts.items()]
        if self.resumed:
            blocks.append(
                f"{self.resumed:,} of these rollouts were played earlier, and read from {self.output}. "
                "If the world or the model has changed since, choose another `output`."
            )
        return printable("\n\n".join(blocks))

    def _lines(self, world: str, summary: Summary) -> Iterator[str]:
        played = f"{summary.rollouts:,} rollouts of {summary.tasks:,} tasks"
        yield f"{world}, split {self.split}, played by {self.policy}: {played}"
        if summary.solve_rate and summary.reward:
            yield f"  solve rate    {summary.solve_rate:.1%}"
            yield f"  reward        {summary.reward:.3f}"
            yield "  " + "   ".join(f"pass@{k} {rate:.1%}" for k, rate in summary.pass_at.items())
            flat = summary.flat_groups
            share = "not known: a group needs two scored rollouts"
            yield f"  equal groups  {share if flat is None else f'{flat:.1%}, which would teach GRPO nothing'}"
            yield f"  endings       {_counts(summary.endings)}"
        yield f"  unscored      {_counts(summary.unscored) or 'none'}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _plain(summary: Summary) -> dict[str, Any]:
    return {name: v._asdict() if isinstance(v, Estimate) else v for name, v in asdict(summary).items()}
