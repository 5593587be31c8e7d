"""What checks find."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.inspect.terminal import printable

Status = Literal["passed", "warning", "failed", "skipped"]


class Verdict(NamedTuple):
    status: Status
    cause: str
    fix: str = ""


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
