"""What a world served by this package adds to OpenEnv's messages, so that it plays exactly as it does locally.

It all sits under one key, of a task's description or of the `metadata` that every action and observation may carry.
Other clients can ignore it.
"""

from typing import Any, Literal

from pydantic import BaseModel

KEY = "agentenv_trl"
VERSION = 1


class TaskFacts(BaseModel):
    """What a client must know of a task before it plays. The task's `config`, files and seed are never among it."""

    version: int = VERSION
    prompt: Any
    turns: tuple[str, ...] = ()
    max_calls: int | None = None
    observes: bool = False
    needs_reply: bool = False
    timeouts: dict[str, float] = {}
    """The deadlines of the tools that the server times itself."""


class Request(BaseModel):
    """Sent with an action. The server then answers a game's last call at once, and we ask for the score later."""

    number: int
    kind: Literal["call", "reply", "score"] = "call"
    refused: list[tuple[str, Any]] = []
    """Calls that the client turned down by itself. They count for `max_calls`, and a judge may read them."""
    final_reply: bool = False


class Report(BaseModel):
    """Sent with an observation."""

    number: int = 0
    text: str = ""
    mistake: bool = False
    ending: str | None = None
    fault: str | None = None
    """Only the cause is sent, since a fault's message may quote the task's `config`."""
    solved: bool | None = None
    metrics: dict[str, float] = {}
    reason: str = ""
    rewards: list[float] = []
    """What the world gave this call or reply through `add_reward`. The episode's last `reward` includes it."""
    tools: list[dict[str, Any]] | None = None
