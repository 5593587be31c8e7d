"""Tells which changes to an image would make its tests run another program than the image's own."""

import functools
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LOADER_SETTINGS = ("/etc/ld.so.", "/etc/ld-musl-", "/etc/nsswitch.conf")
"""How their paths begin. The last names libraries that a shell loads as it starts."""
_MAX_LINKS = 40


class ImagePrograms:
    """The programs on an image's PATH, the shared libraries that they load, and the links that lead to them."""

    def __init__(self, root: Path, workdir: str, path: str, library_path: str) -> None:
        self._root = str(root)
        self._paths = {"/etc"}
        """Every file, link and folder on the way to one of them."""
        self._names: dict[str, set[str]] = {}
        """For each folder that is searched, the names that it may shadow."""
        self._known_as: dict[str, set[str]] = {}
        """The names by which each file is found. A model may edit the file where the solution edits the link."""
        searched = [posixpath.join(workdir, each) for each in f"{path}:{_USUAL_PATH}".split(":")]
        # In both lists, an empty entry means the working directory.
        libraries = [posixpath.join(workdir, each) for each in library_path.split(":") if library_path]
        for folder in dict.fromkeys(posixpath.normpath(f"{each}/../lib") for each in searched):
            by_machine = [name for name in self._listed(self._steps(folder)[-1]) if "-linux-" in name]
            libraries += [folder, f"{folder}64", *(f"{folder}/{name}" for name in by_machine)]
        self._add(searched, are_libraries=False)
        self._add(libraries, are_libraries=True)
        self.top_folders = sorted({"/" + each.split("/")[1] for each in self._paths} - {"/"})

    def replaced_by(self, change: str) -> str | None:
        """The name of the program or library that a change to this path displaces, or the path of what leads there."""
        folder, name = posixpath.split(change)
        if name in self._names.get(folder, ()):
            return name
        if len(names := self._known_as.get(change, ())) == 1:
            return min(names)
        return change if change in self._paths or change.startswith(_LOADER_SETTINGS) else None

    def lie_in(self, folder: str) -> bool:
        return folder == "/" or folder in self._paths

    def _add(self, folders: list[str], are_libraries: bool) -> None:
        ways = [self._steps(each) for each in dict.fromkeys(folders)]
        self._paths.update(*ways)
        names, real_folders = set(), {way[-1] for way in ways}
        for folder in real_folders:
            for name, way in self._files(folder):
                if ".so" in name if are_libraries else os.access(self._root + way[-1], os.X_OK):
                    names.add(name)
                    self._paths.update(way)
                    self._known_as.setdefault(way[-1], set()).add(name)
        for folder in real_folders:
            self._names[folder] = self._names.get(folder, set()) | names

    def _files(self, folder: str) -> Iterator[tuple[str, list[str]]]:
        for name in self._listed(folder):
            if os.path.isfile(self._root + (way := self._steps(name, start=folder))[-1]):
                yield name, way

    def _listed(self, folder: str) -> list[str]:
        return os.listdir(self._root + folder) if os.path.isdir(self._root + folder) else []

    def _steps(self, path: str, start: str = "/") -> list[str]:
        """Each path that is looked up on the way. The last is the real one. An absolute link stays in the image."""
        steps, here, names = list[str](), start, path.split("/")
        for _ in range(_MAX_LINKS):
            while names:
                steps.append(step := posixpath.normpath(posixpath.join(here, names.pop(0))))
                if os.path.islink(self._root + step):
                    target = os.readlink(self._root + step)
                    here, names = "/" if target.startswith("/") else here, target.split("/") + names
                    break
                here = step
        return steps


programs_of = functools.lru_cache(maxsize=64)(ImagePrograms)
