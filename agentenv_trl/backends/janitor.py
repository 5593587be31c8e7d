"""A process that is killed cannot remove its workspaces, so a small shell process waits for its end and does that."""

import contextlib
import functools
import os
import subprocess
import tempfile
import threading
import uuid

_PREFIX = f"agentenv-{uuid.uuid4().hex[:12]}-"
_starting = threading.Lock()

# The `read` returns when the pipe closes, which the system sees to however the process ends. Running in the background
# and in a session of its own, the shell outlives Ray's killing of an actor's children. Neither command follows a link.
# Without the `exit`, the shell would turn into `rm`, and could no longer be found by its name and waited for.
_SCRIPT = r"""
exec 3<&0
{ read -r _ <&3; find "$1"* -type d ! -perm -700 -exec chmod u+rwx {} \; ; rm -rf "$1"*; exit; } &
"""


def make_workspace() -> str:
    with _starting:  # a whole batch asks at once, and one janitor is enough
        remove_after_exit(os.path.join(tempfile.gettempdir(), _PREFIX))
    return tempfile.mkdtemp(prefix=_PREFIX)


@functools.cache
def remove_after_exit(prefix: str) -> None:
    """Once this process and its forks have ended, remove every path that starts with `prefix`."""
    reading, _ = os.pipe()  # the other end stays open for as long as we live
    with open(reading, "rb") as pipe, contextlib.suppress(OSError):  # Windows has no such shell
        command = ["/bin/sh", "-c", _SCRIPT, "agentenv-janitor", prefix]
        quiet = subprocess.DEVNULL
        subprocess.run(command, stdin=pipe, stdout=quiet, stderr=quiet, start_new_session=True, check=False)
