"""Starts a sandbox's first process under Docker or Podman, on a machine where bubblewrap cannot mount an image.

The container only takes bubblewrap's place. It is empty but for this machine's Python, and the first process mounts the
image and confines its children as it always does.
"""

import functools
import os
import shutil
import subprocess
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.kit.sandbox import root
from agentenv_trl.kit.sandbox.builders import limits_we_can_grant
from agentenv_trl.kit.sandbox.layout import NOBODY, Layout, Mount, is_root, private_folders, system_paths

_EMPTY = "localhost/agentenv-empty"
_EMPTY_ARCHIVE = bytes(10240)


def engines() -> list[str]:
    return [name for name in ("docker", "podman") if shutil.which(name)]


def owner(engine: str) -> tuple[int, int]:
    """The user and group that own the image's files, as the container knows them."""
    if is_root():
        return NOBODY, NOBODY
    return (0, 0) if _is_rootless(engine) else (os.getuid(), os.getgid())


def start_in_container(engine: str, command: list[str], layout: Layout, **options: Any) -> "subprocess.Popen[bytes]":
    _import_empty_image(engine)
    flags = ["--rm", "--interactive", "--pull", "never", "--network", "none", "--hostname", "sandbox"]
    flags += ["--log-driver", "none", "--volume", root.LAYERS, "--tmpfs", root.ROOT]
    flags += [flag for name in ("SYS_ADMIN", "SYS_PTRACE", "NET_ADMIN", "MKNOD") for flag in ("--cap-add", name)]
    flags += limits_we_can_grant()
    flags += [flag for place in private_folders(layout.mounts()) for flag in ("--tmpfs", place)]
    for option in ("apparmor=unconfined", "seccomp=unconfined", "label=disable", "no-new-privileges"):
        flags += ["--security-opt", option]
    for host, inside, is_writable in [*(Mount(path, path) for path in system_paths()), *layout.mounts()]:
        flags += ["--volume", f"{os.path.realpath(host)}:{inside}:{'rw' if is_writable else 'ro'}"]
    options["env"] = None  # The engine needs the user's own variables, and passes none of them on.
    return subprocess.Popen([engine, "run", *flags, _EMPTY, *command], **options)


@functools.cache
def _is_rootless(engine: str) -> bool:
    facts = _ask(engine, "info", "--format", "{{json .}}").replace(" ", "")
    return '"rootless":true' in facts or "name=rootless" in facts


@functools.cache
def _import_empty_image(engine: str) -> None:
    if not _ask(engine, "images", "--quiet", _EMPTY):
        _ask(engine, "import", "-", _EMPTY, input=_EMPTY_ARCHIVE)


def _ask(*command: str, input: bytes = b"") -> str:
    done = subprocess.run(command, input=input, capture_output=True, check=False)
    if done.returncode:
        raise SetupError(done.stderr.decode(errors="replace").strip()[-500:])
    return done.stdout.decode(errors="replace").strip()
