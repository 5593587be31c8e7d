"""The keywords of `AgentEnv.a2e`, beside the shared settings."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from agentenv_trl.backends.address import Address, ConnectionOptions
from agentenv_trl.backends.connections import Http
from agentenv_trl.data.references import find_function

LONGEST_WAIT = 3600.0
"""This replaces a deadline that was turned off, since a host may never answer."""

# A command line can only give text. It names a function as `file.py:name`, and a list as `a,b`.
_Function = Annotated[Callable[..., Any], BeforeValidator(lambda it: find_function(it) if isinstance(it, str) else it)]
_COMMAS = BeforeValidator(lambda it: [part.strip() for part in it.split(",")] if isinstance(it, str) else it)


class SessionOptions(ConnectionOptions):
    server_kind = "an A2E host"

    auth_token: str = Field("", repr=False, coerce_numbers_to_str=True)
    request_timeout: Annotated[float, Field(gt=0)] = 30

    def reach(self, url: str) -> Address:
        """The host's address. If it is a Space, or `wake_timeout` is set, this waits until the host is up."""
        address = Address(url, self)
        if address.is_space or self.wake_timeout is not None:
            with contextlib.closing(Http(address)) as http:
                http.wake()
        return address


class A2EOptions(SessionOptions):
    env_name: str = "default"
    actions: Annotated[tuple[_Function, ...], _COMMAS] = ()
    host_tools: bool | Annotated[tuple[str, ...], _COMMAS] = True
    mistakes: Annotated[frozenset[str], _COMMAS] = frozenset()
    observe: bool = True
    needs_reply: bool = False
    render: _Function | None = None
    on_push: _Function | None = None
    push_rewards: bool = True
    score: _Function | None = None
    data_root: Annotated[str, Field(min_length=1)] | None = None
    collect: str | None = None
    collect_bytes: Annotated[int, Field(ge=0)] = 0
    batch_step: Literal["auto", "host", "session", "off"] = "auto"
