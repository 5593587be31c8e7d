"""`AgentEnv.wrap`: a plain TRL environment class, unchanged, played as a world."""

from agentenv_trl.backends.wrap.backend import adapt
from agentenv_trl.backends.wrap.rewards import skip_faults

__all__ = ["adapt", "skip_faults"]
