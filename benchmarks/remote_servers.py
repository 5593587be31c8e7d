"""Servers for the remote benchmarks. Each runs in a process of its own, so that its threads are not the client's."""

import subprocess
import sys
from pathlib import Path
from typing import Any, Self


class ServerProcess:
    """Runs `python -m MODULE ARGUMENTS PORT`, which must call `run`."""

    def __init__(self, *command: str) -> None:
        self._command, self.port = command, 0

    def __enter__(self) -> Self:
        self._start()
        assert self._process.stdout is not None
        self.port = int(self._process.stdout.readline().rpartition(":")[2])
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def restart(self) -> None:
        """Kill it, and start another on the same port without waiting for that one."""
        self.__exit__()
        self._start()

    def _start(self) -> None:
        command = [sys.executable, "-m", *self._command, str(self.port)]
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)


def run(app: Any, port: int) -> None:
    from agentenv_trl.serve.server import UvicornServer

    # OpenEnv logs a traceback for each client that is cut off.
    runner = UvicornServer(app, "127.0.0.1", port, log_level="critical")
    print(runner.url, flush=True)
    runner.run_here()


def plain_app(game: type, action: type) -> Any:
    """A server made with `openenv` alone. A `game` has `reset(start)`, `step(action) -> (text, reward, done)`."""
    from fastapi import FastAPI
    from openenv.core.env_server.http_server import HTTPEnvServer
    from openenv.core.env_server.interfaces import Environment
    from openenv.core.env_server.types import Observation, State

    class Text(Observation):
        text: str = ""

    class Plain(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, start: int = 0, **kwargs: Any) -> Text:
            self.game = game()
            self.game.reset(start)
            return Text()

        def step(self, action: Any, **kwargs: Any) -> Text:
            text, reward, done = self.game.step(action)
            return Text(text=text, reward=reward, done=done)

    app = FastAPI()
    app.state.server = HTTPEnvServer(Plain, action, Text, max_concurrent_envs=1024)
    app.state.server.register_routes(app)
    return app
