"""Files go into and out of an image as a tar archive, so that none of the image's own programs is involved."""

import io
import posixpath
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from agentenv_trl.core.errors import CrashError

_ENTRY_BYTES = 4096


def pack(source: Path, path: str, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as entries:
        entries.add(source.resolve(), path)
    archive.flush()


def extract(archive: IO[bytes], folder: Path, limit: int) -> None:
    """Keep folders, plain files and links among them, up to `limit` bytes. Of a mode, keep whether the file runs."""
    folder.mkdir(parents=True, exist_ok=True)
    written, links = 0, []
    with tarfile.open(fileobj=archive) as entries:
        for entry in entries:
            name = PurePosixPath(posixpath.normpath(f"/{entry.name}").lstrip("/"))
            content = entries.extractfile(entry) if entry.isfile() or entry.islnk() else None
            # A hard link takes no room in the archive, but becomes a whole copy here.
            if (written := written + max(content.seek(0, io.SEEK_END) if content else 0, _ENTRY_BYTES)) > limit:
                raise too_large(limit)
            path = folder / name
            if entry.isdir():
                path.mkdir(exist_ok=True)
            elif entry.issym() and _stays_inside(name, PurePosixPath(entry.linkname)):
                links.append((path, entry.linkname))
            elif content:
                content.seek(0)
                path.unlink(missing_ok=True)
                with open(path, "xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o755 if entry.mode & 0o100 else 0o644)
    for path, target in links:  # Links come last, so nothing is written through one.
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def too_large(limit: int) -> CrashError:
    return CrashError(f"a download is larger than the sandbox's `disk` of {limit / 2**20:g} MB", "download_too_large")


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    """A link may climb as far as the downloaded folder, and then only descend. That holds wherever the copy is put."""
    climbs = target.parts.count("..")
    return not target.is_absolute() and ".." not in target.parts[climbs:] and climbs <= len(link.parts) - 2
