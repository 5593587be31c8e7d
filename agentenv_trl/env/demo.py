"""The small game that `agentenv-trl train wordle` trains on without a GPU, as a source for the other commands."""

from typing import Any

from agentenv_trl.env import AgentEnv
from agentenv_trl.worlds.wordle import reduced_tasks

SOURCE = "agentenv_trl.env.demo:wordle"
SETTINGS = {"learning_rate": 1e-3, "max_steps": 50, "logging_steps": 5}
"""For the tiny policy on this game. At this rate it learns nothing in the support world, so other worlds get less."""


def wordle(**options: Any) -> AgentEnv:
    """Wordle with 16 words and 3 guesses."""
    return AgentEnv.local("wordle", reduced_tasks(), **options)
