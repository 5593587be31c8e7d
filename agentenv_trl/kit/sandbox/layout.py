"""What a sandbox is shown of this machine, whichever program isolates it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentenv_trl.kit.sandbox import root

WORKSPACE = "/workspace"
SCRATCH = f"{root.BASE}/scratch"
NOBODY = 65534
"""Under root, the model's code runs as this user."""
HOSTS = "127.0.0.1 localhost sandbox\n::1 ip6-localhost\n"

_PARTS_OF_A_PREFIX = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
_OTHER_PATHS = ("/usr/share", "/etc/ld.so.cache", "/etc/alternatives")


class Mount(NamedTuple):
    host: str
    inside: str
    is_writable: bool = False


@dataclass(frozen=True)
class Layout:
    scratch: Path
    """The sandbox's own temporary folder."""
    shown: list[Mount]
    """What the model's code sees beside its system, such as the workspace."""
    image: Path | None

    def mounts(self) -> list[Mount]:
        """All that the first process needs beside `system_paths` and the folder for an image's changes."""
        own = [Mount(str(self.scratch), SCRATCH, True), Mount(str(self.scratch / "shm"), "/dev/shm", True)]
        if self.image is None:
            return [*own, *self.shown]
        shown = [each._replace(inside=root.SHOWN + each.inside) for each in self.shown]
        return [*own, *shown, Mount(str(self.image), root.IMAGE)]


def is_root() -> bool:
    return os.getuid() == 0


def python() -> str:
    """A Python that was started as `../.venv/bin/python` keeps the dots in its name."""
    return os.path.abspath(sys.executable)


def parts_of(*prefixes: str) -> list[str]:
    """A whole prefix could be someone's home or project, so only these parts of it are shown."""
    parts = [os.path.abspath(os.path.join(prefix, part)) for prefix in prefixes for part in _PARTS_OF_A_PREFIX]
    return [path for path in dict.fromkeys(parts) if os.path.exists(path)]


def system_paths() -> list[str]:
    """The system's programs and this Python."""
    return [*parts_of("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix), *filter(os.path.exists, _OTHER_PATHS)]


def private_folders(mounts: list[Mount]) -> list[str]:
    """This package holds its worlds' answers. It may lie among what is shown, and so may the user's own folders."""
    private = {Path(__file__).resolve().parents[2], Path.home().resolve(), Path.cwd()}
    shown = [(Path(host).resolve(), inside) for host, inside, is_writable in mounts if not is_writable]
    return [str(inside / each.relative_to(real)) for real, inside in shown for each in private if real in each.parents]
