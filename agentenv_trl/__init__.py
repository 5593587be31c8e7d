"""Train tool-using agents with Hugging Face TRL: you write the world, this package runs the episodes."""

import importlib
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.errors import Fault, LateReplyError, SetupError, ToolError, TooManyFaultsError, WorldError
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import tool
from agentenv_trl.core.workspace import Artifact, Workspace
from agentenv_trl.core.world import Call, Move, Score, World
from agentenv_trl.env import AgentEnv

if TYPE_CHECKING:
    from agentenv_trl.backends.fleet import Fleet, FleetWorld, Simulator
    from agentenv_trl.backends.openenv import RemoteWorld
    from agentenv_trl.backends.wrap import skip_faults
    from agentenv_trl.serve import serving
    from agentenv_trl.trl.templates import ensure_tool_template
    from agentenv_trl.trl.trainer import AgentGRPOTrainer
    from agentenv_trl.trl.warm_start import expert_dataset

# These load torch, TRL or NumPy, which take seconds, so they load on first use.
_LAZY = {
    "RemoteWorld": "backends.openenv",
    "serving": "serve",
    "skip_faults": "backends.wrap",
    "Fleet": "backends.fleet",
    "FleetWorld": "backends.fleet",
    "Simulator": "backends.fleet",
    "AgentGRPOTrainer": "trl.trainer",
    "ensure_tool_template": "trl.templates",
    "expert_dataset": "trl.warm_start",
}

__all__ = [
    "AgentEnv",
    "AgentGRPOTrainer",
    "Artifact",
    "Call",
    "Ending",
    "Fault",
    "Fleet",
    "FleetWorld",
    "LateReplyError",
    "Move",
    "Outcome",
    "RemoteWorld",
    "Score",
    "SetupError",
    "Simulator",
    "Task",
    "TooManyFaultsError",
    "ToolError",
    "Workspace",
    "World",
    "WorldError",
    "ensure_tool_template",
    "expert_dataset",
    "serving",
    "skip_faults",
    "tool",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
