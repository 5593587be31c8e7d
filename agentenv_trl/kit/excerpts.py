"""Fits a conversation into what a judge or a simulated user can read. It keeps the start and the end of things."""

from collections.abc import Sequence

from agentenv_trl.core.content import defuse

Line = tuple[str, str]
"""Who spoke, and what they said."""

_LEAST_OF_A_LINE = 100


def excerpt(lines: Sequence[Line], chars: int) -> list[Line]:
    """Long lines lose their middles first. If that is not enough, the middle of the conversation goes."""
    costs = [min(len(text), _LEAST_OF_A_LINE) + len(speaker) for speaker, text in lines]
    if sum(costs) > chars and len(lines) > 2:
        half = max(1, chars // (2 * max(costs)))
        gap = "note", f"[{len(lines) - 2 * half} messages are left out]"
        lines = [*lines[:half], gap, *lines[-half:]] if 2 * half < len(lines) else lines
    most = _longest_allowed(sorted(len(text) for _, text in lines), chars)
    return [(speaker, defuse(_without_middle(text, most))) for speaker, text in lines]


def _longest_allowed(lengths: list[int], chars: int) -> int:
    for place, length in enumerate(lengths):
        if length > (share := chars // (len(lengths) - place)):
            return max(share, _LEAST_OF_A_LINE)
        chars -= length
    return max(lengths, default=0)


def _without_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters are left out] {text[-half:]}"
