"""The keywords of `AgentEnv.a2e`, beside the shared settings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import httpx
from pydantic import BaseModel, ConfigDict, Field, field_validator

from agentenv_trl.backends import wire
from agentenv_trl.core.settings import Settings
from agentenv_trl.keywords import checked_keywords

LONGEST_WAIT = 3600.0
"""Stands in for a deadline that was turned off, since a host may never answer."""


class Address(BaseModel):
    """How to reach a host."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    url: str
    auth_token: str = Field("", repr=False)
    headers: dict[str, str] = Field({}, repr=False)
    request_timeout: Annotated[float, Field(gt=0)] = 30

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            raise ValueError("give an address such as http://localhost:8765")
        return url

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        address = checked_keywords(
            cls,
            keywords,
            unknown="A2E has no option {name!r}.",
            wrong="The A2E option `{name}` is wrong: {why}.",
            also_known=Settings.model_fields,
        )
        wire.check_url(address.url)
        wire.check_headers(address.headers)
        return address


class Options(Address):
    env_name: str = "default"
    actions: tuple[Callable[..., Any], ...] = ()
    host_tools: bool | tuple[str, ...] = True
    mistakes: frozenset[str] = frozenset()
    observe: bool = True
    needs_reply: bool = False
    render: Callable[[Any], Any] | None = None
    on_push: Callable[..., Any] | None = None
    push_rewards: bool = True
    score: Callable[..., Any] | None = None
    data_root: Annotated[str, Field(min_length=1)] | None = None
    collect: str | None = None
    collect_bytes: Annotated[int, Field(ge=0)] = 0
    batch_step: Literal["auto", "host", "session", "off"] = "auto"
