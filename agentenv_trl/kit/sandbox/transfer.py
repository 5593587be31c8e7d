"""Files go into and out of an image as a tar archive, so that none of the image's own programs is involved."""

import os
import posixpath
import shutil
import tarfile
from pathlib import Path
from typing import IO


def pack(source: Path, path: str, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as entries:
        entries.add(source.resolve(), path)
    archive.flush()


def extract(archive: IO[bytes], folder: Path) -> None:
    """Keep folders, plain files and links that stay within `folder`. Of a mode, keep only whether the file runs."""
    folder.mkdir(parents=True, exist_ok=True)
    folder, links = folder.resolve(), []
    with tarfile.open(fileobj=archive) as entries:
        for entry in entries:
            path = folder / posixpath.normpath(f"/{entry.name}").lstrip("/")
            if entry.isdir():
                path.mkdir(exist_ok=True)
            elif entry.issym():
                links.append((path, entry.linkname))
            elif (entry.isfile() or entry.islnk()) and (content := entries.extractfile(entry)):
                path.unlink(missing_ok=True)
                with open(path, "xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o755 if entry.mode & 0o100 else 0o644)
    # Links come last, so nothing is written through one. One link can change where another leads.
    for path, target in links:
        path.unlink(missing_ok=True)
        path.symlink_to(target)
    for path in [path for path, _ in links if not Path(os.path.realpath(path)).is_relative_to(folder)]:
        path.unlink()
