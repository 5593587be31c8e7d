"""Starts a sandbox's first process inside bubblewrap, and decides what it can see."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.kit.sandbox import root
from agentenv_trl.kit.sandbox.layout import HOSTS, NOBODY, Layout, Mount, is_root, private_folders, python, system_paths

CHILD_UID = 1
"""Under root, the model's code runs as this user, who is `nobody` outside the sandbox."""
FIX = (
    "Install bubblewrap on Linux (`apt-get install bubblewrap`), and allow user namespaces: in Docker with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, and "
    "on Ubuntu 24.04 with an AppArmor profile for bwrap."
)

_ROOTS_POWERS = ("CAP_SETUID", "CAP_SETGID", "CAP_CHOWN", "CAP_KILL", "CAP_DAC_OVERRIDE", "CAP_FOWNER")


def start_isolated(command: list[str], layout: Layout, **options: Any) -> tuple["subprocess.Popen[bytes]", int | None]:
    """bubblewrap's process, and the id of the sandbox's first process if it has begun."""
    if (bwrap := shutil.which("bwrap")) is None:
        raise SetupError("there is no `bwrap`.")
    (our_info, their_info), (their_signal, our_signal) = os.pipe(), os.pipe()
    flags = ["--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--hostname", "sandbox"]
    flags += ["--info-fd", str(their_info)]
    # With an image, the first process mounts it. The children get a user namespace without those rights.
    flags += ["--cap-drop", "ALL"] if layout.image is None else ["--cap-add", "ALL", "--uid", "0", "--gid", "0"]
    if is_root():
        flags += ["--userns-block-fd", str(their_signal), *(f for name in _ROOTS_POWERS for f in ("--cap-add", name))]
    with open(our_info, "rb") as info, open(our_signal, "wb"):
        try:
            arguments = [bwrap, *flags, *_mounts(layout), *command]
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
            Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{CHILD_UID} {NOBODY} 1\n")
    except OSError as error:
        os.kill(pid, signal.SIGKILL)
        process.kill()
        process.communicate()
        raise SetupError(f"it cannot drop root's rights here ({error}). Run as another user.") from None


def _mounts(layout: Layout) -> list[str]:
    system = system_paths()
    mounts = [*(Mount(path, path) for path in system), *layout.mounts()]
    if layout.image is None:
        mounts = [Mount(str(layout.scratch / "tmp"), "/tmp", True), *_settings(layout.scratch), *mounts]
    else:
        mounts.append(Mount(str(layout.scratch / "layers"), root.LAYERS, True))
    flags = ["--proc", "/proc", "--dev", "/dev"]
    made = {Path("/dev")}
    for host, inside, is_writable in mounts:
        flags += [*_folders_above(inside, made), "--bind" if is_writable else "--ro-bind", host, inside]
    for link in _links_to_python(system):
        flags += [*_folders_above(link, made), "--symlink", os.path.realpath(python()), link]
    flags += _hiding(mounts) if layout.image is None else ["--dir", root.ROOT, *_hiding(layout.mounts())]
    return [*flags, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]


def _folders_above(path: str, made: set[Path]) -> list[str]:
    """Left to itself, bubblewrap makes the folders above a mount private to the user who started it."""
    missing = sorted(set(Path(path).parents[:-1]) - made)
    made.update(missing)
    return [flag for folder in missing for flag in ("--dir", str(folder))]


def _settings(scratch: Path) -> list[Mount]:
    """The few files of `/etc` without which programs find neither `localhost` nor their own user."""
    uid, gid = (CHILD_UID, CHILD_UID) if is_root() else (os.getuid(), os.getgid())
    user = f"sandbox:x:{uid}:{gid}::/workspace:/bin/bash\n"
    texts = {"hosts": HOSTS, "nsswitch.conf": "hosts: files\npasswd: files\n", "passwd": user}
    for name, text in texts.items():
        (scratch / name).write_text(text)
    return [Mount(str(scratch / name), f"/etc/{name}") for name in texts]


def _hiding(mounts: list[Mount]) -> list[str]:
    flags = [flag for place in private_folders(mounts) for flag in ("--tmpfs", place, "--remount-ro", place)]
    # People export their tokens in the scripts that activate a virtual environment.
    for host, inside, _ in mounts:
        if (folder := Path(host)).name == "bin" and (folder.parent / "pyvenv.cfg").exists():
            scripts = [each for each in folder.glob("*[Aa]ctivate*") if each.is_file() and not each.is_symlink()]
            flags += [flag for each in scripts for flag in ("--ro-bind", os.devnull, f"{inside}/{each.name}")]
    return flags


def _links_to_python(shown: list[str]) -> list[str]:
    """A virtual environment's Python may lead to the real one through a link elsewhere, such as in `~/.local/bin`."""
    path = python()
    while os.path.islink(path):
        path = os.path.abspath(os.path.join(os.path.dirname(path), os.readlink(path)))
        if not any(Path(path).is_relative_to(each) for each in shown):
            return [path]
    return []
