"""Has Podman, Buildah or Docker build an image, and hand over its files."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_STEP = re.compile(r"^(?:\[\d+/\d+\] )?STEP \d+.*|^Step \d+/\d+ : .*|^ > \[.*(?=:$)", re.MULTILINE)
"""How Podman and Buildah, Docker's old builder, and BuildKit name a step."""
_MOST_FILES_OR_PROCESSES = 16384


class BuildError(Exception):
    pass


def limits_we_can_grant() -> list[str]:
    """Podman asks for higher limits than a container or a cluster allows, and stops if it cannot have them."""
    import resource

    flags = []
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        limit = min(each for each in (_MOST_FILES_OR_PROCESSES, resource.getrlimit(kind)[1]) if each > 0)
        flags += ["--ulimit", f"{name}={limit}:{limit}"]
    return flags


class Builder:
    def __init__(self, timeout: float | None) -> None:
        found = [name for name in ("podman", "buildah", "docker") if shutil.which(name)]
        if not found:
            raise BuildError("there is nothing to build it with. Install Podman (`apt-get install podman`).")
        self._program, self._timeout = found[0], timeout

    def find(self, name: str) -> str:
        """The id of a named image, which is pulled if this machine lacks it."""
        try:
            return self._inspect(name)[0]
        except BuildError:
            self._run("pull", name)
            return self._inspect(name)[0]

    def build(self, folder: Path) -> str:
        """The id of the image that the folder's Dockerfile describes."""
        flags = ["--force-rm"]
        if self._program != "docker":
            # Their default isolation needs a container runtime, which cannot start inside another container.
            flags += ["--layers", "--isolation", os.environ.get("BUILDAH_ISOLATION", "chroot"), "--format", "docker"]
            flags += limits_we_can_grant()
        if self._program == "buildah":
            flags.append("--pull=missing")
        with tempfile.TemporaryDirectory() as scratch:
            self._run("build", *flags, "--iidfile", f"{scratch}/id", "--file", str(folder / "Dockerfile"), str(folder))
            return Path(scratch, "id").read_text().strip().removeprefix("sha256:")

    def config(self, image: str) -> dict[str, Any]:
        return self._inspect(image)[1]

    @contextlib.contextmanager
    def exporting(self, image: str) -> Iterator[list[str]]:
        """A command that prints the image's files as a tar archive."""
        if self._program == "buildah":
            with tempfile.TemporaryDirectory() as empty:
                Path(empty, "Dockerfile").write_text(f"FROM {image}\n")
                yield ["buildah", "build", "--quiet", "--pull-never", "--output", "type=tar,dest=-", empty]
            return
        container = self._run("create", "--entrypoint", "true", image).strip()
        try:
            yield [self._program, "export", container]
        finally:
            self._run("rm", "--volumes", container)

    def _inspect(self, name: str) -> tuple[str, dict[str, Any]]:
        if self._program == "buildah":
            facts = json.loads(self._run("inspect", "--type", "image", name))
            return facts["FromImageID"], facts["OCIv1"].get("config") or {}
        facts = json.loads(self._run("image", "inspect", name))[0]
        return facts["Id"].removeprefix("sha256:"), facts.get("Config") or {}

    def _run(self, *arguments: str) -> str:
        pipe, command = subprocess.PIPE, [self._program, *arguments]
        options: Any = {"stdin": subprocess.DEVNULL, "text": True, "errors": "replace"}
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, **options) as process:
            try:
                printed, errors = process.communicate(timeout=self._timeout)
            except subprocess.TimeoutExpired as error:
                _kill_with_children(process.pid)
                printed = (error.stdout or b"").decode(errors="replace")
                errors = f"It took more than {error.timeout:g} s."
        if process.returncode:
            steps = _STEP.findall(f"{printed}\n{errors}")
            where = f" at `{steps[-1].strip(' >')}`" if steps else ""
            end = (printed.rpartition(steps[-1])[2] if steps else printed)[-1000:] + errors[-1500:]
            raise BuildError(f"`{self._program} {arguments[0]}` failed{where}:\n{end.strip()}")
        return str(printed)


def _kill_with_children(pid: int) -> None:
    """A builder shares our process group, so that Ctrl-C reaches it."""
    for each in [builder := psutil.Process(pid), *builder.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            each.kill()
