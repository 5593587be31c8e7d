"""The results of a run's evaluations, game by game. They pair before with after, also in a run without traces."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from agentenv_trl.core.errors import SetupError
from agentenv_trl.rollout.results import Result
from agentenv_trl.runs import migrations, summaries
from agentenv_trl.runs.stats import Played
from agentenv_trl.runs.trace_reader import Trace, read_traces

GAMES = "games"


def write_games(folder: Path, name: str, games: Iterable[Result]) -> None:
    """`name` is that of the evaluation in the run's summary."""
    rows = [game._asdict() | {"metrics": dict(game.metrics)} for game in games]
    summaries.write_json(folder / GAMES / f"{name}.json", {"version": migrations.GAMES_VERSION, "games": rows})


def read_games(folder: Path, name: str) -> Sequence[Played]:
    """The games `before` or `after` GRPO. An earlier release kept them only among its traces."""
    if not (path := folder / GAMES / f"{name}.json").exists():
        return traced_games(folder, name)
    try:
        rows = migrations.games(json.loads(path.read_bytes()), path)["games"]
        return [Result(**row | {"metrics": tuple(row["metrics"].items())}) for row in rows]
    except SetupError:
        raise
    except summaries.UNREADABLE:
        raise SetupError(f"{path} does not hold a run's games. Delete it, and the traces are read instead.") from None


def traced_games(folder: Path, name: str) -> list[Trace]:
    """The traces of the evaluation `before` or `after` GRPO, in the folder's last run."""
    step = 0 if name == "before" else summaries.read_summary(folder).get("steps")
    traces = read_traces(folder)
    last_run = {trace.world: trace.run_number for trace in traces if trace.phase == "train"}
    played = (trace for trace in traces if (trace.phase, trace.step) == ("eval", step))
    return [trace for trace in played if trace.run_number == last_run.get(trace.world, 1)]
