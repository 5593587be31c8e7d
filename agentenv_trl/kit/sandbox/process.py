"""The trainer's end of a sandbox's first process."""

import contextlib
import functools
import json
import marshal
import math
import os
import selectors
import shlex
import signal
import socket
import subprocess
import uuid
import weakref
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.kit.sandbox import container, root
from agentenv_trl.kit.sandbox.isolation import CHILD_UID, FIX, start_isolated
from agentenv_trl.kit.sandbox.layout import SCRATCH, Layout, is_root, python

_PATIENCE = 5  # This repeats the supervisor's, which does not import on every system.
_GRACE_SECONDS = 5
_START_SECONDS = 120
_BUBBLEWRAP = "bubblewrap"
_PLAIN_FIX = "On a machine that is itself disposable, `isolated=False` runs the model's code with your own rights."
_IMAGE_FIX = (
    "Docker or Podman can take bubblewrap's place, if it can start containers here. Either way an image needs Linux "
    "5.11 or later, with overlays and user namespaces: run `modprobe overlay`, and set `user.max_user_namespaces` "
    "above 0 with `sysctl`. Where you cannot, use another machine."
)
_BOOTSTRAP = """\
import marshal, sys
modules, settings = marshal.load(sys.stdin.buffer)
for name, code in modules:
    sys.modules[name] = module = type(sys)(name)
    exec(code, vars(module))
module.main(**settings)
"""


class SandboxProcess:
    def __init__(self, way: str | None, layout: Layout, limits: dict[str, Any]) -> None:
        """`way` is bubblewrap, a container engine, or `None` for no isolation."""
        self._scratch = layout.scratch
        command = [python() if layout.image is None else os.path.realpath(python()), "-I", "-S", "-c", _BOOTSTRAP]
        pipe = subprocess.PIPE
        options: Any = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "env": {"LANG": "C.UTF-8"}, "cwd": "/"}
        options["start_new_session"] = True
        settings = _settings(way, layout) | {"limits": limits}
        if way == _BUBBLEWRAP:
            self._process, self._pid = start_isolated(command, layout, **options)
        elif way is None:
            self._process, self._pid = subprocess.Popen(command, **options), None
        else:
            self._process, self._pid = container.start_in_container(way, command, layout, **options), None
        self.end = weakref.finalize(self, _end, self._process, self._pid)
        with contextlib.suppress(OSError):
            self._write(marshal.dumps((_modules(), settings)))

    def last_words(self) -> str:
        """End it, and return what it printed as errors."""
        self.kill()
        stderr: Any = self._process.stderr
        printed: bytes = stderr.read()
        self.end()
        return printed.decode(errors="replace").strip()[-500:]

    def ask(self, kind: str, **request: Any) -> Any:
        """The answer, or `None` if none comes."""
        with contextlib.suppress(OSError, ValueError):
            self._write(json.dumps({"kind": kind, **request}).encode() + b"\n")
            seconds = _PATIENCE * request.get("timeout", _GRACE_SECONDS) + _GRACE_SECONDS
            return json.loads(self._read_line(seconds) or "")
        return None

    def listen(self) -> socket.socket:
        """A socket that listens on the sandbox's localhost."""
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, folder := os.open(self._scratch, os.O_RDONLY))
            meeting = stack.enter_context(socket.socket(socket.AF_UNIX))
            meeting.bind(f"/proc/self/fd/{folder}/{(name := uuid.uuid4().hex)}")  # A socket's path must be short.
            stack.callback(os.unlink, name, dir_fd=folder)
            meeting.listen()
            if self.ask("listen", reply_to=name) is None:
                raise WorldError("the sandbox has ended", "sandbox_closed")
            listener = socket.socket(fileno=socket.recv_fds(stack.enter_context(meeting.accept()[0]), 1, 1)[1][0])
            listener.set_inheritable(False)
            return listener

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._write(b"\n")

    def kill(self) -> None:
        _kill(self._process, self._pid)

    def _write(self, data: bytes) -> None:
        stdin: Any = self._process.stdin
        stdin.write(data)
        stdin.flush()

    def _read_line(self, seconds: float) -> bytes | None:
        stdout: Any = self._process.stdout
        with selectors.PollSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            is_ready = selector.select(None if math.isinf(seconds) else min(seconds, 2e6))
            return (stdout.readline() or None) if is_ready else None


def start_process(layout: Layout, isolated: bool, limits: dict[str, Any], trial: dict[str, Any]) -> SandboxProcess:
    """The call `trial` must succeed, or a sandbox that was broken from the start would pass for the model's failure."""
    engines = [] if layout.image is None else container.engines()
    problems = []
    for way in [_BUBBLEWRAP if isolated else None, *engines]:
        try:
            process = SandboxProcess(way, layout, limits)
            if (answer := process.ask("call", **trial, timeout=_START_SECONDS / _PATIENCE)) is None:
                raise SetupError(process.last_words())
        except (SetupError, FileNotFoundError) as error:
            problems.append(f"With {way or 'no isolation'}: {error}")
            continue
        if answer["status"] == 0:
            return process
        process.end()
        why = answer["text"].strip()[-500:] or answer["problem"] or f"exit status {answer['status']}"
        fix = "Check its `env`, `workdir` and `image`, and that its user may read Python and write to the workspace."
        raise SetupError(f"A Sandbox has started, but cannot run `{shlex.join(trial['argv'])}`: {why}\n{fix}")
    fix = f"{FIX} {_PLAIN_FIX if layout.image is None else _IMAGE_FIX}"
    raise SetupError("\n".join(["A Sandbox cannot start here.", *problems, fix]))


def _settings(way: str | None, layout: Layout) -> dict[str, Any]:
    writable = [each for each in layout.shown if each.is_writable]
    if way is None:
        return {
            "folders": [each.host for each in writable],
            "scratch": str(layout.scratch),
            "owner": None,
            "image": None,
        }
    owner = container.owner(way) if way != _BUBBLEWRAP else (CHILD_UID, CHILD_UID) if is_root() else None
    folders, image = [SCRATCH, *(each.inside for each in writable)], None
    if layout.image is not None:
        folders = [f"{SCRATCH}/shm", f"{root.LAYERS}/upper"]
        folders += [root.SHOWN + each.inside for each in writable]
        image = {"shown": [each.inside for each in layout.shown]}
    return {"folders": folders, "scratch": SCRATCH, "owner": owner, "image": image}


@functools.cache
def _modules() -> list[tuple[str, object]]:
    """They are compiled once, and for the same Python."""
    paths = [Path(__file__).with_name(name) for name in ("lookup.py", "root.py", "supervisor.py")]
    return [(f"{__package__}.{path.stem}", compile(path.read_bytes(), path.name, "exec")) for path in paths]


def _kill(process: "subprocess.Popen[bytes]", first_pid: int | None) -> None:
    """The end of a sandbox's first process ends all others. Where we cannot kill it, it ends them when told to."""
    if process.poll() is None:
        with contextlib.suppress(OSError):
            if first_pid:
                os.kill(first_pid, signal.SIGKILL)
            elif process.stdin is not None:
                process.stdin.close()


def _end(process: "subprocess.Popen[bytes]", first_pid: int | None) -> None:
    _kill(process, first_pid)
    with contextlib.suppress(OSError), process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        process.kill()
