"""What to do with a finished run: look at its games, and keep its model."""

import importlib
import json
import os
import shutil
from pathlib import Path

from huggingface_hub import HfApi

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.recipe.hub import open_repository
from agentenv_trl.runs.as_trained import keep_as_trained
from agentenv_trl.runs.games import traced_games
from agentenv_trl.runs.summaries import read_summary
from agentenv_trl.runs.trace_reader import Trace

_DRIVE = Path("/content/drive")


def show_games(folder: str | os.PathLike[str], tasks: int = 3) -> None:
    """Print the same tasks as they were played before and after GRPO."""
    games = {when: {trace.task_id: trace for trace in traced_games(Path(folder), when)} for when in ("before", "after")}
    for task_id in list(games["before"])[:tasks]:
        for when, by_task in games.items():
            if task_id in by_task:
                _show(by_task[task_id], when)
        print()


def _show(trace: Trace, when: str) -> None:
    reward = f"unscored ({trace.fault})" if trace.reward is None else f"reward {trace.reward:.2f}"
    print(printable(f"{trace.task_id}, {when} GRPO: {reward}, {trace.ending}"))
    for call in trace.transcript().calls:
        print(printable(f"  {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)}) -> {call['result']}"))


def save_run(folder: str | os.PathLike[str], drive_folder: str = "", hub_repo: str = "") -> None:
    """Copy a run to a folder of Google Drive, or an absolute path, and its model to a private Hub repository."""
    source = Path(folder)
    if "steps" not in read_summary(source):
        raise SetupError(f"{source} holds no finished run. Train first.")
    if drive_folder:
        target = Path(drive_folder) if Path(drive_folder).is_absolute() else _mounted_drive() / drive_folder
        shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoint-*"))
        print(f"Copied to {target}")
    if hub_repo:
        repo = open_repository(hub_repo)
        keep_as_trained(source, source)
        # The report and the traces hold transcripts, which a model's repository should not publish.
        HfApi().upload_folder(repo_id=repo.repo_id, folder_path=source, ignore_patterns=["*/*", "report.html"])
        print(f"Uploaded to {repo}")
    if not (drive_folder or hub_repo):
        print(f"The run is in {source}. To keep it beyond this machine, set a Drive folder or a Hub repository.")


def _mounted_drive() -> Path:
    try:
        drive = importlib.import_module("google.colab.drive")
    except ImportError:
        raise SetupError("Google Drive can be mounted only on Colab. Give an absolute path to copy to.") from None
    drive.mount(str(_DRIVE))
    return _DRIVE / "MyDrive"
