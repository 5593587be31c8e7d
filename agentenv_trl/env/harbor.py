"""Joins a folder of Harbor's tasks to whatever plays them: the model with `bash`, or an agent program."""

import os
from typing import Any

from agentenv_trl.backends.command import CommandOptions, ProgramSource
from agentenv_trl.backends.command.programs import program_of
from agentenv_trl.backends.harbor.backend import HarborCommandBackend, load_folder
from agentenv_trl.backends.harbor.world import HarborOptions
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.env.options import checked_agent_options, checked_options, take_settings
from agentenv_trl.runs.digests import files_digest


def open_harbor(
    folder: str | os.PathLike[str], agent: ProgramSource | None, options: dict[str, Any]
) -> tuple[Backend, list[Task], Settings]:
    # Each task sets the time for its own tests and its own healthcheck.
    options = {"name": "Harbor", "score_timeout": None, "reset_timeout": None} | options
    if agent is None:
        settings = take_settings(options)
    else:  # Building may take long, so a mistake here should show first.
        agent = program_of(agent)
        given = {key: options.pop(key) for key in Settings.model_fields | CommandOptions.model_fields if key in options}
        command_options, settings = checked_agent_options(CommandOptions, given)
    worlds = load_folder(folder, checked_options(HarborOptions, options), settings)
    # The digest lets a resumed run notice a changed task, wherever the folder now lies.
    tasks = [
        Task(id=each.id, split=each.split, prompt=each.instruction, config={"digest": files_digest(each.path)})
        for each in worlds.folders.values()
    ]
    return worlds if agent is None else HarborCommandBackend(agent, worlds, command_options, settings), tasks, settings
