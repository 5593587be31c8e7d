"""One session with one MCP server, through version 1 or 2 of the `mcp` package."""

import asyncio
import contextlib
import json
import os
import shutil
import uuid
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import Any

from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

from agentenv_trl.backends.mcp.config import Server, is_script
from agentenv_trl.core import deadline
from agentenv_trl.core.errors import SetupError, ToolError, WorldError
from agentenv_trl.core.janitor import make_log

_CONNECTION_CLOSED = -32000
_PING_SECONDS = 10
_BAD_REQUEST_STATUSES = (400, 413, 422)
_HTTP_FAILURE = uuid.uuid4().hex
"""It marks an error that we made from an HTTP status. No server can send it."""
_MAX_PAGES = 1000
_LOG_BYTES = 1000


class McpConnection:
    """The package's contexts must be left by the task that entered them, so a task of its own holds the session."""

    def __init__(self, name: str, server: Server, workspace: Path) -> None:
        self.name, self._server, self._workspace = name, server.filled(workspace), workspace
        self._log = make_log()
        self.is_program = server.url is None
        self._session: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._http_error = self._last_words = ""
        self._calls_running = 0
        self._holder = asyncio.create_task(self._hold())

    async def list_tools(self) -> list[dict[str, Any]]:
        session = await self._unless_lost(asyncio.shield(self._session))
        tools: list[dict[str, Any]] = []
        cursor: Any = None
        for _ in range(_MAX_PAGES):
            params = None if cursor is None else types.PaginatedRequestParams(cursor=cursor)
            try:
                page = _as_sent(await self._unless_lost(session.list_tools(params=params)))
            except Exception as error:
                if cursor is None and _code_of(error) == types.METHOD_NOT_FOUND:
                    return []  # This server has only resources or prompts.
                raise
            tools += page["tools"]
            if not (cursor := page.get("nextCursor")):
                return tools
        raise SetupError(f"The MCP server {self.name!r} lists tools without end. Mend its `nextCursor`.")

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """An error from a server that is still there is a `ToolError`: many servers refuse a bad call that way."""
        self._calls_running += 1
        try:
            return _as_sent(await self._unless_lost(self._session.result().call_tool(name, arguments)))
        except Exception as error:
            if (refusal := getattr(error, "error", None)) is None:
                raise
        finally:
            self._calls_running -= 1
        if refusal.data == _HTTP_FAILURE:
            raise WorldError(f"the MCP server {self.name!r} failed a call with {refusal.message}", "server_error")
        await self.check_alive()
        raise ToolError(refusal.message)

    async def check_alive(self) -> None:
        """A shared server may be too busy with another episode's call to answer, and is then still alive."""
        if not (await self.answers() or self._calls_running):
            raise self._lost()

    async def answers(self) -> bool:
        """Whether a ping is answered in time. A connection that has ended raises a `WorldError`."""
        try:
            async with deadline.within(_PING_SECONDS):
                await self._unless_lost(self._session.result().send_ping())
        except TimeoutError:
            return False
        except Exception as error:
            if _code_of(error) == _CONNECTION_CLOSED or self._http_error:  # Any other error is an answer.
                raise self._lost() from error
        return True

    async def close(self) -> None:
        self._closing.set()
        await asyncio.wait([self._holder])

    async def _unless_lost(self, request: Awaitable[Any]) -> Any:
        answer = asyncio.ensure_future(request)
        try:
            await asyncio.wait([answer, self._holder], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise self._lost()
            return answer.result()
        finally:
            answer.cancel()

    def _lost(self) -> WorldError:
        words = " ".join(filter(None, (self._http_error, self._last_words or self._logged())))
        return WorldError(f"the MCP server {self.name!r} does not answer. {words}".strip(), "connection_lost")

    def _logged(self) -> str:
        if self._log.closed:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace").strip()

    async def _hold(self) -> None:
        problem: BaseException | None = None
        try:
            async with self._transport() as streams, ClientSession(*streams[:2]) as session:
                greeting, closing = asyncio.create_task(session.initialize()), asyncio.create_task(self._closing.wait())
                try:
                    await asyncio.wait([greeting, closing], return_when=asyncio.FIRST_COMPLETED)
                    if greeting.done():
                        greeting.result()
                        self._session.set_result(session)
                        await closing
                finally:
                    greeting.cancel()
                    closing.cancel()
        except Exception as error:
            problem = error
        while isinstance(problem, BaseExceptionGroup):
            problem = problem.exceptions[0]
        self._last_words = (f"{type(problem).__name__}: {problem}\n" if problem else "") + self._logged()
        self._log.close()

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        server = self._server
        if server.url is not None:
            async with create_mcp_http_client(server.headers) as http:
                http.event_hooks["response"].append(self._note_status)
                async with streamable_http_client(server.url, http_client=http) as streams:
                    yield streams
            return
        # The server starts in the workspace, where the paths that the user wrote for their own folder lead nowhere.
        command = shutil.which(os.path.expanduser(server.command or ""), path=server.env.get("PATH"))
        if command is None:
            raise FileNotFoundError(f"There is no command {server.command!r}. Install it, or give its whole path.")
        arguments = server.args if server.cwd else list(map(_absolute_if_script, server.args))
        folder = server.cwd or self._workspace
        parameters = StdioServerParameters(command=os.path.abspath(command), args=arguments, env=server.env, cwd=folder)
        async with stdio_client(parameters, self._log) as streams:
            yield streams

    async def _note_status(self, response: Any) -> None:
        """Version 1 of the package ends its session at any failure of HTTP, and version 2 takes each for a refusal."""
        if response.request.method != "POST" or (status := response.status_code) < 400:
            return
        request = json.loads(response.request.content)
        if request.get("method") == "tools/call":
            await _turn_into_error(response, request["id"])
        else:
            self._http_error = f"It answered with HTTP status {status}."


async def _turn_into_error(response: Any, request_id: Any) -> None:
    """As the protocol's own error, a status ends this call alone. The model's arguments can cause a bad request."""
    new_response = type(response)  # The package's versions use different HTTP libraries.
    original = new_response(response.status_code, headers=response.headers, stream=response.stream)
    await original.aread()
    error = {
        "code": types.INVALID_PARAMS,
        "message": f"HTTP status {original.status_code}. {original.text:.1000}".strip(),
        "data": None if original.status_code in _BAD_REQUEST_STATUSES else _HTTP_FAILURE,
    }
    refusal = new_response(200, json={"jsonrpc": "2.0", "id": request_id, "error": error})
    response.status_code, response.headers, response.stream = refusal.status_code, refusal.headers, refusal.stream


def _code_of(error: Exception) -> int:
    """An error that is not the protocol's own counts as a closed connection."""
    return getattr(getattr(error, "error", None), "code", _CONNECTION_CLOSED)


def _absolute_if_script(argument: str) -> str:
    """Any other relative path stays in the workspace, so that `--db-path shop.db` is each episode's own."""
    return os.path.abspath(argument) if is_script(argument) else argument


def _as_sent(result: Any) -> dict[str, Any]:
    """The package's versions name the fields differently, and the protocol's own names suit both."""
    return dict(result.model_dump(mode="json", by_alias=True, exclude_unset=True))
