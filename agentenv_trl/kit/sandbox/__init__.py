"""Runs a model's Python and shell commands apart from the trainer. Whatever they do, a call returns a text."""

import os
import threading
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from agentenv_trl.core.errors import SetupError, ToolError, WorldError
from agentenv_trl.core.folder import before_removal
from agentenv_trl.core.signatures import tool
from agentenv_trl.core.world import World
from agentenv_trl.kit.sandbox.process import SandboxProcess
from agentenv_trl.utils.keywords import checked_keywords

_MB = 2**20
_LOST = "All its processes were ended, and Python's variables are lost."
_RESTARTED = "[Python was started anew before this call, and its variables are lost.]"


class Limits(BaseModel):
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 10
    memory: Annotated[int, Field(ge=32 * _MB)] = 1024 * _MB
    processes: Annotated[int, Field(ge=2)] = 64
    disk: Annotated[int, Field(ge=2**16)] = 256 * _MB
    max_output: Annotated[int, Field(ge=100)] = 8000


class Output(str):
    """What a call printed, with a last line if it failed. `status` is 0 on success, and `None` if it was cut off."""

    status: int | None


class Sandbox:
    """It starts at its first call, and ends at `close`, or when its episode's workspace is removed.

    Args:
        workspace: The one folder that the code can write to. It sees it as `/workspace`.
        isolated: `False` runs the code with your own rights, files and network.
        limits: `timeout` in seconds; `memory`, `disk` and `max_output` in bytes; and `processes`.
    """

    def __init__(self, workspace: str | os.PathLike[str], *, isolated: bool = True, **limits: Any) -> None:
        unknown, wrong = (
            "A Sandbox has no limit {name!r}.",
            "The sandbox's `{name}` is wrong: {why}. Sizes are in bytes.",
        )
        self.limits = checked_keywords(Limits, limits, unknown=unknown, wrong=wrong, unknown_error=SetupError)
        self.workspace, self.isolated = Path(workspace).resolve(), isolated
        if not self.workspace.is_dir():
            raise SetupError(f"A Sandbox needs a folder that exists, such as `self.workspace`, not {workspace}.")
        self._one_at_a_time = threading.Lock()
        self._process: SandboxProcess | None = None
        self._is_closed = False
        before_removal(self.workspace, self.close)

    def python(self, code: str) -> Output:
        """Run code as a notebook's cell: variables last between calls, and a last expression is printed."""
        return self._run("python", code)

    def bash(self, command: str) -> Output:
        """Run a command in a new shell, in the workspace."""
        return self._run("bash", command)

    def start(self) -> None:
        """Start it now, which raises a `SetupError` if this machine cannot isolate it."""
        if self._is_closed:
            raise WorldError("the sandbox is closed", "sandbox_closed")
        self._process = self._process or SandboxProcess(self.workspace, self.isolated, dict(self.limits))

    def close(self) -> None:
        self._is_closed = True
        if (process := self._process) is not None:
            process.kill()  # This also ends a call that is running on another thread.
        with self._one_at_a_time:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stop(self) -> None:
        if self._process is not None:
            self._process.end()
        self._process = None

    def _run(self, kind: str, source: str) -> Output:
        with self._one_at_a_time:
            if was_killed := self._process is not None and self._process.has_ended:  # That is no doing of this call's.
                self._stop()
            self.start()
            assert self._process is not None
            if (answer := self._process.ask({"kind": kind, "source": source})) is None:
                self._stop()
                answer = {"text": "", "status": None, "problem": "sandbox"}
        status, problem = answer["status"], answer["problem"]
        note = (
            f"[{self._wording(problem)} {_LOST}]"
            if problem
            else f"[exit status {status}]" * bool(status and kind == "bash")
        )
        restart = _RESTARTED if was_killed or answer.get("restarted") else ""
        output = Output("\n".join(filter(None, (restart, answer["text"].removesuffix("\n"), note))))
        output.status = status
        return output

    def _wording(self, problem: str) -> str:
        return {
            "timeout": f"The call took more than {self.limits.timeout:g} s.",
            "memory": f"The call used more than {self.limits.memory / _MB:g} MB of memory.",
            "disk": f"The call wrote more than the {self.limits.disk / _MB:g} MB that are allowed. Delete some files.",
            "interpreter": "The call ended its interpreter.",
            "sandbox": "The call broke its sandbox.",
        }[problem]


class SandboxWorld(World):
    """A world with the tools `python` and `bash`. Its keywords are those of `Sandbox`. Add a `score`."""

    def __init__(self, **sandbox_options: Any) -> None:
        self.sandbox_options = sandbox_options
        self._sandbox: Sandbox | None = None

    @property
    def sandbox(self) -> Sandbox:
        self._sandbox = self._sandbox or Sandbox(self.workspace, **self.sandbox_options)
        return self._sandbox

    def reset(self, task: Any) -> None:
        self.sandbox.start()

    # The sandbox keeps the time itself, so these deadlines only guard against a broken machine.
    @tool(timeout=3600)
    def python(self, code: str) -> str:
        """Run Python code, and see what it prints. Variables last between calls."""
        return _shown(self.sandbox.python(code))

    @tool(timeout=3600)
    def bash(self, command: str) -> str:
        """Run a shell command in the workspace, and see what it prints."""
        return _shown(self.sandbox.bash(command))


def _shown(output: Output) -> str:
    if output.status is None:
        raise ToolError(output[-900:])
    return str(output) or "(no output)"
