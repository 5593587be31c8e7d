"""The keywords that every kind of `AgentEnv` shares."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from agentenv_trl.core.failures import FailureRule, Faults

Seconds = Annotated[float, Field(gt=0)] | None
_Count = Annotated[int, Field(ge=1)] | None


def _as_faults(given: Any) -> Faults:
    listed = given if isinstance(given, list | tuple | set) else () if given is None else (given,)
    try:
        faults = tuple(re.compile(each) if isinstance(each, str) else each for each in listed)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    for each in faults:
        if not (issubclass(each, BaseException) if isinstance(each, type) else isinstance(each, re.Pattern)):
            raise ValueError("give exception types, such as [ConnectionError], or patterns for a server's messages")
    return faults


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
    faults: Annotated[Faults, BeforeValidator(_as_faults)] = ()
    crash_reward: float = 0.0
    trace_dir: Path | None = None
    judge: Any = None

    @property
    def rule(self) -> FailureRule:
        return FailureRule(self.faults)
