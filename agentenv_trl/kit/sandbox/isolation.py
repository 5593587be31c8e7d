"""Starts a sandbox's first process inside bubblewrap, and decides what it can see."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError

WORKSPACE = "/workspace"
CHILD_UID = 1
"""Under root, the model's code runs as this user, who is `nobody` outside the sandbox."""
FIX = (
    "Install bubblewrap on Linux (`apt-get install bubblewrap`), and allow user namespaces: in Docker with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, and "
    "on Ubuntu 24.04 with an AppArmor profile for bwrap. On a machine that is itself disposable, `isolated=False` runs "
    "the model's code with your own rights."
)

_NOBODY = 65534
_PARTS_OF_A_PREFIX = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
_OTHER_PATHS = ("/usr/share", "/etc/ld.so.cache", "/etc/alternatives")
_ROOTS_POWERS = ("CAP_SETUID", "CAP_SETGID", "CAP_CHOWN", "CAP_KILL", "CAP_DAC_OVERRIDE", "CAP_FOWNER")


def is_root() -> bool:
    return os.getuid() == 0


def start_isolated(command: list[str], workspace: Path, **options: Any) -> tuple["subprocess.Popen[bytes]", int | None]:
    """bubblewrap's process, and the id of the sandbox's first process if it has begun."""
    if (bwrap := shutil.which("bwrap")) is None:
        raise SetupError(f"A Sandbox needs bubblewrap, and there is no `bwrap`. {FIX}")
    (our_info, their_info), (their_signal, our_signal) = os.pipe(), os.pipe()
    flags = ["--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--hostname", "sandbox"]
    flags += ["--info-fd", str(their_info), "--cap-drop", "ALL"]
    if is_root():
        flags += ["--userns-block-fd", str(their_signal), *(f for name in _ROOTS_POWERS for f in ("--cap-add", name))]
    with open(our_info, "rb") as info, open(our_signal, "wb"):
        try:
            arguments = [bwrap, *flags, *_mounts(workspace), *command]
            process = subprocess.Popen(arguments, pass_fds=(their_info, their_signal), **options)
        finally:
            os.close(their_info)
            os.close(their_signal)
        pid = json.loads(info.read() or "{}").get("child-pid")
        if pid is not None and is_root():
            _map_users(pid, process)
    return process, pid


def _map_users(pid: int, process: "subprocess.Popen[bytes]") -> None:
    try:
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{CHILD_UID} {_NOBODY} 1\n")
    except OSError as error:
        os.kill(pid, signal.SIGKILL)
        process.kill()
        process.communicate()
        raise SetupError(f"A Sandbox cannot drop root's rights here ({error}). Run as another user. {FIX}") from None


def _mounts(workspace: Path) -> list[str]:
    """The system's programs and this Python are shown read-only. A whole prefix could be someone's home or project."""
    prefixes = dict.fromkeys(("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix))
    parts = [os.path.join(prefix, part) for prefix in prefixes for part in _PARTS_OF_A_PREFIX]
    shown = [path for path in (*parts, *_OTHER_PATHS) if os.path.exists(path)]
    links = _links_to_python(shown)
    # Left to itself, bubblewrap makes the folders above a mount private to the user who started it.
    above = sorted({str(folder) for path in (*shown, *links) for folder in Path(path).parents[:-1]})
    flags = [flag for folder in above for flag in ("--dir", folder)]
    flags += [flag for path in shown for flag in ("--ro-bind", path, path)]
    flags += [flag for link in links for flag in ("--symlink", os.path.realpath(sys.executable), link)]
    # This package holds its worlds' answers. It may lie among what is shown, and so may the user's own folders.
    for hidden in {Path(__file__).resolve().parents[2], Path.home().resolve(), Path.cwd()}:
        for path in shown:
            if Path(path).resolve() in hidden.parents:
                inside = str(path / hidden.relative_to(Path(path).resolve()))
                flags += ["--tmpfs", inside, "--remount-ro", inside]
    flags += ["--proc", "/proc", "--dev", "/dev", "--bind", str(workspace), WORKSPACE]
    return [*flags, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]


def _links_to_python(shown: list[str]) -> list[str]:
    """A virtual environment's Python may lead to the real one through a link elsewhere, such as in `~/.local/bin`."""
    path = sys.executable
    while os.path.islink(path):
        path = os.path.abspath(os.path.join(os.path.dirname(path), os.readlink(path)))
        if not any(Path(path).is_relative_to(each) for each in shown):
            return [path]
    return []
