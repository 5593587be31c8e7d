"""Train tool-using agents with Hugging Face TRL: you write the world, this package runs the episodes."""

import importlib
from typing import TYPE_CHECKING, Any

from agentenv_trl.agent.endpoint import Endpoint
from agentenv_trl.core.errors import SetupError, TeacherError, ToolError, WorldError
from agentenv_trl.core.failures import Crash, Fault
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.score import Score
from agentenv_trl.core.signatures import tool
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Call, Move, World
from agentenv_trl.env import AgentEnv
from agentenv_trl.kit.graders import grader
from agentenv_trl.kit.judge import Judge
from agentenv_trl.kit.sandbox import Sandbox, SandboxWorld
from agentenv_trl.kit.user import SimulatedUser
from agentenv_trl.kit.workspace import Artifact, Workspace
from agentenv_trl.rollout.by_hand import LateReplyError
from agentenv_trl.rollout.health import TooManyFaultsError
from agentenv_trl.workers.calls import on_main_thread

if TYPE_CHECKING:
    from agentenv_trl.backends.fleet import Fleet, FleetWorld, Simulator
    from agentenv_trl.backends.openenv import RemoteWorld
    from agentenv_trl.chat.templates import ensure_tool_template
    from agentenv_trl.env.rewards import outcomes_of, skip_faults
    from agentenv_trl.inspect.checks import check
    from agentenv_trl.inspect.evaluation import evaluate
    from agentenv_trl.inspect.evaluation.comparison import compare
    from agentenv_trl.inspect.playing import play
    from agentenv_trl.inspect.reports import report
    from agentenv_trl.inspect.training_data import filter_by_pass_rate, good_episodes, sft_from_traces
    from agentenv_trl.runs.trace_reader import read_traces
    from agentenv_trl.serve import serving
    from agentenv_trl.trl.trainer import AgentGRPOTrainer
    from agentenv_trl.trl.warm_start import expert_dataset

# These load torch, TRL or NumPy, which take seconds, so they load on first use.
_LAZY = {
    "check": "inspect.checks",
    "compare": "inspect.evaluation.comparison",
    "evaluate": "inspect.evaluation",
    "filter_by_pass_rate": "inspect.training_data",
    "good_episodes": "inspect.training_data",
    "play": "inspect.playing",
    "read_traces": "runs.trace_reader",
    "report": "inspect.reports",
    "sft_from_traces": "inspect.training_data",
    "RemoteWorld": "backends.openenv",
    "serving": "serve",
    "outcomes_of": "env.rewards",
    "skip_faults": "env.rewards",
    "Fleet": "backends.fleet",
    "FleetWorld": "backends.fleet",
    "Simulator": "backends.fleet",
    "AgentGRPOTrainer": "trl.trainer",
    "ensure_tool_template": "chat.templates",
    "expert_dataset": "trl.warm_start",
}

__all__ = [
    "AgentEnv",
    "AgentGRPOTrainer",
    "Artifact",
    "Call",
    "Crash",
    "Ending",
    "Endpoint",
    "Fault",
    "Fleet",
    "FleetWorld",
    "Judge",
    "LateReplyError",
    "Move",
    "Outcome",
    "RemoteWorld",
    "Sandbox",
    "SandboxWorld",
    "Score",
    "SetupError",
    "SimulatedUser",
    "Simulator",
    "Task",
    "TeacherError",
    "TooManyFaultsError",
    "ToolError",
    "Workspace",
    "World",
    "WorldError",
    "check",
    "compare",
    "ensure_tool_template",
    "evaluate",
    "expert_dataset",
    "filter_by_pass_rate",
    "good_episodes",
    "grader",
    "on_main_thread",
    "outcomes_of",
    "play",
    "read_traces",
    "report",
    "serving",
    "sft_from_traces",
    "skip_faults",
    "tool",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
