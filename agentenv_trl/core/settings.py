"""The keywords that every kind of `AgentEnv` shares."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Seconds = Annotated[float, Field(gt=0)] | None
_Count = Annotated[int, Field(ge=1)] | None


class Settings(BaseModel):
    """`None` turns a deadline or a limit off."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    split: str = "train"
    tool_timeout: Seconds = 60
    reset_timeout: Seconds = 600
    score_timeout: Seconds = 600
    close_timeout: Seconds = 120
    reply_timeout: Seconds = None
    reset_retries: Annotated[int, Field(ge=0)] = 2
    max_concurrent_resets: _Count = None
    max_turns: _Count = None
    offer_end_turn: bool = True
    max_result_chars: _Count = 16_000
    old_result_chars: Annotated[int, Field(ge=0)] | None = None
    max_observation_chars: _Count = 100_000
    max_fault_rate: Annotated[float, Field(ge=0, le=1)] | None = 0.5
    fault_reward: float | None = None
    trace_dir: Path | None = None
    judge: Any = None
