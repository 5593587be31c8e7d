"""Reads the layer that holds an image's changes. Like `root.py`, this runs in the sandbox's first process."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

_OPAQUE = "user.overlay.opaque"
"""The overlay's mark for a folder that was removed and made again, and so hides the image's."""


def changes(layer: str, image: str, folders: Collection[str]) -> list[str]:
    """Whatever was added, changed or removed in these top folders or beside them. A new folder alone is no change."""
    return [
        path
        for path, facts in _entries(layer, folders)
        if not stat.S_ISDIR(facts.st_mode) or (_is_opaque(layer + path) and os.path.lexists(image + path))
    ]


def link_changes(
    layer: str, image: str, folders: Collection[str], kept: Collection[str], target: str, owner: tuple[int, int]
) -> None:
    """Make `target` a layer with only the changes in `kept`. It has hard links, so their size does not matter."""
    for path, facts in _entries(layer, folders):
        with contextlib.suppress(FileNotFoundError):  # Its folder was left out, or a server has just removed it.
            if not stat.S_ISDIR(facts.st_mode):
                if path in kept:
                    os.link(layer + path, target + path, follow_symlinks=False)
            elif path in kept or not _is_no_folder(image + path):
                os.mkdir(target + path)
                if path in kept:
                    os.setxattr(target + path, _OPAQUE, b"y")
                os.chown(target + path, *owner)
                os.chmod(target + path, stat.S_IMODE(facts.st_mode))


def _entries(layer: str, folders: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    """A folder comes before its content."""
    pending = [f"/{name}" for name in os.listdir(layer)]
    while pending:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            facts = os.lstat(layer + (path := pending.pop()))
            if not stat.S_ISDIR(facts.st_mode):
                yield path, facts
            elif path in folders or path.count("/") > 1:
                yield path, facts
                pending += [f"{path}/{name}" for name in os.listdir(layer + path)]


def _is_opaque(folder: str) -> bool:
    try:
        return os.getxattr(folder, _OPAQUE, follow_symlinks=False) == b"y"
    except OSError:
        return False


def _is_no_folder(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)
