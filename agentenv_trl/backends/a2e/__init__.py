"""Worlds on a host that speaks A2E 1.0 over HTTP."""

from agentenv_trl.backends.a2e.backend import connect
from agentenv_trl.backends.a2e.data import HostWorkspace
from agentenv_trl.backends.a2e.protocol import Push
from agentenv_trl.backends.a2e.world import Playthrough

__all__ = ["HostWorkspace", "Playthrough", "Push", "connect"]
