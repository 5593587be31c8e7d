"""Has Podman, Buildah or Docker build an image, and hand over its files."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

_STEP = re.compile(r"^(?:\[\d+/\d+\] )?STEP \d+.*|^Step \d+/\d+ : .*|^ > \[.*(?=:$)", re.MULTILINE)
"""How Podman and Buildah, Docker's old builder, and BuildKit name a step."""
_MOST_FILES_OR_PROCESSES = 16384
_REGISTRIES, _SEARCH = "CONTAINERS_REGISTRIES_CONF", "unqualified-search-registries"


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
    def __init__(self, program: str, timeout: float | None) -> None:
        self._program, self._timeout = program, timeout

    def find(self, name: str) -> str:
        """The id of a named image in this builder's store."""
        return self._inspect(name)[0]

    def pull(self, name: str) -> str:
        self._run("pull", name)
        return self.find(name)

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
        with (
            _searching_docker_hub() as env,
            subprocess.Popen(command, stdout=pipe, stderr=pipe, env=env, **options) as process,
        ):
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


def find_image(name: str, timeout: float | None) -> tuple[Builder, str]:
    """The builder that has a named image, and its id. It is pulled only if none has it."""
    try:
        return _with_any_builder(lambda builder: builder.find(name), timeout)
    except BuildError:
        return _with_any_builder(lambda builder: builder.pull(name), timeout)


def build_image(folder: Path, timeout: float | None) -> tuple[Builder, str]:
    return _with_any_builder(lambda builder: builder.build(folder), timeout)


def _with_any_builder(work: Callable[[Builder], str], timeout: float | None) -> tuple[Builder, str]:
    problems = []
    # Podman builds with Buildah's code and store, so one of the two is enough.
    for program in filter(shutil.which, ("podman" if shutil.which("podman") else "buildah", "docker")):
        try:
            return (builder := Builder(program, timeout)), work(builder)
        except BuildError as error:
            problems.append(str(error))
    raise BuildError(
        "\n".join(problems) or "there is nothing to build it with. Install Podman (`apt-get install podman`)."
    )


@contextlib.contextmanager
def _searching_docker_hub() -> Iterator[dict[str, str]]:
    """Variables with which Podman and Buildah take `golang:1.22` as Docker does, unless the user has a search list."""
    usual = os.path.expanduser("~/.config/containers/registries.conf"), "/etc/containers/registries.conf"
    path = os.environ.get(_REGISTRIES) or next(filter(os.path.exists, usual), os.devnull)
    try:
        # The table `registries` is the older way to give the list.
        has_list = bool({_SEARCH, "registries"} & tomllib.loads(text := Path(path).read_text("utf-8")).keys())
    except (OSError, ValueError):  # The builder will say what is wrong with it.
        has_list = True
    if has_list:
        yield dict(os.environ)
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as ours:
        print(f'{_SEARCH} = ["docker.io"]\n{text}', file=ours, flush=True)
        yield os.environ | {_REGISTRIES: ours.name}


def _kill_with_children(pid: int) -> None:
    """A builder shares our process group, so that Ctrl-C reaches it."""
    for each in [builder := psutil.Process(pid), *builder.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            each.kill()
