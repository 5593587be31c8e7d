"""Access rules decide which tools a role is shown and may call."""

from collections.abc import Collection, Sequence

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.keywords import did_you_mean
from agentenv_trl.core.task import AccessRule

DEFAULT_ROLE = "default"
EVERY = "*"


def allowed_tools(names: Collection[str], role: str | None, rules: Sequence[AccessRule]) -> set[str]:
    """All tools start enabled, and a later rule overrides an earlier one. No role inherits from another."""
    allowed = set(names)
    for rule in rules:
        check_names(rule, names)
        if rule.role in (EVERY, role or DEFAULT_ROLE):
            named = set(names if EVERY in rule.tools else rule.tools)
            allowed = allowed | named if rule.action == "enable" else allowed - named
    return allowed


def check_names(rule: AccessRule, names: Collection[str]) -> None:
    for name in rule.tools:
        if name != EVERY and name not in names:
            raise SetupError(
                f"An access rule names {name!r}, which is not a tool.{did_you_mean(name, names)} "
                f"The tools are: {', '.join(sorted(names)) or 'none'}."
            )
