"""Servers made with the real `openenv` package, and a stand-in that answers as a test scripts it."""

import contextlib
import json
import random
import socket
import threading
from collections import Counter
from functools import partial
from typing import Literal

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import HTTPEnvServer
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import (
    CallToolAction,
    CallToolObservation,
    ListToolsAction,
    ListToolsObservation,
)
from openenv.core.env_server.types import Action, Observation, State
from pydantic import Field, field_validator
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from agentenv_trl import Task
from agentenv_trl.serve.server import UvicornServer

TASKS = [Task(id=f"to-{n}", prompt=f"Count to {n}.", config={"target": n}) for n in (3, 4, 5, 6)]


class Add(Action):
    """Add to the counter."""

    amount: int = Field(ge=1, description="How much.")
    trick: Literal["none", "crash", "illegal", "bad_observation", "picky"] = "none"

    @field_validator("trick")
    @classmethod
    def _picky(cls, trick):
        if trick == "picky":
            raise ValueError("not that one")
        return trick


class Count(Observation):
    text: str


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    @property
    def state(self):
        return State()


class Counting(Base):
    """Takes plain actions. Each pays 0.25, and one that hits the target pays 1."""

    def reset(self, seed=None, target=3, lucky=False, **kwargs):
        self.seen["resets"] += 1
        self.count, self.target = 0, target
        return Count(text=f"target {target}, luck {random.Random(None if lucky else seed).random()}")

    def step(self, action, **kwargs):
        self.seen["steps"] += 1
        if action.trick in ("crash", "illegal"):
            raise RuntimeError("Illegal move" if action.trick == "illegal" else "disk full")
        self.count += action.amount
        text = None if action.trick == "bad_observation" else f"count = {self.count}"
        return Count(text=text, reward=1 if self.count == self.target else 0.25, done=self.count >= self.target)


NOTE_SCHEMA = {
    "type": "object",
    "title": "Note",
    "properties": {"self": {"$ref": "#/$defs/Word"}, "kind": {"enum": ["a", "b"]}, "x-y": {"type": "number"}},
    "required": ["self"],
    "$defs": {"Word": {"type": "string", "maxLength": 5}},
}


def listed(name, description="", schema=None):
    return {"name": name, "description": description, "input_schema": schema or {"type": "object", "properties": {}}}


class Interview(Base):
    """Has a Task API, two turns and `end_turn`, in the shapes of agentenv-framework. Task 1 has one more tool."""

    def list_splits(self):
        return ["all"]

    def list_tasks(self, split):
        return [{"id": f"q{n}", "prompt": f"Question {n}?", "system_prompt": "Be brief.", "key": "42"} for n in (0, 1)]

    def reset(self, split=None, index=None, **kwargs):
        self.index, self.replies = index, []
        return Observation(metadata={"prompt": f"Question {index}?"})

    def step(self, action, **kwargs):
        if isinstance(action, ListToolsAction):
            end_turn = listed("end_turn", schema={"type": "object", "properties": {"response": {"type": "string"}}})
            tools = [listed("note", '"""; raise SystemExit #', NOTE_SCHEMA), listed("get_reward"), listed("fail")]
            return ListToolsObservation(tools=[*tools, end_turn, *[listed("extra")] * self.index])
        answer = partial(CallToolObservation, tool_name=action.tool_name)
        if action.tool_name == "fail":
            return answer(error={"error_type": action.arguments["kind"], "message": "no such page"})
        if action.tool_name != "end_turn":
            return answer(result={"content": [{"type": "text", "text": f"{action.tool_name} {action.arguments}"}]})
        self.replies.append(action.arguments["response"])
        if self.replies[-1] == "break":
            return answer(done=True, metadata={"status": "error", "error": "the judge is down"})
        if len(self.replies) == 1:
            return answer(result={"prompt": "Sure?", "system_prompt": None})
        return answer(done=True, reward=self.replies.count("yes") / 2)


class Echo(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self, seen):
        mcp = FastMCP("echo")

        @mcp.tool
        def shout(message: str) -> str:
            """Say it louder."""
            if not message:
                raise ValueError("nothing to say")
            return message.upper()

        super().__init__(mcp)

    def reset(self, **kwargs):
        return Observation(metadata={"status": "ready", "message": "Say something."})

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError


class Running:
    def __init__(self, url, server, seen):
        self.url, self.server, self.seen = url, server, seen


@contextlib.contextmanager
def plain(kind=Counting, action=None, sessions=64, port=0, wrap=lambda app: app, **config):
    seen, app = Counter(), FastAPI()
    action = action or (Add if issubclass(kind, Counting) else CallToolAction)
    server = HTTPEnvServer(partial(kind, seen), action, Observation, sessions, env_name=kind.__name__)
    server.register_routes(app)

    async def counted(scope, receive, send):
        seen[scope["type"]] += 1
        await app(scope, receive, send)

    with UvicornServer(wrap(counted), "127.0.0.1", port, **config).in_background() as url:
        yield Running(url, server, seen)


def observation(reward=None, done=False, **fields):
    return json.dumps({"type": "observation", "data": {"observation": fields, "reward": reward, "done": done}})


def error(code, **data):
    return json.dumps({"type": "error", "data": {"code": code, "message": code, **data}})


@contextlib.contextmanager
def scripted(on_call, tools=("act",), on_reset=lambda socket: socket.send(observation())):
    """A server without HTTP routes, whose answer to each call is up to `on_call(socket, arguments)`."""

    def session(socket):
        with contextlib.suppress(ConnectionClosed):
            for message in map(json.loads, socket):
                if message["type"] == "close":
                    return
                if message["type"] == "reset":
                    on_reset(socket)
                elif message["type"] == "state":
                    socket.send('{"type": "state", "data": {}}')
                elif message["data"]["type"] == "list_tools":
                    socket.send(observation(tools=[listed(t) if isinstance(t, str) else t for t in tools]))
                else:
                    on_call(socket, message["data"]["arguments"])

    def no_routes(connection, request):
        return None if request.path == "/ws" else connection.respond(404, "")

    with serve(session, "127.0.0.1", 0, process_request=no_routes) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
    thread.join()


@contextlib.contextmanager
def relay(url):
    """Yields a URL that leads to `url`, and an event. Once that is set, connections stay open and carry nothing."""
    silent, sockets = threading.Event(), []

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not silent.is_set():
                    target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
                sockets.extend(pair)
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", silent
    finally:
        for each in (listener, *sockets):
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def play(env, task_id, *calls):
    """The outcome of these calls, each a name and its arguments."""
    with env.episode(task_id) as episode:
        for name, arguments in calls:
            episode.call(name, **arguments)
        return episode.result()


def results(outcome):
    return [call.result for call in outcome.calls]
