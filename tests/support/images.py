"""A small base image, made from this machine's static busybox and bash. No test reaches a registry."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

BASE = "localhost/agentenv-base:latest"
_REGISTRIES = "".join(f'[[registry]]\nlocation = "{host}"\nblocked = true\n' for host in ("docker.io", "localhost"))


def make_root(root: Path) -> Path:
    for folder in ("bin", "usr/bin", "etc", "tmp", "root"):
        (root / folder).mkdir(parents=True)
    for name, source in (("busybox", "busybox"), ("bash", "bash-static")):
        shutil.copy(
            shutil.which(source) or pytest.fail("Run `apt-get install busybox-static bash-static`."),
            root / "bin" / name,
        )
    for name in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox", "bash"}:
        (root / "bin" / name).symlink_to("busybox")
    (root / "usr/bin/env").symlink_to("../../bin/busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    return root


def tag(name: str) -> None:
    """Give the base image a name that a Dockerfile asks for."""
    subprocess.run(["podman", "tag", BASE, name], check=True)


@functools.cache  # Each module that imports the fixture gets its own copy of it.
def make_store(folder: Path) -> tuple[Path, dict[str, str]]:
    root = make_root(folder / "root")
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(f'{storage}rootless_storage_path = "{folder}/store"\n')
    (folder / "registries.conf").write_text(_REGISTRIES)
    variables = {
        "AGENTENV_CACHE": str(folder / "cache"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
    }
    archive = subprocess.check_output(["tar", "-C", root, "-c", "."])
    subprocess.run(["podman", "import", "-q", "-", BASE], input=archive, env=os.environ | variables, check=True)
    return root, variables


@pytest.fixture(scope="session")
def base_image(tmp_path_factory):
    """The unpacked root. Podman knows it as `BASE`, in a temporary store, and the cache is temporary too."""
    root, variables = make_store(tmp_path_factory.getbasetemp() / "images")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield root
