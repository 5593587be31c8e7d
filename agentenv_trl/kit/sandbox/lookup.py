"""Finds the program that a path leads to in an image. This also runs in the sandbox's first process."""

import os
from collections.abc import Sequence

_MAX_LINKS = 40


def way_to(root: str, path: str) -> list[str]:
    """Each path that is looked up on the way. The last is the real one. An absolute link stays in `root`."""
    steps, here, names = list[str](), "/", path.split("/")
    for _ in range(_MAX_LINKS):
        while names:
            steps.append(step := os.path.normpath(os.path.join(here, names.pop(0))))
            try:
                target = os.readlink(root + step)
            except OSError:
                here = step
            else:
                here, names = "/" if target.startswith("/") else here, target.split("/") + names
                break
    return steps


def program_at(root: str, path: str) -> str | None:
    """The real path of the program that `path` leads to, if it leads to one."""
    file = root + (real := way_to(root, path)[-1])
    return real if not os.path.islink(file) and os.path.isfile(file) and os.access(file, os.X_OK) else None


def replaced(paths: Sequence[str], root: str, image: str, layer: str) -> list[str]:
    """Those that have lost their program, or lead to any but an untouched one that the image has under their name.

    `root` shows the changes in `layer` over `image`.
    """
    originals = {(os.path.basename(path), program_at(image, path)) for path in paths}

    def is_replaced(path: str) -> bool:
        if os.path.isfile(layer + way_to(root, path)[-1]):  # Whatever its mode, which a process could change later.
            return True
        if (real := program_at(root, path)) is None:
            return program_at(image, path) is not None
        return (os.path.basename(path), real) not in originals

    return list(filter(is_replaced, paths))
