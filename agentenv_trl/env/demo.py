"""The small game that `agentenv-trl train wordle` trains on without a GPU, as a source for the other commands."""

from typing import Any

from agentenv_trl.env import AgentEnv
from agentenv_trl.worlds.wordle import reduced_tasks

SOURCE = "agentenv_trl.env.demo:wordle"


def wordle(**options: Any) -> AgentEnv:
    """Wordle with 16 words and 3 guesses."""
    return AgentEnv.local("wordle", reduced_tasks(), **options)
