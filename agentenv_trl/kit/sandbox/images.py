"""Finds or builds a sandbox's image, and keeps its files in a cache by content."""

import hashlib
import json
import os
import re
import stat
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.folder import delete_tree
from agentenv_trl.kit.sandbox.builders import BuildError, build_image, find_image
from agentenv_trl.kit.sandbox.unpacking import unpack

_FORMAT = "images-v1"
_BUILDS_AT_ONCE = 4
_NAME = re.compile(r"[a-zA-Z0-9][\w.:/@-]*")
_KINDS = "Give a folder with a Dockerfile, an image's name, or an unpacked root."


@dataclass(frozen=True)
class Image:
    root: Path
    env: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    workdir: str = ""
    user: str = ""
    """The image's `USER`. A sandbox has only root."""
    entrypoint: tuple[str, ...] = ()
    """A sandbox does not run it."""


ImageSource = Image | str | os.PathLike[str]

_last_built: dict[str, Image] = {}


def build_images(
    sources: Mapping[str, ImageSource], progress: bool = True, timeout: float | None = None
) -> dict[str, Image]:
    """Build what the cache lacks. The keys, such as tasks' ids, name the images in progress and errors."""
    names = {source: name for name, source in reversed(list(sources.items()))}

    def build(number: int, source: ImageSource) -> Image:
        def announce() -> None:
            if progress:
                sys.stderr.write(f"Building image {number} of {len(names)}, for {names[source]}\n")

        try:
            return _build(source, announce, timeout)
        except (BuildError, OSError, tarfile.TarError) as error:
            raise SetupError(f"Cannot build the image for {names[source]}: {error}") from None

    distinct = list(dict.fromkeys(sources.values()))
    with ThreadPoolExecutor(_BUILDS_AT_ONCE) as pool:  # After a failure, `map` cancels those that have not begun.
        images = dict(zip(distinct, pool.map(build, range(1, len(distinct) + 1), distinct), strict=True))
    return {name: images[source] for name, source in sources.items()}


def image_of(source: ImageSource) -> Image:
    """Episodes come here, so a source is read only once in a process, unless `build_images` reads it again."""
    if isinstance(source, Image):
        return source
    if not isinstance(source, str | os.PathLike):
        raise SetupError(f"{source!r:.80} is no image. {_KINDS}")
    known = _last_built.get(os.path.abspath(source))
    return known if known and known.root.is_dir() else build_images({(name := os.fspath(source)): source})[name]


def _build(source: ImageSource, announce: Callable[[], None], timeout: float | None) -> Image:
    if isinstance(source, Image):
        return source
    if sys.platform != "linux":
        raise BuildError("images run only on Linux.")
    folder = Path(source).expanduser().resolve()
    if os.fspath(source) and folder.is_dir():
        has_dockerfile = (folder / "Dockerfile").is_file()
        if not (has_dockerfile or os.path.lexists(folder / "bin/sh")):
            raise BuildError(f"{folder} has neither a Dockerfile nor bin/sh. {_KINDS}")
        key, found = _digest(folder), None
    elif isinstance(source, str) and _NAME.fullmatch(source) and not folder.exists():
        _, key = found = find_image(source, timeout)
    else:
        raise BuildError(f"there is no folder {os.fspath(source)!r}. {_KINDS}")

    def make(place: Path) -> dict[str, Any]:
        announce()
        if found is None and not has_dockerfile:
            _unpack_output(["tar", "--create", "--file", "-", "--directory", str(folder), "."], place)
            return {}
        builder, built = found or build_image(folder, timeout)
        with builder.exporting(built) as command:
            _unpack_output(command, place)
        return builder.config(built)

    image = _last_built[os.path.abspath(source)] = _cached(key, make)
    return image


def _cached(key: str, make: Callable[[Path], dict[str, Any]]) -> Image:
    """An entry is whole once it has its `config.json`. The lock lets only one rank or thread build it."""
    import fcntl

    place = _cache() / key
    if not (config := place / "config.json").exists():
        with open(place.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not config.exists():
                delete_tree(place)
                place.mkdir()
                try:
                    (place / "partial.json").write_text(json.dumps(make(place)))
                except BaseException:
                    delete_tree(place)
                    raise
                (place / "partial.json").rename(config)
    facts = json.loads(config.read_text())
    env = {name: value for name, _, value in (each.partition("=") for each in facts.get("Env") or ())}
    entrypoint = tuple(facts.get("Entrypoint") or ())
    return Image(place / "root", env, facts.get("WorkingDir") or "", facts.get("User") or "", entrypoint)


def _cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agentenv_trl")
    cache = Path(os.environ.get("AGENTENV_CACHE") or usual).expanduser().resolve() / _FORMAT
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    (cache / "shared").mkdir(exist_ok=True)
    return cache


def _unpack_output(command: list[str], place: Path) -> None:
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout is not None
            try:
                unpack(process.stdout, place / "root", place.parent / "shared")
            except tarfile.ReadError:  # The command's own error says more.
                if not _finish(process):
                    raise
            status = _finish(process)
        if status:
            errors.seek(0)
            raise BuildError(f"`{command[0]}` cannot read its files: {errors.read().decode(errors='replace')[-1000:]}")


def _finish(process: "subprocess.Popen[bytes]") -> int:
    while process.stdout is not None and process.stdout.read(1 << 20):
        pass
    return process.wait()


def _digest(folder: Path) -> str:
    """Of all names, modes, links and contents, but not of times or of where the folder lies."""
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(folder):
        folders.sort()
        for path in (Path(parent, name) for name in sorted(folders + files)):
            mode, content = path.lstat().st_mode, ""
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(ascii((str(path.relative_to(folder)), mode, content)).encode())
    return digest.hexdigest()
