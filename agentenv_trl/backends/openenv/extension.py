"""What a world served by this package adds to OpenEnv's messages, so that it plays exactly as it does locally.

It all sits under one key, of a task's description or of the `metadata` that every action and observation may carry.
Other clients can ignore it.
"""

import base64
from typing import Any, Literal

from pydantic import BaseModel

from agentenv_trl.core.images import Picture, picture_in, pictures_of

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
    has_own_end: bool = False
    defines_solved: bool = True
    timeouts: dict[str, float] = {}
    """The deadlines of the tools that the server times itself."""


class ExtensionRequest(BaseModel):
    """Sent with an action. The server then answers a game's last call at once, and we ask for the score later."""

    number: int
    kind: Literal["call", "reply", "score"] = "call"
    refused: list[tuple[str, Any]] = []
    """Calls that the client turned down by itself. They count for `max_calls`, and a judge may read them."""
    final_reply: bool = False


class ExtensionResponse(BaseModel):
    """Sent with an observation."""

    number: int = 0
    text: str = ""
    images: list[str] = []
    """In base64, those whose labels stand in `text`."""
    mistake: bool = False
    ending: str | None = None
    fault: str | None = None
    """Only the cause is sent, since a fault's message may quote the task's `config`."""
    crash: str | None = None
    """Its type."""
    incomplete: bool = False
    """Whether a part of the reward is missing, or the model's own move cut the game short."""
    solved: bool | None = None
    metrics: dict[str, float] = {}
    reason: str = ""
    rewards: list[float] = []
    """What the world gave this call or reply through `add_reward`. The episode's last `reward` includes it."""
    tools: list[dict[str, Any]] | None = None

    @classmethod
    def saying(cls, text: str, **fields: Any) -> "ExtensionResponse":
        images = [base64.b64encode(picture.data).decode() for picture in pictures_of(text).values()]
        return cls(text=text, images=images, **fields)

    @property
    def pictures(self) -> dict[str, Picture]:
        pictures = (picture_in({"type": "image", "image": base64.b64decode(data)}) for data in self.images)
        return {picture.label: picture for picture in pictures if picture}
