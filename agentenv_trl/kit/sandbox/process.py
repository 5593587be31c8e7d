"""The trainer's end of a sandbox's first process."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.kit.sandbox.isolation import CHILD_UID, FIX, WORKSPACE, is_root, start_isolated

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_PATIENCE = 5  # This repeats the supervisor's, which does not import on every system.
_GRACE_SECONDS = 5
_START_SECONDS = 120


class SandboxProcess:
    def __init__(self, workspace: Path, isolated: bool, limits: dict[str, Any]) -> None:
        self._patience = _PATIENCE * limits["timeout"] + _GRACE_SECONDS
        home = WORKSPACE if isolated else str(workspace)
        uid = CHILD_UID if isolated and is_root() else None
        arguments = json.dumps({"workspace": home, "uid": uid, "limits": limits})
        # Without -s and -P, a file that the model left in the workspace could be imported by a new supervisor.
        command = [sys.executable, "-s", "-P", "-u", "-c", _SUPERVISOR.read_text(encoding="utf-8"), arguments]
        pipe = subprocess.PIPE
        options: Any = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "env": _environment(home), "cwd": "/"}
        options["start_new_session"] = True
        if isolated:
            self._process, self._pid = start_isolated(command, workspace, **options)
        else:
            self._process, self._pid = subprocess.Popen(command, **options), None
        self.end = weakref.finalize(self, _end, self._process, self._pid)
        if self._read_line(_START_SECONDS) is None:
            self.kill()
            problem = self._process.communicate()[1].decode(errors="replace").strip()[-500:]
            raise SetupError(f"A Sandbox cannot start here: {problem}\n{FIX}")

    def ask(self, request: dict[str, str]) -> Any:
        """The answer, or `None` if none comes."""
        stdin: Any = self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            stdin.write(json.dumps(request).encode() + b"\n")
            stdin.flush()
            return json.loads(self._read_line(self._patience) or "")
        return None

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        _kill(self._process, self._pid)

    def _read_line(self, seconds: float) -> bytes | None:
        stdout: Any = self._process.stdout
        with selectors.PollSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            return (stdout.readline() or None) if selector.select(seconds) else None


def _kill(process: "subprocess.Popen[bytes]", first_pid: int | None) -> None:
    """The end of a sandbox's first process ends all others. With no isolation, the supervisor must end them itself."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(first_pid or process.pid, signal.SIGKILL if first_pid else signal.SIGTERM)


def _end(process: "subprocess.Popen[bytes]", first_pid: int | None) -> None:
    _kill(process, first_pid)
    with contextlib.suppress(OSError), process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        process.kill()


def _environment(home: str) -> dict[str, str]:
    path = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
    # A library that starts a thread for each core would pass the limit on processes.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    python = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1"}
    return {"PATH": path, "HOME": home, "TMPDIR": home, "USER": "sandbox", "LANG": "C.UTF-8", **threads, **python}
