"""The keywords that `AgentEnv(url, ...)` takes beside the shared ones."""

import re
from typing import Annotated, Literal

from pydantic import Field

from agentenv_trl.backends.address import ConnectionOptions


class OpenEnvOptions(ConnectionOptions):
    server_kind = "an OpenEnv server"

    reward: Literal["last", "sum"] | None = None
    """It must be given for a server that pays before its last step."""
    observe: bool | None = None
    """Whether the reset's observation joins the prompt. By default, where a task has no prompt of its own."""
    full_timeout: Annotated[float, Field(ge=0)] = 120
    max_connection_age: Annotated[float, Field(gt=0)] | None = None
    """Keep a connection for later games until it is this old. By default, every game has a new one."""
    probe_each_task: bool = False
    mistakes: re.Pattern[str] | None = None
    """Exceptions on the server whose message matches are the model's doing."""
