"""Worlds on an OpenEnv server or a Hugging Face Space.

This speaks the protocol itself: the `openenv` package cannot be installed beside a current vLLM, its client costs a
thread for each game, and after a lost connection that client plays on in a session that was never reset.
"""

from agentenv_trl.backends.openenv.backend import connect
from agentenv_trl.backends.openenv.connection import StepResult
from agentenv_trl.backends.openenv.world import RemoteWorld

__all__ = ["RemoteWorld", "StepResult", "connect"]
