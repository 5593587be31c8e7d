"""A process that is killed cannot clean up, so a small shell process waits for its end and does that.

It removes the workspaces, and ends every program that still writes to one of our logs, such as an MCP server.
"""

import contextlib
import os
import subprocess
import tempfile
import threading
import uuid
from typing import IO

# The `read` returns when the pipe closes, which the system sees to however the process ends. Running in the background
# and in a session of its own, the shell outlives Ray's killing of an actor's children. No command follows a link.
# Without the `exit`, the shell would turn into `rm`, and could no longer be found by its name and waited for.
_SCRIPT = r"""
exec 3<&0
{
    read -r _ <&3
    for stream in $(find /proc/[0-9]*/fd/2 -maxdepth 0 -lname "$1log-*"); do
        pid=${stream#/proc/}; pid=${pid%%/*}
        kill -KILL "-$pid"; kill -KILL "$pid"
    done
    find "$1"* -type d ! -perm -700 -exec chmod u+rwx {} \; ; rm -rf "$1"*; exit
} &
"""

_name = f"agentenv-{uuid.uuid4().hex[:12]}-"
_watched: set[str] = set()
_starting = threading.Lock()


def make_workspace() -> str:
    return tempfile.mkdtemp(prefix=_watched_prefix())


def make_log() -> IO[str]:
    """A file for a program's standard error. On Linux, that program and its group do not outlive this process."""
    return tempfile.NamedTemporaryFile("w+", errors="replace", prefix=f"{_watched_prefix()}log-")


def prefix_in_worker(pid: int) -> str:
    """How the paths of one worker's workspaces begin."""
    return f"{_prefix()}{pid}-"


def leave_to_fork_server() -> None:
    """A worker needs no janitor, since the server that forked it cleans up after it."""
    global _name, _starting
    _name, _starting = os.path.basename(prefix_in_worker(os.getpid())), threading.Lock()
    _watched.add(_prefix())


def _prefix() -> str:
    return os.path.join(os.path.realpath(tempfile.gettempdir()), _name)


def _watched_prefix() -> str:
    remove_after_exit(prefix := _prefix())
    return prefix


def remove_after_exit(prefix: str) -> None:
    """Once this process and its forks have ended, remove every path that starts with `prefix`."""
    with _starting:  # A whole batch asks at once, and one janitor is enough.
        if prefix in _watched:
            return
        reading, _ = os.pipe()  # The other end stays open for as long as we live.
        _watched.add(prefix)
        with open(reading, "rb") as pipe, contextlib.suppress(OSError):  # Windows has no such shell.
            command = ["/bin/sh", "-c", _SCRIPT, "agentenv-janitor", prefix]
            quiet = subprocess.DEVNULL
            subprocess.run(command, stdin=pipe, stdout=quiet, stderr=quiet, start_new_session=True, check=False)
