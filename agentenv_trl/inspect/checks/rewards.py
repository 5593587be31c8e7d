"""Can the model break the world, or earn its reward without playing?"""

import itertools
from collections.abc import Iterator
from statistics import fmean

from agentenv_trl.core.content import ToolCall
from agentenv_trl.core.errors import ToolError
from agentenv_trl.core.failures import Crash
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.inspect.checks.probe import NONSENSE, CannotJudgeError, Probe, Verdict, moves, spell, telling
from agentenv_trl.runs.identity import listed

_MAX_EDGES_OF_A_TOOL = 80


def episodes(probe: Probe) -> Verdict:
    tasks = probe.tasks(2 if probe.quick else 8)
    probe.random_games  # noqa: B018 (played first, so that `isolation` has a game from before any other)
    failures = [(task, failure) for task in tasks if (failure := probe.idle(task).failure)]
    if not failures:
        return Verdict("passed", f"{len(tasks)} tasks reset and scored.")
    task, failure = failures[0]
    fault = failure.as_fault() if isinstance(failure, Crash) else failure
    fix = "`score` must also work when the model has done nothing." if fault.phase == "score" else "Mend the world."
    if fault.cause.endswith("_timeout"):
        fix = f"Raise `{fault.cause}`, or make the world faster."
    cause = f"Task {task.id!r}, with no call: {failure}{line_of(failure.traceback)}"
    if failure.cause == "no_reward":  # A table's reward may give None for any wrong reply, which is scored as a loss.
        return Verdict("warning", cause, fix)
    # Training lives with a world that fails now and then.
    lasting = fault.fatal or probe.idle(task).failure is not None
    return Verdict("failed" if lasting else "warning", cause + ("" if lasting else " It worked the next time."), fix)


def line_of(traceback: str) -> str:
    frames = [line.strip() for line in traceback.splitlines() if line.startswith('  File "')]
    return f" ({frames[-1]})" if frames else ""


def arguments(probe: Probe) -> Verdict:
    broken: dict[str | None, str] = {}
    calls, has_fault = 0, False
    for game in _provoking_games(probe, broken):
        calls += len(game.calls)
        if (failure := game.failure) and failure.tool not in broken and _is_provoked(probe, game):
            what = spell(game.calls[-1]) if game.calls else f"The reply {game.reply!r}"
            broken[failure.tool] = f"{what} gave {failure}{line_of(failure.traceback)}"
            has_fault |= game.fault is not None
    if has_fault:
        fix = (
            "An unscored rollout beats a lost one, so a model learns to cause this fault. Keep `WorldError` and "
            "`faults` for what the model cannot bring about."
        )
        return Verdict("failed", "\n".join(broken.values()), fix)
    if broken:
        fix = (
            "A crash ends the episode as a loss. To let the model read the error and play on, narrow the argument's "
            "type, raise `ToolError`, or name the error in `mistakes`."
        )
        return Verdict("warning", "\n".join(broken.values()), fix)
    if not calls:
        raise CannotJudgeError("There was no tool to call.")
    return Verdict("passed", f"{calls} made-up calls broke nothing.")


def _is_provoked(probe: Probe, game: Outcome) -> bool:
    """Whether these moves fail again, where no moves do not."""
    return probe.replay(game).failure is not None and probe.idle(game.task).failure is None


def _provoking_games(probe: Probe, broken: dict[str | None, str]) -> Iterator[Outcome]:
    yield from probe.random_games
    yield from (probe.random(task, seed=100) for task in probe.tasks(8))
    played = [*(probe.expert_games if probe.suite.backend.has_expert else ()), *probe.random_games]
    samples = {tool: task for task in reversed(probe.tasks(64)) for tool in probe.suite.toolset(task).values()}
    for tool, task in samples.items():
        waiting = _edge_calls(probe, played, task, tool)
        while waiting and tool.name not in broken:
            game = probe.play(task, waiting)
            yield game
            waiting = waiting[len(game.calls) :] if game.calls else []


def _edge_calls(probe: Probe, played: list[Outcome], task: Task, tool: Tool) -> list[ToolCall]:
    """Variations of a call that worked, which get past the tool's first guards."""
    guesser = probe.guesser(task, "")
    worked = (call for game in played for call in moves(game, telling(game)) if call[0] == tool.name)
    usual = next(worked, guesser.call(tool.name))
    valid = [call for call in itertools.islice(guesser.edge_calls(*usual), 5000) if _is_valid(tool, call)]
    return [usual, *valid[:: 1 + len(valid) // _MAX_EDGES_OF_A_TOOL]]


def _is_valid(tool: Tool, call: ToolCall) -> bool:
    try:
        tool.parse(call[1])
    except Exception as error:  # If a validator crashes, the episode will say how.
        return not isinstance(error, ToolError)
    return True


def expert(probe: Probe) -> Verdict:
    games = probe.expert_games
    if broken := next((game for game in games if game.failure), None):
        assert broken.failure is not None
        cause = f"On task {broken.task.id!r}: {broken.failure}{line_of(broken.failure.traceback)}"
        return Verdict("failed", cause, "Mend the expert, or the tool that it called: a warm start plays these games.")
    if all(game.solved is None for game in games):
        return Verdict("passed", f"The expert played {len(games)} tasks. The world does not say what is solved.")
    solved = sum(bool(game.solved) for game in games)
    if not solved:
        cause = f"The expert solved none of {len(games)} tasks."
        if refused := next((call for call in games[0].calls if call.mistake), None):
            return Verdict("warning", f"{cause} {spell(refused)} gave {refused.result!r:.200}", "Mend the expert.")
        fix = "If these games are wins, say so with `Score(reward, solved=True)`: a bare reward counts from 1."
        return Verdict("warning", cause, fix)
    return Verdict("passed", f"The expert solved {solved} of {len(games)} tasks.")


def solutions(probe: Probe) -> Verdict:
    """Each of these tasks is a program of its own, so a sample would say little about the others."""
    tasks, wrong, gaps = list(probe.suite.tasks.values()), list[str](), []
    for task in tasks:
        if (idle := probe.idle(task)).failure or idle.solved or (idle.reward or 0) > 0:
            wrong.append(f"{task.id}: doing nothing {_result_of(idle)}")
        elif probe.suite.backend.has_solution(task):
            gaps.append((game := probe.expert(task), idle))
            if game.failure or not game.solved:
                wrong.append(f"{task.id}: its solution {_result_of(game)}")
    if wrong:
        cause = listed([f"{len(wrong)} of {len(tasks)} tasks are unsound.", *wrong], "\n    ", most=21)
        fix = "Mend them, or leave them out with `exclude`. A solution that downloads something needs network=True."
        return Verdict("failed", cause, fix)
    means = (_mean(list(games)) for games in zip(*gaps, strict=True))
    seen = "The solutions of all {} tasks earn {:g}, and doing nothing earns {:g}.".format(len(gaps), *means)
    return Verdict("passed", seen + f" {len(tasks) - len(gaps)} more have no solution." * (len(gaps) < len(tasks)))


def _result_of(game: Outcome) -> str:
    if game.failure:
        return f"gave {game.failure!s:.300}"
    return f"earned {game.reward:g}." + f" The tests ended with {game.reason[-200:]!r}" * bool(game.reason)


def signal(probe: Probe) -> Verdict:
    """Made-up calls seldom win, so this check only warns."""
    has_expert = probe.suite.backend.has_expert
    played = [*probe.random_games, *(probe.expert_games if has_expert else ())]
    tries = [game for game in played if _scored(game) and game.calls]
    idle = {task_id: probe.idle(task) for task_id, task in {game.task.id: game.task for game in tries}.items()}
    leads = [_lead(game, idle[game.task.id]) for game in tries if _scored(idle[game.task.id])]
    if not leads:
        raise CannotJudgeError("No game with a call had a score.")
    seen = f"Doing nothing earns {_mean([*idle.values()]):g}, and {len(tries)} games with calls earn {_mean(tries):g}."
    if max(leads) < 0:
        fix = (
            "A model that seldom wins would learn to stop calling tools. Make a game with no call earn less than a "
            "lost one, in the score or with a function in `reward_funcs`, or give the model a warm start, with "
            "`train --teacher`."
        )
        return Verdict("warning", f"Doing nothing beats every try. {seen}", fix)
    if any(leads):
        return Verdict("passed", seen)
    if has_expert:
        raise CannotJudgeError(f"{seen} The check `baselines` plays more of the expert's games.")
    fix = "Check that the score depends on the moves. If only a win pays, the model must win now and then to learn."
    return Verdict("warning", f"The reward never changed. {seen} No expert shows that more can be earned.", fix)


def baselines(probe: Probe) -> Verdict:
    tasks = probe.tasks(16)
    idle = [probe.idle(task) for task in tasks]
    nonsense = [probe.random(task, seed=200, reply=NONSENSE) for task in tasks]
    fix = "Reward progress that needs the right moves. A model would learn this shortcut instead of the game."
    rivals = {"Doing nothing": idle, "Nonsense": nonsense}
    if not probe.suite.backend.has_expert:
        for name, games in rivals.items():
            if all(game.solved for game in games):
                return Verdict("failed", f"{name} solves every task.", fix)
        seen = f"Doing nothing earns {_mean(idle):.2f}, and nonsense {_mean(nonsense):.2f}."
        raise CannotJudgeError(f"{seen} There is no expert here to compare them with.")
    for name, games in rivals.items():
        pairs = zip(probe.expert_games, games, strict=True)
        leads = [_lead(ours, theirs) for ours, theirs in pairs if _scored(ours) and _scored(theirs)]
        if not leads:
            raise CannotJudgeError("No task had a score for both the expert and a baseline.")
        if fmean(leads) <= 1e-9:
            cause = f"{name} earns {_mean(games):.2f}, and the expert {_mean(probe.expert_games):.2f}."
            # In a small game of chance, nonsense can draw level by luck. With a noisy judge, anything can.
            by_luck = (games is nonsense or probe.model_calls.calls) and max(leads) > 1e-9
            return Verdict("warning" if by_luck else "failed", cause, fix)
    means = (_mean(games) for games in (probe.expert_games, idle, nonsense))
    return Verdict("passed", "The expert earns {:.2f}, doing nothing {:.2f}, and nonsense {:.2f}.".format(*means))


def _scored(game: Outcome) -> bool:
    return game.failure is None and game.reward is not None


def _lead(game: Outcome, other: Outcome) -> float:
    return (game.reward or 0.0) - (other.reward or 0.0)


def _mean(games: list[Outcome]) -> float:
    if not (rewards := [game.reward or 0.0 for game in games if _scored(game)]):
        raise CannotJudgeError("The world gave no scores.")
    return fmean(rewards)
