"""GRPO compares the rollouts of a task, so the same calls must give the same game, whatever else is being played."""

import contextlib
import os
import re
from collections.abc import Iterator

from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.inspect.checks.probe import CannotJudgeError, Probe, Verdict, moves, spell, telling

_WORKSPACE = re.compile(r"agentenv-(?:actor-\w{12}|(?:\w{12}-)?\w{8})")
_STAMP = re.compile(
    r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\b0x[0-9a-f]{6,}|\b1\d{9}(?:\.\d+)?\b"
    r"|\b\d\d:\d\d:\d\d(?:\.\d+)?|T\d\d:\d\d[\d:.]*|\b\d+(?:\.\d+)? ?(?:ms|s|seconds)\b|\btmp\w{8}"
)
_SECOND_SESSION_SECONDS = 5
_NOISY_GAMES = _NOISY_REPEATS = 3
_KEEP_APART = "Build all state anew in `reset`, on `self`, and draw luck from `self.rng`. Copy what episodes share."


def differs(first: Outcome, second: Outcome, stamps_count: bool = False) -> str | None:
    """Where two games part, by default in more than an id or a time. A failure is another check's to report."""
    if first.failure or second.failure:
        return None
    for (where, one), (_, other) in zip(_steps(first), _steps(second), strict=False):
        one, other = _WORKSPACE.sub("", one), _WORKSPACE.sub("", other)
        if one != other and (stamps_count or _STAMP.sub("", one) != _STAMP.sub("", other)):
            start = max(0, len(os.path.commonprefix([one, other])) - 30)  # noqa: RUF071
            return f"{where} {one[start : start + 90]!r}, then {other[start : start + 90]!r}"
    return None


def _steps(game: Outcome) -> Iterator[tuple[str, str]]:
    yield "the opening view had", game.observation
    yield from ((f"{spell(call)} gave", call.result) for call in game.calls)
    yield "the reward was", "none" if game.reward is None else f"{game.reward:.6g}"


def is_telling(game: Outcome) -> bool:
    return bool(telling(game)) or not game.calls


def determinism(probe: Probe) -> Verdict:
    games = probe.scripts
    for game, twice in zip(games, probe.replays, strict=True):
        if found := differs(*twice):
            return _not_repeatable(probe, f"Task {game.task.id!r}, played twice with the same calls: {found}.")
    for twice in probe.replays:
        if found := differs(*twice, stamps_count=True):
            cause = f"Games differ in an id, a time or a temporary name: {found}."
            return Verdict("warning", cause, "Leave those out of results.")
    if not any(map(is_telling, games)):
        raise CannotJudgeError("The world refused every made-up call, so only opening views could be compared.")
    return Verdict("passed", f"{len(games)} games went the same way again.")


def noise(probe: Probe) -> Verdict:
    """The other checks give a model's first answer again. This one asks anew, to see how much that moves a reward."""
    games = [game for game in probe.scripts[-_NOISY_GAMES:] if game.reward is not None]
    rewards: list[list[float]] = [[] for _ in games]
    for _ in range(_NOISY_REPEATS):
        probe.model_calls.answers.clear()
        for game, its in zip(games, rewards, strict=True):
            its += [again.reward] if (again := probe.replay(game)).failure is None and again.reward is not None else []
    if not (spreads := [max(its) - min(its) for its in rewards if len(its) > 1]):
        raise CannotJudgeError("No game was scored twice.")
    known = [game.reward for game in (*probe.scripts, probe.idle(games[0].task)) if game.reward is not None]
    between = max(known) - min(known)
    seen = f"Asking the model again moved a reward by up to {max(spreads):.2g}. Other play moved it by {between:.2g}."
    if max(spreads) > max(between, *map(abs, known)) / 2:  # Made-up play may all be equally bad.
        return Verdict("warning", seen, "GRPO would learn mostly noise. Sharpen the rubric, or use a stronger model.")
    return Verdict("passed", seen)


def _not_repeatable(probe: Probe, cause: str) -> Verdict:
    if changed := probe.changed_state():
        fix = f"Episodes also changed {changed}. {_KEEP_APART}"
    elif probe.world_class is not None:
        fix = "Draw luck from `self.rng`, not from `random` or the clock, and keep no state between episodes."
    else:
        fix = (
            "`reset` seems to ignore the task's `seed`, or to keep state. Draw all luck from `self.rng` in a World, "
            "from `seed` on a server, or from a column of the row in a wrapped class."
        )
    return Verdict("failed", f"{cause} GRPO would compare rollouts of different games.", fix)


def isolation(probe: Probe) -> Verdict:
    games = probe.scripts
    if any(differs(*twice) for twice in probe.replays):
        if changed := probe.changed_state():
            return Verdict("failed", f"Each play changes the next, and episodes change {changed}.", _KEEP_APART)
        raise CannotJudgeError("Games do not repeat, so a leak cannot be told from luck.")
    for game, (later, _) in zip(games, probe.replays, strict=True):
        if found := differs(game, later):
            return _leak(probe, f"Task {game.task.id!r} changed after other episodes: {found}.")
    for game, other in list(zip(games, games[1:] + games[:1], strict=True))[-1 if probe.quick else 0 :]:
        if (beside := _beside(probe, game, other)) is None:
            return Verdict("passed", "Earlier episodes change nothing. A second one at once could not be opened.")
        if found := differs(game, beside):
            return _leak(probe, f"Task {game.task.id!r} changed while another episode was open: {found}.")
    if not any(map(is_telling, games)):
        raise CannotJudgeError("The world refused every made-up call, so no state was changed.")
    return Verdict("passed", "Neither earlier episodes nor open ones change a game.")


def _leak(probe: Probe, cause: str) -> Verdict:
    changed = probe.changed_state()
    return Verdict("failed", cause + (f" Episodes changed {changed}." if changed else ""), _KEEP_APART)


def _beside(probe: Probe, game: Outcome, other: Outcome) -> Outcome | None:
    """Play `game` in turns with `other`, as a batch would. `None` if the world has room for only one."""
    with probe.episode(game.task) as episode:
        probe.wait(episode.opened)
        patience = _SECOND_SESSION_SECONDS + 5 * other.seconds["reset"]
        with probe.episode(other.task) as neighbour:
            with contextlib.suppress(TimeoutError):
                neighbour.opened.result(probe.patience(patience))
            if not neighbour.opened.done() or neighbour.ending is Ending.FAULT:
                episode.abort()  # The neighbour may be waiting for its place.
                return None
            theirs = iter(moves(other))
            for call in moves(game):
                if their_call := next(theirs, None):
                    probe.wait(neighbour.call(*their_call))
                probe.wait(episode.call(*call))
            return probe.wait(episode.end(Ending.REPLY, game.reply))
