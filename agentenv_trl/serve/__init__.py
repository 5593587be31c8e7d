"""Serves worlds as an OpenEnv server, through the real `openenv` package (extra `serve`)."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.hosts import is_loopback
from agentenv_trl.data.bundles import LocalSource
from agentenv_trl.data.rows import TaskInput
from agentenv_trl.env import AgentEnv
from agentenv_trl.utils import extras

if TYPE_CHECKING:
    from fastapi import FastAPI

    from agentenv_trl.serve.server import UvicornServer

__all__ = ["build_app", "serve", "serving"]

DEFAULT_MAX_SESSIONS = 512


def build_app(env: AgentEnv, token: str | None = None, max_sessions: int | None = None) -> "FastAPI":
    """An ASGI app that serves `env`. Its shutdown waits for every teardown, and leaves `env` itself open.

    Args:
        token: The bearer token that clients must send.
        max_sessions: How many games at once; by default the variable `MAX_CONCURRENT_ENVS`, or 512.
    """
    extras.require("openenv", "serve")
    from fastapi import FastAPI
    from openenv.core.env_server.http_server import HTTPEnvServer
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
    from openenv.core.env_server.types import Observation

    from agentenv_trl.serve.listing import TaskListing
    from agentenv_trl.serve.server import Guard
    from agentenv_trl.serve.session import Episodes, ServedSession

    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise SetupError("A token must be printable ASCII without spaces, and not empty. Leave it out to need none.")
    listing, episodes = TaskListing(env), Episodes()
    server = HTTPEnvServer(
        partial(ServedSession, listing, episodes),
        CallToolAction,
        CallToolObservation,
        max_concurrent_envs=_capacity(max_sessions),
        env_name=listing.name,
        reset_observation_cls=Observation,
    )
    app = FastAPI(title=listing.name, version="1.0.0")
    server.register_routes(app)
    app.add_middleware(Guard, token=token)
    app.router.on_shutdown.append(episodes.close)
    app.state.server, app.state.episodes = server, episodes
    return app


def serve(
    source: AgentEnv | LocalSource,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_sessions: int | None = None,
    *,
    tasks: TaskInput | None = None,
    **options: Any,
) -> None:
    """Serve until Ctrl-C or SIGTERM, then wait for the teardowns. `tasks` and `options` go to `AgentEnv.open`."""
    with _opened(source, tasks, options) as env:
        server = _server(env, host, port, token, max_sessions)
        print(f"Serving {len(env.tasks)} tasks at {server.url}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.run_here()


@contextlib.contextmanager
def serving(
    source: AgentEnv | LocalSource,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    max_sessions: int | None = None,
    *,
    tasks: TaskInput | None = None,
    **options: Any,
) -> Iterator[str]:
    """Serve in the background of a notebook or a test, on a free port by default, and yield the URL."""
    with _opened(source, tasks, options) as env, _server(env, host, port, token, max_sessions).in_background() as url:
        yield url


def _opened(
    source: AgentEnv | LocalSource, tasks: TaskInput | None, options: dict[str, Any]
) -> contextlib.AbstractContextManager[AgentEnv]:
    extras.require("openenv", "serve")
    if not isinstance(source, AgentEnv):
        return AgentEnv.open(source, tasks, **options)
    if tasks is not None or options:
        raise SetupError("This AgentEnv has its tasks and options already. Pass them where you make it.")
    return contextlib.nullcontext(source)


def _server(env: AgentEnv, host: str, port: int, token: str | None, max_sessions: int | None) -> "UvicornServer":
    from agentenv_trl.serve.server import UvicornServer

    app = build_app(env, token, max_sessions)
    if token is None and not is_loopback(host):
        logger.warning("Anyone who can reach %s can play this world and run its tools. Give the server a token.", host)
    return UvicornServer(app, host, port, on_stop=app.state.episodes.abort)


def _capacity(max_sessions: int | None) -> int:
    given = (os.environ.get("MAX_CONCURRENT_ENVS") or DEFAULT_MAX_SESSIONS) if max_sessions is None else max_sessions
    if not str(given).isdecimal() or int(given) < 1:
        raise SetupError(f"`max_sessions`, or MAX_CONCURRENT_ENVS, must be a whole number from 1, not {given!r}.")
    return int(given)
