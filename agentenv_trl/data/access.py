"""Access rules decide which tools a role is shown and may call."""

import difflib
import re
import warnings
from collections.abc import Collection, Sequence

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import AccessRule
from agentenv_trl.data.files import Place
from agentenv_trl.utils.keywords import did_you_mean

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


def check_role(role: str, ruled: Collection[str], place: Place) -> None:
    """If a task says `Admin` and its rules say `admin`, no rule applies, and the task gets every tool."""
    for other in sorted(set(ruled) - {role}):
        if other.strip().lower() == role.strip().lower():
            raise place.error(f"The task plays as {role!r}, and a rule names {other!r}. Spell them alike.", "role")
        is_numbered = re.sub(r"\d", "", other) == re.sub(r"\d", "", role)  # `player1` is no slip for `player2`.
        if not is_numbered and difflib.get_close_matches(role, [other], cutoff=0.8):
            problem = f"The task plays as {role!r}, so the rules for {other!r} do not apply. Is one misspelt?"
            warnings.warn(str(place.error(problem, "role")), stacklevel=2)
